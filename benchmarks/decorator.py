"""`@autotune.autotune` beside `@triton.autotune`, on a matrix product with 200 configs.

python benchmarks/decorator.py [--size 4096] [--configs 200] [--csv FILE]

Each tunes in a new process with a cold cache. Their winners are then timed head to head, as is the host's time for a
warm call. Last, both get a short list in which one config is fast because it skips half of the sum.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from timing import announce, head_to_head, host_times_us, times, write_csv

import autotune
from autotune import device as devices
from autotune.compat.tuner import wall_clock
from autotune.measure.timer import Timer

DECORATORS = {"ours": autotune.autotune, "triton": triton.autotune}
TILES = [(64, 64), (64, 128), (128, 64), (128, 128), (64, 256), (256, 64), (128, 256), (256, 128), (32, 128), (128, 32)]
CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "STRIDE": 1}, warps, stages)
    for (rows, columns), depth, warps, stages in product(TILES, (32, 64), (4, 8), (2, 3, 4, 5, 6))
]
PLANTED = triton.Config({"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "STRIDE": 2}, 8, 3)


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, size, STRIDE * DEPTH):
        inner = first + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * size + inner[None, :])
        total = tl.dot(left, tl.load(b + inner[:, None] * size + columns[None, :]), total)
    tl.store(out + rows[:, None] * size + columns[None, :], total.to(out.dtype.element_ty))


def tuned(side: str, configs: list[Any]) -> Any:
    clock = wall_clock if devices.interpreting() else None
    return DECORATORS[side](configs, key=["size"], do_bench=clock)(matmul)


def multiply(kernel: Any, tensors: list[torch.Tensor]) -> None:
    size = len(tensors[0])
    kernel[lambda meta: (size // meta["ROWS"], size // meta["COLUMNS"])](*tensors, size)


def operands(size: int) -> list[torch.Tensor]:
    return [torch.randn(size, size, dtype=torch.float16, device=devices.select().torch_name) for _ in range(3)]


def is_right(kernel: Any, size: int) -> bool:
    multiply(kernel, tensors := operands(size))
    expected = tensors[0].float() @ tensors[1].float()
    return bool((tensors[2] - expected).norm() < 2e-3 * expected.norm())


def first_call(side: str, size: int, configs: list[Any]) -> None:
    kernel, tensors = tuned(side, configs), operands(size)
    started = time.monotonic()
    multiply(kernel, tensors)
    tensors[2].cpu()
    print(json.dumps({"seconds": time.monotonic() - started, "winner": configs.index(kernel.best_config)}))


def in_a_cold_process(side: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cold:
        environment = {**os.environ, "AUTOTUNE_HOME": f"{cold}/home", "TRITON_CACHE_DIR": f"{cold}/triton"}
        return json.loads(subprocess.check_output([sys.executable, *sys.argv, "--only", side], env=environment))


def warm_host_times(winner: Any) -> dict[str, float]:
    """Both launch the same config, on operands so small that the GPU keeps up."""
    tensors, grid, launches = operands(256), (256 // winner.kwargs["ROWS"], 256 // winner.kwargs["COLUMNS"]), {}
    for side in DECORATORS:
        kernel = tuned(side, [winner, triton.Config(**vars(winner))])
        launches[side] = lambda args, kernel=kernel: kernel[grid](*args, 256)
        launches[side](tensors)
    found = host_times_us(list(launches.values()), tensors, rounds=200)
    return {f"{side}_host_us": time for side, time in zip(launches, found, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="a multiple of 256")
    parser.add_argument("--configs", type=int, default=len(CONFIGS))
    parser.add_argument("--only", choices=DECORATORS, help="only time this side's first call, in this process")
    parser.add_argument("--csv", type=Path)
    flags, device = parser.parse_args(), devices.select()
    size, configs = flags.size, CONFIGS[: flags.configs]
    if flags.only:
        return first_call(flags.only, size, configs)
    announce(device, f"{len(os.sched_getaffinity(0))} cores")
    row: dict[str, Any] = {"size": size, "configs": len(configs)}
    winners = {}
    for side in DECORATORS:
        found = in_a_cold_process(side)
        row[f"{side}_tuning_s"], winners[side] = found["seconds"], configs[found["winner"]]
        print(f"{side}: tuned in {found['seconds']:.1f} s, and chose {winners[side]}", flush=True)
    kernels = {side: triton.autotune([winner], key=[])(matmul) for side, winner in winners.items()}
    assert all(is_right(kernel, size) for kernel in kernels.values())
    entrants = {side: lambda draw, kernel=kernel: multiply(kernel, draw) for side, kernel in kernels.items()}
    row |= head_to_head(Timer(torch.device(device.torch_name)), entrants, [operands(size) for _ in range(4)], 31)
    print(f"the winners: {times(row)}", flush=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ["AUTOTUNE_HOME"] = home
        if not device.is_interpreter:
            row |= warm_host_times(winners["ours"])
            print(f"a warm call's host time: ours {row['ours_host_us']:.1f} us, triton {row['triton_host_us']:.1f}")
        for side in DECORATORS:
            row[f"{side}_is_right_with_planted"] = right = is_right(tuned(side, [*configs[:3], PLANTED]), size)
            print(f"with a wrong config in the list, {side} gives a {'right' if right else 'WRONG'} result")
    write_csv(flags.csv, [row])


if __name__ == "__main__":
    main()
