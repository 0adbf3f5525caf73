"""A comparison of an engine's back ends with ours, and the rule that says which of two is the faster."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, Literal

OURS = "autotune"
Standing = Literal["wins", "ties", "loses"]
Time = tuple[float, float]  # the median and its spread, in microseconds
# Each back end is timed in a process of its own, and those differ by about a percent. A larger spread counts instead.
_TIE = 0.01
_CLEAR_GAIN = 0.02


@dataclass(frozen=True)
class Software:
    """What a comparison is true for, beside its shape and device."""

    engine: str
    version: str
    triton: str  # the series
    kernel: int  # the version of ours

    def differences(self, now: Software) -> str:
        names = {"version": self.engine, "triton": "Triton", "kernel": "our kernel's version"}
        changed = [(name, getattr(self, field), getattr(now, field)) for field, name in names.items()]
        return " and ".join(f"{name} {then}, not {value}" for name, then, value in changed if then != value)


@dataclass(frozen=True)
class Row:
    """One bucket."""

    config: Mapping[str, Any]  # that ours ran with
    is_graphed: bool  # else the times include the host's
    times: Mapping[str, Mapping[str, Time]]  # by back end, then by kind of batch

    def time_us(self, backend: str) -> float:
        return geometric_mean(time for time, _ in self.times[backend].values())

    def standing(self, backend: str, other: str) -> Standing:
        """To win, it must be clearly faster over all kinds of batch, and slower at none. One that did not run loses."""
        if backend not in self.times or other not in self.times:
            return "loses"
        pairs = [(mine, self.times[other][kind]) for kind, mine in self.times[backend].items()]
        ratios = [mine / theirs for (mine, _), (theirs, _) in pairs]
        spreads = [(my_spread + their_spread) / theirs for (_, my_spread), (theirs, their_spread) in pairs]
        if any(ratio > 1 + max(_TIE, spread) for ratio, spread in zip(ratios, spreads, strict=True)):
            return "loses"
        return "wins" if geometric_mean(ratios) < 1 - max(_CLEAR_GAIN, sum(spreads) / len(spreads)) else "ties"


def takes_all(standings: Iterable[Standing]) -> bool:
    """Whether a back end may replace another for a whole layer: it must win somewhere, and lose nowhere."""
    found = set(standings)
    return "wins" in found and "loses" not in found


@dataclass(frozen=True)
class Comparison:
    software: Software
    date: str
    default: str  # the back end that the engine chose by itself
    flags: Mapping[str, str]  # by back end: what selects it
    alternating: Sequence[str]  # those that share our layout, so that each step can go to either
    not_run: Mapping[str, str]  # by back end: why
    rows: Mapping[int, Row]

    def standings(self, backend: str, other: str) -> list[Standing]:
        return [row.standing(backend, other) for row in self.rows.values()]

    def has_timed(self, backend: str) -> bool:
        return any(backend in row.times for row in self.rows.values())

    def buckets_won(self, default: str) -> list[int]:
        """Those that the plugin takes from this back end."""
        if default in self.alternating:
            return [bucket for bucket, row in self.rows.items() if row.standing(OURS, default) == "wins"]
        return list(self.rows) if takes_all(self.standings(OURS, default)) else []
