"""What the kernel benchmarks share: CUDA graphs timed head to head, and its table."""

import csv
import timeit
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import triton

from autotune.device import Device
from autotune.measure.timer import Recording, Timer, summarise

Row = dict[str, Any]


def announce(device: Device, *more: str) -> None:
    print(", ".join([device.name, f"torch {torch.__version__}", f"Triton {triton.__version__}", *more]), flush=True)
    if device.is_interpreter:
        print("This only tries the script: its times say nothing about a GPU.")


def head_to_head(
    timer: Timer, entrants: Mapping[str, Callable[[Any], Any]], draws: Sequence[Any], rounds: int = 15
) -> Row:
    """Each entrant's time and spread, on the same draws. All must have run before."""
    recordings = {name: timer.record([partial(entrant, draw) for draw in draws]) for name, entrant in entrants.items()}
    return timed(timer, recordings, rounds)


def timed(timer: Timer, recordings: Mapping[str, Recording], rounds: int) -> Row:
    row = {}
    for name, samples in zip(recordings, timer.head_to_head(list(recordings.values()), rounds).T, strict=True):
        timing = summarise(samples)
        row[f"{name}_us"], row[f"{name}_spread_us"] = timing.time_us, timing.spread_us
    return row


def host_times_us(layers: Sequence[Callable[[Any], Any]], args: Any, rounds: int = 9) -> list[float]:
    """Each layer's host time for an eager call: the least of rounds that interleave, as the CPU's speed drifts."""
    timers = [timeit.Timer(partial(layer, args), torch.cuda.synchronize) for layer in layers]
    samples = [[timer.timeit(10) * 1e5 for timer in timers] for _ in range(rounds)]
    return [min(own) for own in zip(*samples, strict=True)]


def times(row: Row) -> str:
    names = [key.removesuffix("_spread_us") for key in row if key.endswith("_spread_us")]
    parts = (f"{name} {row[f'{name}_us']:7.1f} ±{row[f'{name}_spread_us']:4.1f}" for name in names)
    return "  ".join(parts) + (f"  {row['limit_us'] / row['ours_us']:4.0%} of roofline" if "limit_us" in row else "")


def print_ratio(rows: Sequence[Row], label: str, *peers: str) -> None:
    """Against the fastest of these peers in each row."""
    ratios = [min(row[f"{peer}_us"] for peer in peers if f"{peer}_us" in row) / row["ours_us"] for row in rows]
    print(f"against {label}: geometric mean {geometric_mean(ratios):.3f}x, worst {min(ratios):.3f}x", flush=True)


def write_csv(path: Path | None, rows: Sequence[Row]) -> None:
    if path is not None:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
            writer.writeheader()
            writer.writerows(
                {key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()}
                for row in rows
            )
