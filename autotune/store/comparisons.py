"""A comparison of an engine's back ends with ours, and the rule that says which of two is the faster."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import geometric_mean
from typing import Any, Literal

OURS = "autotune"
Verdict = Literal["wins", "ties", "loses"]
Time = tuple[float, float]  # the median and its spread, in microseconds
Times = Mapping[str, Mapping[str, Time]]  # by back end, then by kind of batch
# Each back end is timed in a process of its own, and those differ by about a percent. A larger spread counts instead.
_TIE = 0.01
_CLEAR_GAIN = 0.02
_REPAID = 2  # microseconds of the GPU that make up for one of the host


@dataclass(frozen=True)
class Software:
    """What a comparison is true for, beside its shape and device."""

    engine: str
    version: str
    triton: str  # the series
    kernel: int  # the version of ours
    libraries: Mapping[str, str] | None = None  # The versions of the engine's. Release 0.2 did not record them.

    def differences(self, now: Software) -> str:
        """Says what has changed since. It is empty while the comparison is true."""
        pairs = {
            self.engine: (_release(self.version), _release(now.version)),
            "Triton": (self.triton, now.triton),
            "our kernel's version": (str(self.kernel), str(now.kernel)),
        }
        if self.libraries is not None and now.libraries is not None:
            for name in sorted({*self.libraries, *now.libraries}):
                pairs[name] = _release(self.libraries.get(name, "absent")), _release(now.libraries.get(name, "absent"))
        return " and ".join(f"{name} {then}, not {value}" for name, (then, value) in pairs.items() if then != value)


def _release(version: str) -> str:
    """A repackaged release, and its wheel for another CUDA, have the same kernels. A build from a commit does not."""
    return re.sub(r"(\.post\d+)?(\+cu\d+)?$", "", str(version), count=1)


def _verdict(times: Times, backend: str, other: str, kinds: Sequence[str]) -> Verdict:
    """To win, it must be clearly faster over these kinds of batch, and slower at none."""
    if backend not in times or other not in times:
        return "loses"
    pairs = [(times[backend][kind], times[other][kind]) for kind in kinds]
    ratios = [mine / theirs for (mine, _), (theirs, _) in pairs]
    spreads = [(my_spread + their_spread) / theirs for (_, my_spread), (theirs, their_spread) in pairs]
    if any(ratio > 1 + max(_TIE, spread) for ratio, spread in zip(ratios, spreads, strict=True)):
        return "loses"
    return "wins" if geometric_mean(ratios) < 1 - max(_CLEAR_GAIN, sum(spreads) / len(spreads)) else "ties"


@dataclass(frozen=True)
class Row:
    """One bucket."""

    config: Mapping[str, Any]  # that ours ran with
    is_graphed: bool  # else the times include the host's
    times: Times
    gpu_times: Times = field(default_factory=dict)  # of a step outside a graph, without the host's share

    def time_us(self, backend: str) -> float:
        return geometric_mean(time for time, _ in self.times[backend].values())

    @property
    def kinds(self) -> list[str]:
        return list(next(iter(self.times.values())))

    def verdict(self, backend: str, other: str, kinds: Sequence[str] = ()) -> Verdict:
        """Judges over these kinds of batch, or all."""
        kinds = kinds or self.kinds
        if self.loses_on_gpu(backend, other, kinds):
            return "loses"
        verdict = _verdict(self.times, backend, other, kinds)
        return "ties" if verdict == "loses" and self._repays_the_host(backend, other, kinds) else verdict

    def _repays_the_host(self, backend: str, other: str, kinds: Sequence[str]) -> bool:
        """Tells whether it saves the GPU far more time than it costs the host. A long prompt waits for the GPU."""

        def lead_us(times: Times, kind: str) -> float:
            return times[other][kind][0] - times[backend][kind][0]

        return bool(self.gpu_times) and all(
            lead_us(self.gpu_times, kind) > -_REPAID * lead_us(self.times, kind) for kind in kinds
        )

    def loses_on_gpu(self, backend: str, other: str, kinds: Sequence[str]) -> bool:
        """Where other layers keep the GPU busy, the host runs ahead, and a quick launch cannot hide a slow kernel."""
        return bool(self.gpu_times) and _verdict(self.gpu_times, backend, other, kinds) == "loses"


def takes_all(verdicts: Iterable[Verdict]) -> bool:
    """Tells whether a back end may replace another for a whole layer: it must win somewhere, and lose nowhere."""
    found = set(verdicts)
    return "wins" in found and "loses" not in found


def backend_named(flags: Mapping[str, str], flag: str) -> str:
    """Returns the engine's name for the back end that a flag selects."""
    return next((name for name, own in flags.items() if own.lower() == flag.lower()), flag.split()[-1].upper())


@dataclass(frozen=True)
class Comparison:
    software: Software
    date: str
    default: str  # the back end that the engine chose by itself
    flags: Mapping[str, str]  # by back end: what selects it
    alternating: Sequence[str]  # those that share our layout, so that each step can go to either
    not_run: Mapping[str, str]  # by back end: why
    rows: Mapping[int, Row]
    told_kinds: Sequence[str] = ()  # of batch, that the host can tell from the rest

    def verdict(self, backend: str, other: str, bucket: int, kind: str | None) -> Verdict:
        """Judges a told kind by itself, and for all the rest together."""
        row = self.rows[bucket]
        told = [each for each in row.kinds if each in self.told_kinds]
        return row.verdict(backend, other, [kind] if kind in told else [each for each in row.kinds if each not in told])

    def verdicts(self, backend: str, other: str) -> list[Verdict]:
        return [self.verdict(backend, other, *place) for place in product(self.rows, (None, *self.told_kinds))]

    def baseline(self, flag: str | None) -> str:
        """Returns the back end that a server runs with this flag, or with none."""
        return self.default if flag is None else backend_named(self.flags, flag)

    def has_timed(self, backend: str) -> bool:
        return any(backend in row.times for row in self.rows.values())

    def won(self, default: str) -> list[tuple[int, str]]:
        """Returns the buckets and kinds of batch that the plugin takes from this back end."""
        places = [(bucket, kind) for bucket, row in self.rows.items() for kind in row.kinds]
        if default in self.alternating:
            return [place for place in places if self.verdict(OURS, default, *place) == "wins"]
        return places if takes_all(self.verdicts(OURS, default)) else []

    def buckets_won(self, default: str) -> list[int]:
        """Returns the buckets of which it takes any kind."""
        return list(dict.fromkeys(bucket for bucket, _ in self.won(default)))
