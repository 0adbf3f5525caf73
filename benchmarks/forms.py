"""Times each operation untuned beside its fastest peer in vLLM, on a seeded sample of forms, small and large.

python benchmarks/forms.py [OPERATION ...] [--seed N] [--processes N] [--csv FILE]

It looks for losses that nobody has timed. Processes first run all forms side by side, only to compile them.
"""

import argparse
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import attention_peers
import moe_backends
import torch
from attention_cases import ours
from form_samples import OPS, Form, sample
from timing import Row, announce, print_ratio, timed, write_csv

from autotune import device as devices
from autotune.attention import sparse
from autotune.attention.inputs import Batch, pooled_inputs, token_bytes
from autotune.engines.baseline import baseline_of, layer_on
from autotune.engines.vllm.engine import VLLM
from autotune.errors import summary
from autotune.measure import correctness
from autotune.measure.timer import Timer
from autotune.moe.experts import experts_of
from autotune.registry import OPERATIONS
from autotune.target import Case, Expected, Site

POOL_BYTES = 1 << 30
PEER_TOLERANCE = 0.15  # Peers round to fp8 in places of their own.
MOE_BACKENDS = "triton", "cutlass", "humming"
Calls = Sequence[Callable[[], Any]]  # one for each draw of the inputs


class Contest(NamedTuple):
    size: str
    ours: Calls
    expected: Any
    peers: Mapping[str, Callable[[], tuple[Calls, Any]]]  # each makes its calls and what they should give, or raises


def _loosened(expected: Any) -> list[Expected]:
    return [Expected(each.value, PEER_TOLERANCE) for each in correctness.as_list(expected)]


def _batches(problem: Any) -> dict[str, Batch]:
    if problem.op != "varlen":
        return {"2x1k": Batch([1024] * 2), "48x4k": Batch([4096] * 48)}
    if not problem.page_size:
        return {"4x200": Batch([200] * 4, [200] * 4), "2x4k": Batch([4096] * 2, [4096] * 2)}
    mixed = Batch([2048] * 16 + [8192], [1] * 16 + [2048])
    return {"200-of-1k": Batch([1024], [200]), "16+2k-of-8k": mixed}


def _attention_peers(problem: Any, batch: Batch, first: Any) -> dict[str, Callable[[], attention_peers.Peer]]:
    heads = problem.geometry()
    if not heads.page_size:
        return {"fa3": lambda: attention_peers.varlen_peers(heads, max(batch.keys))["fa3"]}
    peers = {"fa3": partial(attention_peers.paged_fa3, heads, batch, first)}
    if not heads.values_in_keys:
        return peers | {"triton": partial(attention_peers.paged_unified, heads, batch)}
    if problem.cache_bytes == 1:
        return {"flashmla": partial(attention_peers.paged_flashmla_fp8, first)}
    return peers | {"flashmla": attention_peers.paged_flashmla}


def _on_draws(make: Callable[[], Any], draws: Sequence[Any], expected: Any) -> tuple[Calls, Any]:
    peer = make()
    return [partial(peer, draw) for draw in draws], _loosened(expected)


def _attention_contests(form: Form, site: Site) -> Iterator[Contest]:
    problem: Any = form.problem
    options: dict[str, Any] = {"softcap": 30.0} if "softcap" in form.options else {}
    if "sinks" in form.options:
        options["sinks"] = site.randn(problem.heads, dtype=torch.bfloat16)
    for name, batch in _batches(problem).items():
        count = max(3, min(24, (200 << 20) // (sum(batch.keys) * token_bytes(problem))))
        draws = [pooled_inputs(problem, batch, POOL_BYTES, site, draw)._replace(**options) for draw in range(count)]
        if not problem.geometry().values_in_keys:  # One of the peers takes only one scale for all heads.
            scales = {key: value for key, value in draws[0]._asdict().items() if key.endswith("_scale")}
            even = {key: value[:1].expand_as(value) for key, value in scales.items() if torch.is_tensor(value)}
            draws = [draw._replace(**even) for draw in draws]
        size = max(batch.queries) if batch.queries else len(batch.keys)
        config = problem.default_config(size, site.device)
        expected = OPERATIONS[problem.op].target(problem).reference(draws[0], config)
        calls = [partial(ours, problem, size, config, draw, longest_k=max(batch.keys)) for draw in draws]
        peers = _attention_peers(problem, batch, draws[0])
        yield Contest(
            name, calls, expected, {key: partial(_on_draws, make, draws, expected) for key, make in peers.items()}
        )


def _sparse_contests(form: Form, site: Site) -> Iterator[Contest]:
    problem: Any = form.problem
    for tokens in (4, 1024):
        draws = [
            sparse.pooled_inputs(problem, tokens, problem.topk, site, draw) for draw in range(max(3, 64 // tokens))
        ]
        config = problem.default_config(tokens, site.device)
        expected = sparse.SparseMLATarget(problem).reference(draws[0], config)
        peer = partial(_on_draws, lambda: attention_peers.sparse_flashmla, draws, expected)
        yield Contest(
            str(tokens), [partial(ours, problem, tokens, config, draw) for draw in draws], expected, {"flashmla": peer}
        )


def _on_backend(target: Any, name: str, flag: str, cases: Sequence[Case], site: Site) -> tuple[Calls, Any]:
    theirs = target.on(partial(layer_on, VLLM, name=name, flag=flag))
    steps = [theirs.inputs(case, site) for case in cases]
    return [step.run for step in steps], _loosened(theirs.reference(steps[0], None))


def _moe_contests(form: Form, site: Site) -> Iterator[Contest]:
    """vLLM's back ends are given the router's choices, as ours is."""
    problem: Any = form.problem
    largest = moe_backends.draw(problem, 4096, 0, site)
    experts, layers = experts_of(problem, largest[0]), moe_backends.peers(problem, largest, MOE_BACKENDS)
    for tokens in (2, 64, 4096):
        draws = [moe_backends.draw(problem, tokens, nth, site) for nth in range(16 if tokens == 2 else 3)]
        config = problem.default_config(tokens, site.device)
        target = OPERATIONS["moe"].target(problem)
        expected = target.reference(draws[0][0], config)
        calls = [
            partial(experts, args.x, args.topk_weights, args.topk_ids, args.expert_map, config) for args, _ in draws
        ]
        peers = {name: partial(_on_draws, lambda layer=layer: layer, draws, expected) for name, layer in layers.items()}
        yield Contest(str(tokens), calls, expected, peers)


def _short_contests(form: Form, site: Site) -> Iterator[Contest]:
    """An operation's public function packs its arguments into a call, and hands that to `run`."""
    problem = form.problem
    target = OPERATIONS[problem.op].target(problem)
    run = import_module(f"{type(problem).__module__.rpartition('.')[0]}.op").run
    flags = baseline_of(VLLM, problem.op).candidates(problem).flags
    for size in (2, problem.buckets[-2] if problem.op == "linear" else problem.buckets[-1]):
        cases = [Case(size, target.timed_kinds[0], draw) for draw in range(12 if size <= 64 else 3)]
        config, calls = problem.default_config(size, site.device), [target.inputs(case, site) for case in cases]
        peers = {name: partial(_on_backend, target, name, flag, cases, site) for name, flag in flags.items()}
        yield Contest(
            str(size), [partial(run, call, config, None) for call in calls], target.reference(calls[0], config), peers
        )


def _checked_error_ppm(calls: Calls, expected: Any) -> int:
    """Checks what a call returns, and gives the mean row's error in the first result.

    What the call writes in place comes after its results among the expected values.
    """
    wanted, results = correctness.as_list(expected), [each for each in correctness.as_list(calls[0]()) if each.numel()]
    shaped = [result.reshape(each.value.shape) for result, each in zip(results, wanted, strict=False)]
    correctness.check(shaped, wanted[: len(shaped)])
    return round(1e6 * correctness.row_errors(shaped[0], Expected(wanted[0].value, 0)).mean().item())


def measure(form: Form, rounds: int) -> list[Row]:
    device, rows = devices.select("cuda"), []
    logging.getLogger("autotune").setLevel(logging.ERROR)
    torch.set_grad_enabled(False)
    site = Site(device, torch.device(device.torch_name), seed=1234)
    timer = Timer(site.tensors)
    contests = dict.fromkeys(("decode", "varlen", "mla"), _attention_contests)
    contests |= {"sparse-mla": _sparse_contests, "moe": _moe_contests}
    for contest in contests.get(form.problem.op, _short_contests)(form, site):
        errors = {"ours": _checked_error_ppm(contest.ours, contest.expected)}
        entrants, refusals = {"ours": contest.ours}, []
        for name, make in contest.peers.items():
            try:
                calls, expected = make()
                errors[name] = _checked_error_ppm(calls, expected)  # One that was called wrongly could be fast for it.
                entrants[name] = calls
            except Exception as error:
                refusals.append(f"{name}: {summary(error)}")
        row: Row = {"form": form.in_words(), "size": contest.size}
        if len(entrants) == 1:
            print(f"No peer ran {row['form']} at {contest.size}. {refusals}", flush=True)
        elif rounds:
            times = timed(timer, {name: timer.record(calls) for name, calls in entrants.items()}, rounds)
            peer = min(entrants.keys() - {"ours"}, key=lambda name: times[f"{name}_us"])
            if form.problem.op != "moe":  # Its reference rounds as ours does. moe_backends.py has its errors.
                row |= {"ours_error_ppm": errors["ours"], "peer_error_ppm": errors[peer]}
            rows.append(row | {"ours_us": times["ours_us"], "peer": peer, "peer_us": times[f"{peer}_us"]})
    return rows


def measure_or_tell(form: Form, rounds: int) -> list[Row] | None:
    """Returns None if ours failed, which makes the whole run fail at its end."""
    try:
        return measure(form, rounds)
    except Exception as error:
        print(f"FAILED: {form.in_words()}: {summary(error)}", flush=True)
        return None
    finally:
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OPERATION", help=f"of: {', '.join(OPS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=12)
    parser.add_argument("--csv", type=Path)
    flags, rows, failures = parser.parse_args(), [], 0
    announce(devices.select("cuda"))
    forms = [form for op in flags.ops or OPS for form in sample(op, flags.seed)]
    with ProcessPoolExecutor(flags.processes, get_context("spawn")) as pool:
        list(pool.map(partial(measure_or_tell, rounds=0), sorted(forms, key=lambda form: form.problem.op != "moe")))
    for form in forms:
        found = measure_or_tell(form, rounds=5)
        failures += found is None
        for row in found or ():
            rows.append(row)
            print(
                f"{row['peer_us'] / row['ours_us']:5.2f}x {row['peer']:>9} {row['size']:>12}  {row['form']}", flush=True
            )
        write_csv(flags.csv, rows)
    print_ratio(rows, "the fastest peer", "peer")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
