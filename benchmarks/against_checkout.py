"""Times this checkout beside another, such as the last release's, in one process. docs/benchmarks.md.

python benchmarks/against_checkout.py OTHER_CHECKOUT [SHAPE ...] [--csv FILE]
"""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from statistics import geometric_mean, median
from types import ModuleType
from typing import Any

import server_cases
import torch
from attention_cases import DECODE_CASES, SHAPES, VARLEN_CASES, attention_draws, ours
from shapes import MOE_SHAPES, PACKED_SHAPES, moe_draws
from timing import Row, announce, head_to_head, host_times_us, write_csv

import autotune
from autotune import device as devices
from autotune.measure.timer import Timer
from autotune.moe.checks import named_tensors
from autotune.moe.inputs import make_inputs
from autotune.target import Case, Site

Call = Callable[[ModuleType, Any], torch.Tensor]
Cases = Iterator[tuple[str, Call, Sequence[Any]]]  # each with its name and its draws
GRAPHS = 3  # of each version: two graphs of one kernel can differ by as much as the versions do


def import_renamed(checkout: Path, folder: Path) -> ModuleType:
    """Two packages of one name would share modules and custom ops, so the other is copied as `earlier`."""
    for path in chain.from_iterable(map(checkout.glob, ("autotune/**/*.py", "autotune/*.pyi", "configs/*.json"))):
        copy = folder / str(path.relative_to(checkout)).replace("autotune", "earlier")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(path.read_text().replace("autotune", "earlier"))
    sys.path.append(str(folder))
    return importlib.import_module("earlier")


def attend(problem: Any, size: int, longest: int, package: ModuleType, args: Any) -> torch.Tensor:
    return ours(problem, size, None, args, package, longest)


def moe_cases(layer: autotune.MoEProblem, site: Site) -> Cases:
    target, weights = autotune.MoETarget(layer), named_tensors(make_inputs(layer, Case(1, "uniform"), site))
    form = {key: each for key in ("dtype", "block_shape", "activation", "swiglu_limit") if (each := vars(layer)[key])}

    @cache
    def experts(package: ModuleType) -> Any:
        return package.Experts(**{name: each for name, each in weights.items() if name.startswith("w")}, **form)

    def call(package: ModuleType, args: Any) -> torch.Tensor:
        return experts(package)(args.x, args.topk_weights, args.topk_ids)

    for tokens in layer.buckets:
        yield str(tokens), call, list(map(target.backend.plain, moe_draws(target, tokens, "uniform", site)))


def attention_cases(problem: Any, site: Site) -> Cases:
    for case, lengths in (VARLEN_CASES if problem.op == "varlen" else DECODE_CASES).items():
        yield case, partial(attend, problem, max(lengths), 0), attention_draws(problem, case, lengths, site)


def batch_cases(layer: Any, site: Site) -> Cases:
    for case, problem, size, batch in server_cases.cases_of(layer):
        call = partial(attend, problem, size, max(batch.keys) if batch else 0)
        yield case, call, server_cases.draws_of(problem, size, batch, site)


CASES: dict[str, Callable[[Site], Cases]] = {
    **{name: partial(moe_cases, layer) for name, layer in (MOE_SHAPES | PACKED_SHAPES).items()},
    **{name: partial(attention_cases, layer) for name, layer in SHAPES.items()},
    **{f"served-{name}": partial(batch_cases, each) for name, each in server_cases.SHAPES.items() if "+" not in name},
}


def measure(shape: str, other: ModuleType) -> list[Row]:
    device, rows = devices.select("cuda"), []
    site = Site(device, torch.device(device.torch_name), seed=1234)
    timer = Timer(site.tensors)
    for case, call, draws in CASES[shape](site):
        calls = {"ours": partial(call, autotune), "other": partial(call, other)}
        row: Row = {"shape": shape, "case": case}
        row["ours_host_us"], row["other_host_us"] = host_times_us(list(calls.values()), draws[0], rounds=15)
        row["same_bits"] = torch.equal(*(each(draws[1]) for each in calls.values()))
        graphs = head_to_head(timer, {f"{name}{nth}": calls[name] for nth in range(GRAPHS) for name in calls}, draws, 9)
        for name in calls:
            own = [graphs[f"{name}{nth}_us"] for nth in range(GRAPHS)]
            row[f"{name}_us"], row[f"{name}_spread_us"] = median(own), (max(own) - min(own)) / 2
        rows.append(row)
    for cost in ("us", "host_us"):
        ratios = [row[f"ours_{cost}"] / row[f"other_{cost}"] for row in rows]
        print(f"{shape:22} {cost:8} {geometric_mean(ratios):.4f}x the other's, at worst {max(ratios):.4f}x")
    print(f"{shape:22} the same bits in {sum(row['same_bits'] for row in rows)} of {len(rows)} cases", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--csv", type=Path)
    flags, rows = parser.parse_args(), []
    announce(devices.select("cuda"))
    with tempfile.TemporaryDirectory() as folder:
        other = import_renamed(flags.checkout, Path(folder))
        for shape in flags.shapes or CASES:
            rows += measure(shape, other)
            write_csv(flags.csv, rows)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
