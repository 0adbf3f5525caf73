"""What a search has learnt so far."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.measure.results import Outcome
from autotune.problem import Config


class History:
    def __init__(self, buckets: Sequence[int]) -> None:
        self.outcomes: list[Outcome] = []
        self.times_us: dict[int, dict[Config, float]] = {bucket: {} for bucket in buckets}
        self.sent: dict[Config, set[int]] = {}  # finished or not, with the buckets at which it was to be timed
        self.failed: set[Config] = set()

    def note_sent(self, config: Config, buckets: Sequence[int]) -> None:
        self.sent.setdefault(config, set()).update(buckets)

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self.note_sent(outcome.config, list(outcome.timings))
        for bucket, timing in outcome.timings.items():
            self.times_us[bucket][outcome.config] = timing.time_us
        if outcome.failure:
            self.failed.add(outcome.config)
            for times in self.times_us.values():
                times.pop(outcome.config, None)

    def best(self, bucket: int, count: int) -> list[Config]:
        times = self.times_us[bucket]
        return sorted(times, key=times.__getitem__)[:count]

    def best_us(self, bucket: int) -> float:
        return min(self.times_us[bucket].values(), default=float("inf"))
