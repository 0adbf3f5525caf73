"""The final race. The search's best is biased by luck, so finalists are timed afresh beside what is served today."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Literal

from autotune.measure.results import Failure, Limit, Outcome, Race, Timing
from autotune.problem import Config
from autotune.search.history import History
from autotune.search.runner import Runner
from autotune.targets.base import Case, Target

Source = Literal["search", "default", "incumbent"]
FINALISTS = 4
_DRIFT = 0.05


@dataclass(frozen=True)
class Winner:
    bucket: int
    config: Config
    timing: Timing
    default: Timing | None  # None if the default failed
    limit: Limit | None
    source: Source

    @property
    def limit_us(self) -> float | None:
        return self.limit.limit_us if self.limit else None

    @property
    def default_us(self) -> float | None:
        return self.default.time_us if self.default else None

    @property
    def gain(self) -> float | None:
        return self.default.time_us / self.timing.time_us if self.default else None

    @property
    def within_noise(self) -> bool:
        return self.default is not None and not self.timing.clearly_beats(self.default)


def edge_cases(target: Target, bucket: int, low: int, high: int) -> list[Case]:
    """Both ends of the range that a bucket serves, an odd size in it, and the target's hard batches."""
    odd = min(((low + bucket) // 2) | 1, high)
    sizes = sorted({low, high, odd} - {bucket}, reverse=True)
    return [*(Case(size, target.timed_kinds[0]) for size in sizes), *(Case(odd, kind) for kind in target.hard_kinds)]


@dataclass
class Final:
    runner: Runner
    history: History
    record: Callable[[Outcome], None]

    def _race(self, bucket: int, configs: list[Config]) -> Race | None:
        result = self.runner.race(bucket, configs) if configs else None
        if isinstance(result, Failure):  # one of them is at fault only sometimes; find it by racing each alone
            alone = {config: self.runner.race(bucket, [config]) for config in configs}
            for config, failure in alone.items():
                if isinstance(failure, Failure):
                    self.record(Outcome(config, failure=Failure(failure.status, failure.cause, bucket)))
            sound = [config for config in configs if isinstance(alone[config], Race)]
            result = self.runner.race(bucket, sound) if sound else None
        if not isinstance(result, Race):
            return None
        for config, timing in result.timings.items():
            self.record(Outcome(config, {bucket: timing}, memory_bytes=result.memory_bytes))
        return result

    def decide(
        self, bucket: int, default: Config, incumbent: Config | None, cases: Sequence[Case], finalists: int
    ) -> Winner | None:
        """None when no config is right at this bucket."""
        ranked = self.history.best(bucket, len(self.history.times_us[bucket]))
        holders = [config for config in dict.fromkeys((incumbent, default)) if config in ranked]
        challengers = [config for config in ranked if config not in holders]
        while holders or challengers:
            entrants, challengers = challengers[:finalists], challengers[finalists:]
            race = self._race(bucket, [*holders, *entrants])
            standing = dict(race.timings) if race else {}
            while race and standing:
                config = _choose(standing, default, incumbent)
                failure = self.runner.verify(config, cases)
                if failure is None:
                    source: Source = (
                        "default" if config == default else "incumbent" if config == incumbent else "search"
                    )
                    return Winner(bucket, config, standing[config], standing.get(default), race.limit, source)
                self.record(Outcome(config, failure=Failure(failure.status, failure.cause, bucket)))
                del standing[config]
            holders = []
        return None


def side_by_side(decide: Callable[[int], Winner | None], buckets: Sequence[int], width: int) -> Iterator[Winner | None]:
    """Each bucket's winner in turn, with up to `width` GPUs racing a bucket each."""
    if width == 1:
        yield from map(decide, buckets)
        return
    threads = ThreadPoolExecutor(width)
    try:
        yield from threads.map(decide, buckets)
    finally:
        threads.shutdown(cancel_futures=True)


def drift(winners: Sequence[Winner], history: History) -> str | None:
    """A warning, if the same configs took other times in the race than in the search, or none steadily."""
    changes = [each.timing.time_us / history.times_us[each.bucket][each.config] - 1 for each in winners]
    change, spread = median(changes), median(each.timing.spread_us / each.timing.time_us for each in winners)
    if max(abs(change), spread) <= _DRIFT:
        return None
    return (
        f"times drifted by {change:+.0%} between the search and the race, and spread by {spread:.0%} within it. "
        "The GPU may be shared or throttled; tune again when it is idle."
    )


def _choose(timings: dict[Config, Timing], default: Config, incumbent: Config | None) -> Config:
    """A tie keeps the incumbent, unless the default was faster than it; then a tie keeps the default."""
    fastest = min(timings, key=lambda config: timings[config].time_us)
    for holder in (incumbent, default):
        if holder is None or holder not in timings or timings[fastest].clearly_beats(timings[holder]):
            continue
        if default not in timings or timings[holder].time_us <= timings[default].time_us:
            return holder
    return fastest
