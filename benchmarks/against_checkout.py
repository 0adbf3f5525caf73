"""Times this checkout beside another, such as the last release's, in one process. docs/benchmarks.md.

python benchmarks/against_checkout.py OTHER_CHECKOUT [SHAPE ...] [--csv FILE]
"""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from types import ModuleType
from typing import Any

import torch
from attention_cases import DECODE_CASES, SHAPES, VARLEN_CASES, attention_draws, ours
from shapes import MOE_SHAPES, moe_draws
from timing import Row, announce, head_to_head, host_times_us, write_csv

import autotune
from autotune import device as devices
from autotune.measure.timer import Timer
from autotune.target import Site

Call = Callable[[ModuleType, Any], torch.Tensor]
GRAPHS = 3  # of each version: two graphs of one kernel can differ by as much as the versions do


def import_renamed(checkout: Path, folder: Path) -> ModuleType:
    """Two packages of one name would share modules and custom ops, so the other is copied as `earlier`."""
    for path in (*checkout.glob("autotune/**/*.py"), *checkout.glob("configs/*.json")):
        copy = folder / str(path.relative_to(checkout)).replace("autotune", "earlier")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(path.read_text().replace("autotune", "earlier"))
    sys.path.append(str(folder))
    return importlib.import_module("earlier")


def attend(problem: Any, longest: int, package: ModuleType, args: Any) -> torch.Tensor:
    return ours(problem, longest, None, args, package)


def cases(shape: str, site: Site) -> Iterator[tuple[str, Call, Sequence[Any]]]:
    if layer := MOE_SHAPES.get(shape):

        def call(package: ModuleType, args: Any) -> torch.Tensor:
            scales = {"w1_scale": args.w1_scale, "w2_scale": args.w2_scale, "block_shape": layer.block_shape}
            return package.fused_moe(args.x, args.w1, args.w2, args.topk_weights, args.topk_ids, **scales)

        for tokens in layer.buckets:
            yield str(tokens), call, moe_draws(autotune.MoETarget(layer), tokens, "uniform", site)
        return
    problem = SHAPES[shape]
    for case, lengths in (VARLEN_CASES if problem.op == "varlen" else DECODE_CASES).items():
        yield case, partial(attend, problem, max(lengths)), attention_draws(problem, case, lengths, site)


def measure(shape: str, other: ModuleType) -> list[Row]:
    device, rows = devices.select("cuda"), []
    site = Site(device, torch.device(device.torch_name), seed=1234)
    timer = Timer(site.tensors)
    for case, call, draws in cases(shape, site):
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
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join([*MOE_SHAPES, *SHAPES])}")
    parser.add_argument("--csv", type=Path)
    flags, rows = parser.parse_args(), []
    announce(devices.select("cuda"))
    with tempfile.TemporaryDirectory() as folder:
        other = import_renamed(flags.checkout, Path(folder))
        for shape in flags.shapes or (*MOE_SHAPES, *SHAPES):
            rows += measure(shape, other)
            write_csv(flags.csv, rows)


if __name__ == "__main__":
    main()
