"""Tunes examples/rms_norm.py with autotune and with `triton.autotune`, on the same space, each from a cold cache.

python benchmarks/own_kernel.py [--rows 1 64 4096] [--width 7168] [--csv FILE]
"""

import argparse
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import torch
import triton
from rms_norm import RmsNorm, RmsNormTarget, Tiling, kernel, rms_norm
from timing import announce, head_to_head, print_ratio, times, write_csv

import autotune
from autotune import device as devices
from autotune.measure import correctness
from autotune.measure.timer import Timer

SPACE = [Tiling(*values) for values in product(*Tiling.choices().values())]


def wall_clock(call: Callable[[], object], quantiles: tuple[float, ...]) -> list[float]:
    return [timeit.timeit(call, number=1)] * len(quantiles)


def tritons_choice(x: torch.Tensor) -> Tiling:
    configs = {triton.Config({"BLOCK": each.block, "STAGES": each.stages}, each.warps): each for each in SPACE}
    tuner = triton.autotune(list(configs), key=[], do_bench=None if x.is_cuda else wall_clock)(kernel)
    tuner[(len(x),)](x, torch.empty_like(x), x.shape[1])
    return configs[tuner.best_config]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=RmsNorm.buckets)
    parser.add_argument("--width", type=int, default=7168)
    parser.add_argument("--csv", type=Path)
    flags, device, rows = parser.parse_args(), devices.select(), []
    announce(device)
    target, site = RmsNormTarget(RmsNorm(flags.width)), autotune.Site(device, torch.device(device.torch_name), 1234)
    draws = {size: [target.inputs(autotune.Case(size, "random", n), site) for n in range(16)] for size in flags.rows}
    with tempfile.TemporaryDirectory() as cold:
        os.environ.update(AUTOTUNE_HOME=f"{cold}/home", TRITON_CACHE_DIR=f"{cold}/ours")
        started = time.monotonic()
        result = autotune.tune(target, buckets=flags.rows)
        ours_s = time.monotonic() - started

        os.environ["TRITON_CACHE_DIR"] = f"{cold}/theirs"
        started = time.monotonic()
        theirs = {size: tritons_choice(inputs[0]) for size, inputs in draws.items()}
        triton_s = time.monotonic() - started

        timer = Timer(site.tensors)
        for winner in result.winners:
            inputs, chosen = draws[winner.bucket], {"ours": winner.config, "triton": theirs[winner.bucket]}
            entrants = {name: partial(rms_norm, config=config) for name, config in chosen.items()}
            for name, entrant in entrants.items():
                correctness.check(entrant(inputs[0]), target.reference(inputs[0], chosen[name]))
            row = {"rows": winner.bucket, "ours_tuning_s": ours_s, "triton_tuning_s": triton_s}
            rows.append(row | head_to_head(timer, entrants, inputs))
            print(f"{winner.bucket:5}  {times(rows[-1])}  {chosen}", flush=True)
    print_ratio(rows, "triton.autotune's choice", "triton")
    print(f"tuning: ours {ours_s:.1f} s ({result.trials} configs), triton.autotune {triton_s:.1f} s ({len(SPACE)})")
    write_csv(flags.csv, rows)


if __name__ == "__main__":
    main()
