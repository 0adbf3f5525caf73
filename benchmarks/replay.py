"""Replays a recorded sweep with its costs, so that strategies and numbers of workers are compared without a GPU."""

from __future__ import annotations

import heapq
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from pyarrow import parquet

from autotune.engines.tuned.moe.vllm import VllmConfig
from autotune.errors import InputError, summary
from autotune.measure.results import Failure, HeadToHead, Outcome, Timing
from autotune.problem import Config
from autotune.target import Case

_MEASURED = ("tokens", "status", "us", "row_error", "compile_s", "kernels", "shared_bytes")
# What checking and timing one config at one bucket takes: the host's share, and so many calls.
_HOST_S = 0.015
_CALLS = 16
_HEAD_TO_HEAD_CALLS = 100


@dataclass(frozen=True)
class Sweep:
    """Every config of a space at every bucket."""

    outcomes: Mapping[Config, Outcome]
    buckets: tuple[int, ...]

    @classmethod
    def read(cls, path: Path, largest: int | None = None) -> Sweep:
        """A Parquet table with a column for each key of a vLLM config, and `tokens`, `status`, `us`, `compile_s`."""
        rows: dict[Config, list[dict]] = {}
        try:
            for row in parquet.read_table(path).to_pylist():
                if largest is None or row["tokens"] <= largest:
                    entry = {key: value for key, value in row.items() if key not in _MEASURED}
                    rows.setdefault(VllmConfig.from_entries(entry), []).append(row)
            outcomes = {config: cls._outcome(config, own) for config, own in rows.items()}
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{path} is not a sweep like those of benchmarks/sweeps ({summary(error)}).") from None
        return cls(outcomes, tuple(sorted({row["tokens"] for own in rows.values() for row in own})))

    @staticmethod
    def _outcome(config: Config, rows: Sequence[dict]) -> Outcome:
        failure = next((Failure(row["status"], "as recorded") for row in rows if row["status"] != "ok"), None)
        timings = {} if failure else {row["tokens"]: Timing(row["us"]) for row in rows}
        return Outcome(config, timings, failure, rows[0]["compile_s"])

    def best_us(self, bucket: int) -> float:
        return min(outcome.timings[bucket].time_us for outcome in self.outcomes.values() if outcome.timings)


class ReplayRunner:
    """One GPU behind a pool of compilers.

    Args:
        waits: Whether to let the recorded time really pass, as a member of a pool must. Else it is only counted.
    """

    width = 1

    def __init__(self, sweep: Sweep, jobs: int, waits: bool = False) -> None:
        self._sweep, self._waits, self.capacity = sweep, waits, 2 * jobs
        self._skipped_s, self._gpu_free, self._order = 0.0, 0.0, count()
        self._compilers_free = [0.0] * jobs
        self._compiling: list[tuple[float, int, Outcome]] = []

    def now(self) -> float:
        return time.monotonic() if self._waits else self._skipped_s

    def _pass(self, seconds: float) -> None:
        if self._waits:
            time.sleep(max(0.0, seconds))
        else:
            self._skipped_s += max(0.0, seconds)

    def spend(self, seconds: float) -> None:
        """Count time that was taken elsewhere, such as by the sampler."""
        self._skipped_s += seconds

    def submit(self, config: Config, cutoffs_us: Mapping[int, float]) -> None:
        recorded = self._sweep.outcomes[config]
        timings = {bucket: timing for bucket, timing in recorded.timings.items() if bucket in cutoffs_us}
        measure_s = sum(_HOST_S + _CALLS * timing.time_us / 1e6 for timing in timings.values())
        compiled = max(self.now(), self._compilers_free[0]) + recorded.compile_s
        heapq.heapreplace(self._compilers_free, compiled)
        outcome = replace(recorded, timings=timings, measure_s=measure_s)
        heapq.heappush(self._compiling, (compiled, next(self._order), outcome))

    def _next_end(self) -> float:
        if not self._compiling:
            return float("inf")
        compiled, _, outcome = self._compiling[0]
        return max(compiled, self._gpu_free) + outcome.measure_s

    def collect(self, timeout_s: float) -> list[Outcome]:
        self._pass(min(timeout_s, self._next_end() - self.now()))
        ended = []
        while (end := self._next_end()) <= self.now() + 1e-9:
            self._gpu_free = end
            ended.append(heapq.heappop(self._compiling)[2])
        return ended

    def abandon(self) -> None:
        self._compiling.clear()

    def verify(self, config: Config, cases: Sequence[Case]) -> Failure | None:
        self._pass(len(cases) * 5 * _HOST_S)
        return None

    def head_to_head(self, bucket: int, configs: Sequence[Config]) -> HeadToHead | Failure:
        timings = {config: self._sweep.outcomes[config].timings[bucket] for config in configs}
        self._pass(sum(_HOST_S + _HEAD_TO_HEAD_CALLS * timing.time_us / 1e6 for timing in timings.values()))
        return HeadToHead(timings, None)
