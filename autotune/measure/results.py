"""What measuring gives back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Literal

from autotune.problem import Config

Status = Literal[
    "wrong_result",
    "compile_error",
    "compiler_crash",
    "out_of_shared_memory",
    "out_of_memory",
    "launch_error",
    "illegal_access",
    "crash",
    "timeout",
]


@dataclass(frozen=True)
class Failure:
    status: Status
    cause: str
    bucket: int | None = None


@dataclass(frozen=True)
class Timing:
    time_us: float  # the median
    spread_us: float = 0.0  # half the range of the middle half
    row_error: float | None = None  # the worst row's, beyond the reference's slack
    kinds_us: Mapping[str, float] = field(default_factory=dict, compare=False)  # if kinds of batch are judged apart

    def clearly_beats(self, other: Timing) -> bool:
        """Repeats within one head-to-head agree better than two of those do, hence the floor."""
        return other.time_us - self.time_us > max(self.spread_us + other.spread_us, 0.002 * other.time_us)


def combined(timings: Mapping[Config, Timing], config: Config, kinds: Mapping[str, Config]) -> Timing | None:
    """Of a config, where these kinds of batch run with others. None if one of them was not timed."""
    if any(each not in timings for each in (config, *kinds.values())):
        return None
    if not kinds:
        return timings[config]
    kinds_us = {kind: timings[kinds.get(kind, config)].kinds_us[kind] for kind in timings[config].kinds_us}
    return replace(timings[config], time_us=geometric_mean(kinds_us.values()), kinds_us=kinds_us)


@dataclass(frozen=True)
class Outcome:
    """One config's trial. A config that failed anywhere is used nowhere."""

    config: Config
    timings: Mapping[int, Timing] = field(default_factory=dict)
    failure: Failure | None = None
    compile_s: float = 0.0
    measure_s: float = 0.0
    shared_bytes: int | None = None
    memory_bytes: int | None = None  # in use on the GPU afterwards, by all processes


@dataclass(frozen=True)
class Roofline:
    """The least time that the hardware allows a call, and the work that it follows from."""

    limit_us: float
    bytes: float
    operations: float


@dataclass(frozen=True)
class HeadToHead:
    timings: Mapping[Config, Timing]
    roofline: Roofline | None
    memory_bytes: int | None = None
