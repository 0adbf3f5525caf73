"""What a search has learnt so far, and what it may still try."""

from collections.abc import Callable, Collection, Iterable, Sequence

from autotune.errors import MachineError
from autotune.measure.results import Outcome, Timing
from autotune.problem import Config


class History:
    """The times by bucket, and the configs that were sent off or failed.

    Args:
        feasible_at: Gives those of some buckets at which a config is worth timing.
        tuned: The configs that files hold today.
    """

    def __init__(
        self,
        buckets: Sequence[int],
        feasible_at: Callable[[Config, Iterable[int]], list[int]] = lambda config, buckets: list(buckets),
        tuned: Collection[Config] = (),
    ) -> None:
        self.outcomes: list[Outcome] = []
        self.times_us: dict[int, dict[Config, float]] = {bucket: {} for bucket in buckets}
        self.sent: dict[Config, set[int]] = {}  # finished or not, with the buckets at which it was to be timed
        self.failed: set[Config] = set()
        self.feasible_at, self._tuned = feasible_at, tuned
        self._buckets: dict[Config, list[int]] = {}

    def buckets_for(self, config: Config) -> list[int]:
        if (buckets := self._buckets.get(config)) is None:
            buckets = self._buckets[config] = self.feasible_at(config, self.times_us)
        return buckets

    def is_worth_trying(self, config: Config) -> bool:
        return config not in self.sent and bool(self.buckets_for(config))

    def note_sent(self, config: Config, buckets: Sequence[int]) -> None:
        self.sent.setdefault(config, set()).update(buckets)

    def require_fair(self, outcome: Outcome) -> None:
        """A tuned config once ran in time and in memory. If it no longer does, the machine is the likelier cause."""
        if outcome.failure and outcome.failure.status in ("timeout", "out_of_memory") and outcome.config in self._tuned:
            raise MachineError(
                f"a config that was tuned before could not be timed ({outcome.failure.cause}), so nothing may replace "
                "it. Free the machine or raise --timeout; if that config is truly broken, move its file away"
            )

    def add(self, outcome: Outcome) -> None:
        self.require_fair(outcome)
        self.outcomes.append(outcome)
        self.note_sent(outcome.config, list(outcome.timings))
        for bucket, timing in outcome.timings.items():
            self.times_us[bucket][outcome.config] = timing.time_us
        if outcome.failure:
            self.failed.add(outcome.config)
            for times in self.times_us.values():
                times.pop(outcome.config, None)

    def timings(self, bucket: int) -> dict[Config, Timing]:
        """Each config's latest, whether or not it has failed since."""
        return {outcome.config: outcome.timings[bucket] for outcome in self.outcomes if bucket in outcome.timings}

    def best(self, bucket: int, count: int) -> list[Config]:
        times = self.times_us[bucket]
        return sorted(times, key=times.__getitem__)[:count]

    def best_us(self, bucket: int) -> float:
        return min(self.times_us[bucket].values(), default=float("inf"))
