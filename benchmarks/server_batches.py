"""Times our attention, as it is served, beside FlashAttention-3 and FlashMLA on a server's batches.

python benchmarks/server_batches.py [SHAPE ...] [--tune] [--csv FILE]

A shape that ends in `+fp8` has an fp8 cache and fp8 queries. Its row also has our times with 16-bit queries, over that
cache and over a 16-bit one.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from attention_cases import POOL_BYTES, ours
from attention_peers import Peer, paged_fa3, paged_flashmla, paged_flashmla_fp8, sparse_flashmla
from server_cases import SHAPES, cases_of, draws_of
from timing import Row, announce, print_ratio, timed, times, write_csv

import autotune
from autotune import device as devices
from autotune.attention.inputs import Batch, pooled_inputs
from autotune.attention.problem import AttentionProblem
from autotune.measure import correctness
from autotune.measure.timer import Timer
from autotune.registry import OPERATIONS
from autotune.target import Expected, Site


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.float() - exact).norm() / exact.norm())


def measure(problem: AttentionProblem, size: int, batch: Batch | None, site: Site, timer: Timer) -> Row:
    target, heads = OPERATIONS[problem.op].target(problem), problem.geometry()
    peers: dict[str, Peer]
    is_fp8, draws = problem.query_bytes == 1, draws_of(problem, size, batch, site)
    if batch is None:
        peers = {"flashmla": sparse_flashmla}
    else:
        peers = {} if heads.values_in_keys and is_fp8 else {"fa3": paged_fa3(heads, batch, draws[0])}
        if heads.values_in_keys:
            peers["flashmla"] = paged_flashmla_fp8(draws[0]) if is_fp8 else paged_flashmla()
    served = partial(ours, problem, size, longest_k=max(batch.keys) if batch else 0)
    entrants = {
        "ours": partial(served, None),
        "portable": partial(served, problem.portable_config(size, site.device)),
        **peers,
    }
    expected, errors = target.reference(draws[0], None), {}
    for name, entrant in entrants.items():  # the peers too: one that was called wrongly could be fast for it
        result = entrant(draws[0]).reshape(expected.value.shape)
        correctness.check(result, Expected(expected.value, 0.15) if is_fp8 and name in peers else expected)
        errors[f"{name}_error_ppm"] = round(1e6 * relative_error(result, expected.value))
    recordings = {name: timer.record([partial(each, draw) for draw in draws]) for name, each in entrants.items()}
    alive = []  # A recording does not hold its inputs.
    for name, kv_dtype in {"wide_queries": "fp8", "wide_cache": None}.items() if is_fp8 and batch else ():
        wider = replace(problem, dtype="bf16", kv_dtype=kv_dtype)
        own = [pooled_inputs(wider, batch, POOL_BYTES, site, draw) for draw in range(len(draws))]
        calls = [partial(ours, wider, size, None, draw, longest_k=max(batch.keys)) for draw in own]
        correctness.check(calls[0](), OPERATIONS[problem.op].target(wider).reference(own[0], None))
        recordings[name] = timer.record(calls)
        alive.append(own)
    return timed(timer, recordings, rounds=7) | errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join(SHAPES)}")
    parser.add_argument("--tune", action="store_true", help="first tune each problem, into the user's folder")
    parser.add_argument("--csv", type=Path)
    flags, device, rows = parser.parse_args(), devices.select("cuda"), []
    announce(device)
    for shape in flags.shapes or SHAPES:
        cases, site = list(cases_of(SHAPES[shape])), Site(device, torch.device(device.torch_name), seed=1234)
        for problem in dict.fromkeys(problem for _, problem, _, _ in cases) if flags.tune else ():
            result = autotune.tune(OPERATIONS[problem.op].target(problem))
            print(f"{problem.command()}: {result.trials} configs in {result.seconds:.0f} s", flush=True)
        timer = Timer(site.tensors)
        for case, problem, size, batch in cases:
            rows.append({"shape": shape, "case": case} | measure(problem, size, batch, site, timer))
            print(f"{shape} {case:>16}  {times(rows[-1])}", flush=True)
            write_csv(flags.csv, rows)
        print_ratio(rows[-len(cases) :], "the faster peer", "fa3", "flashmla")
        site.kept.clear()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
