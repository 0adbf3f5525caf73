"""The final selection. The search's best is biased by luck, so finalists are timed afresh beside today's config."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from statistics import median
from typing import Literal

from autotune.errors import MachineError
from autotune.measure.results import Failure, HeadToHead, Outcome, Roofline, Timing, combined
from autotune.problem import Config
from autotune.search import kinds
from autotune.search.history import History
from autotune.target import Case, Target
from autotune.workers.runner import Runner

Source = Literal["search", "default", "incumbent"]
FINALISTS = 4
_DRIFT = 0.05


@dataclass(frozen=True)
class Winner:
    bucket: int
    config: Config
    timing: Timing
    default: Timing | None  # None if the default failed
    limit: Roofline | None
    source: Source
    served: Timing | None = None  # what was served before this run; None if that failed
    kinds: Mapping[str, Config] = field(default_factory=dict)  # of batch, that have a config of their own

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
    def gain_over_served(self) -> float | None:
        return self.served.time_us / self.timing.time_us if self.served else None

    @property
    def within_noise(self) -> bool:
        return self.default is not None and not self.timing.clearly_beats(self.default)


def edge_cases(target: Target, bucket: int, low: int, high: int) -> list[Case]:
    """Both ends of the range that a bucket serves, an odd size in it, and the target's hard batches."""
    odd = min(((low + bucket) // 2) | 1, high)
    sizes = sorted({low, high, odd} - {bucket}, reverse=True)
    return [*(Case(size, target.timed_kinds[0]) for size in sizes), *(Case(odd, kind) for kind in target.hard_kinds)]


@dataclass
class Selection:
    runner: Runner
    history: History
    record: Callable[[Outcome], None]
    failed: set[Config] = field(default_factory=set)  # here, at any bucket
    told_kinds: Sequence[str] = ()
    kind_incumbents: Mapping[int, Mapping[str, Config]] = field(default_factory=dict)

    def _fail(self, config: Config, failure: Failure, bucket: int) -> None:
        self.history.require_fair(outcome := Outcome(config, failure=Failure(failure.status, failure.cause, bucket)))
        self.failed.add(config)
        self.record(outcome)

    def _head_to_head(self, bucket: int, configs: list[Config]) -> HeadToHead | None:
        """None if all of them fail."""
        result = self.runner.head_to_head(bucket, configs)
        if isinstance(result, Failure):  # one of them is at fault only sometimes; find it by timing each alone
            for config in configs:
                if isinstance(alone := self.runner.head_to_head(bucket, [config]), Failure):
                    self._fail(config, alone, bucket)
            if not (sound := [config for config in configs if config not in self.failed]):
                return None
            if isinstance(result := self.runner.head_to_head(bucket, sound), Failure):
                raise MachineError(f"configs that each run alone could not be timed side by side ({result.cause})")
        for config, timing in result.timings.items():
            self.record(Outcome(config, {bucket: timing}, memory_bytes=result.memory_bytes))
        return result

    def _is_right(self, bucket: int, cases: Sequence[Case], config: Config) -> bool:
        if failure := self.runner.verify(config, cases):
            self._fail(config, failure, bucket)
        return failure is None

    def decide(
        self, bucket: int, default: Config, incumbent: Config | None, cases: Sequence[Case], finalists: int
    ) -> Winner | None:
        """None when no config is right at this bucket."""
        ranked = [
            each for each in self.history.best(bucket, len(self.history.times_us[bucket])) if each not in self.failed
        ]
        holders = [config for config in dict.fromkeys((incumbent, default)) if config in ranked]
        challengers = [config for config in ranked if config not in holders]
        own = self.kind_incumbents.get(bucket, {})
        timings = self.history.timings(bucket)
        searched = {config: timings[config] for config in ranked}
        others = [*(config for config in own.values() if config in ranked), *kinds.finalists(self.told_kinds, searched)]
        is_right = cache(partial(self._is_right, bucket, cases))
        while holders or challengers:
            entrants, challengers = challengers[:finalists], challengers[finalists:]
            result = self._head_to_head(bucket, list(dict.fromkeys([*holders, *entrants, *others])))
            standing = dict(result.timings) if result else {}
            while result and standing:
                fair = standing if self.told_kinds else kinds.without_bad_trades(standing, incumbent or default)
                if not is_right(best := _choose(fair, default, incumbent)):
                    del standing[best]
                    continue
                config, by_kind = kinds.divide(
                    self.told_kinds, standing, best, lambda kind: own.get(kind or "", incumbent or default), is_right
                )
                is_kept = (config, by_kind) == (incumbent, own)
                source: Source = (
                    "default" if config == default and not by_kind else "incumbent" if is_kept else "search"
                )
                timing, served = combined(standing, config, by_kind), combined(standing, incumbent or default, own)
                assert timing is not None
                return Winner(bucket, config, timing, standing.get(default), result.roofline, source, served, by_kind)
            holders, others = [], []
        return None

    def decide_all(
        self, decide: Callable[[int], Winner | None], buckets: Sequence[int]
    ) -> Iterator[dict[int, Winner | None]]:
        """The winners so far, after each decision. A bucket whose winner fails at another is decided again."""
        winners: dict[int, Winner | None] = {}
        while buckets:
            for bucket, winner in zip(buckets, side_by_side(decide, buckets, self.runner.width), strict=True):
                winners[bucket] = winner
                yield winners
            buckets = [
                bucket
                for bucket, winner in winners.items()
                if winner and self.failed & {winner.config, *winner.kinds.values()}
            ]


def side_by_side(decide: Callable[[int], Winner | None], buckets: Sequence[int], width: int) -> Iterator[Winner | None]:
    """Each bucket's winner in turn, with up to `width` GPUs timing a bucket each."""
    if width == 1:
        yield from map(decide, buckets)
        return
    threads = ThreadPoolExecutor(width)
    try:
        yield from threads.map(decide, buckets)
    finally:
        threads.shutdown(cancel_futures=True)


def drift(winners: Sequence[Winner], history: History) -> str | None:
    """A warning, if the same configs took other times in the final selection than in the search, or none steadily."""
    before = (combined(history.timings(each.bucket), each.config, each.kinds) or each.timing for each in winners)
    changes = [each.timing.time_us / then.time_us - 1 for each, then in zip(winners, before, strict=True)]
    change, spread = median(changes), median(each.timing.spread_us / each.timing.time_us for each in winners)
    if max(abs(change), spread) <= _DRIFT:
        return None
    return (
        f"times drifted by {change:+.0%} between the search and the final selection, and spread by {spread:.0%} "
        "within it. The GPU may be shared or throttled; tune again when it is idle."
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
