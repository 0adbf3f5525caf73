"""The default Optuna sampler. Compiling is the cost, so one config is compiled once and timed at many buckets.

Optuna's own samplers serve one objective. This one keeps a forecast for each bucket, and proposes the config with
the largest expected gain at any of them. (The sum would neglect a bucket that is unlike the others.)
"""

import random
from collections.abc import Iterator

import numpy as np

from autotune.problem import Config
from autotune.search.history import History
from autotune.search.proposing import ConfigSampler
from autotune.search.space import Space
from autotune.search.surrogate import Encoded, Forecast, likeness

_WHOLE = 2048  # a structure with no more configs than this is weighed whole; a larger one, around its best
_MUTATIONS = 900
_RANDOM_START = 12
_LARGEST_BATCH = 32  # of proposals from one set of forecasts
_LOCAL_EVERY = 3
_HOPELESS = -2.5  # standard deviations


class BucketSampler(ConfigSampler):
    """With `slow_first` all will be tried anyway, so the quickest to compile come last, when compilers idle."""

    def __init__(self, space: Space, history: History, seed: int, slow_first: bool = False) -> None:
        super().__init__(space, history)
        self._slow_first, self._rng = slow_first, random.Random(f"{seed}/{len(history.outcomes)}")
        self._steps: dict[tuple[Config, int], list[Config]] = {}
        self._whole = [config for each in space.structures.values() if each.size <= _WHOLE for config in each]
        self._batch: Iterator[tuple[Config, list[int]]] = iter(())
        self._outcomes_known = 0
        self._hopeful: list[int] = []

    def propose(self) -> Config | None:
        """Forecasts are costly, so one set serves until another trial ends."""
        is_current = self._outcomes_known == len(self._history.outcomes)
        if not is_current or (proposal := next(self._batch, None)) is None:
            self._batch, self._outcomes_known = self._proposals(), len(self._history.outcomes)
            proposal = next(self._batch, None)
        config, self._hopeful = proposal or (None, [])
        return config

    def buckets_worth_timing(self, config: Config) -> list[int]:
        return self._hopeful

    def _proposals(self) -> Iterator[tuple[Config, list[int]]]:
        """The most promising configs in turn, each with the buckets at which it may win."""
        drawn = self._candidates(200) or self._candidates(20_000) or self._plainest()
        beside = self._beside_the_best(drawn)
        candidates = list(dict.fromkeys([*drawn, *beside]))
        if not candidates:
            return
        encoded = Encoded(self._space, candidates)
        forecasts = self._forecasts(candidates, encoded)
        near = [beside.get(config, ()) for config in candidates]
        is_beside = {
            bucket: np.array([bucket in near[at] for at in members.tolist()], bool)
            for bucket, (members, _) in forecasts.items()
        }
        taken: list[int] = []
        compile_s = self._compile_times(encoded) if self._slow_first else None

        def expected_gains() -> np.ndarray:
            gains, local = np.zeros((2, len(candidates)))
            if len(self._history.sent) < _RANDOM_START:
                return gains  # the candidates are in random order; forecasts from nothing would try only extremes
            for bucket, (members, forecast) in forecasts.items():
                expected = forecast.expected_gain()
                gains[members] = np.maximum(gains[members], expected)
                local[members] = np.maximum(local[members], expected * is_beside[bucket])
            local[taken] = 0
            # A forecast can be sure and wrong. Now and then, step from a bucket's best whatever it says.
            return local if len(self._history.sent) % _LOCAL_EVERY == 0 and local.any() else gains

        for _ in range(min(_LARGEST_BATCH, len(candidates))):
            priority = expected_gains() if compile_s is None else compile_s
            priority[taken] = -1
            taken.append(best := int(priority.argmax()))
            places = {
                bucket: int(np.searchsorted(forecasts[bucket][0], best))
                for bucket in self._history.buckets_for(candidates[best])
            }
            chances = {bucket: forecasts[bucket][1].chances()[place] for bucket, place in places.items()}
            buckets = [
                bucket
                for bucket, chance in chances.items()
                if chance >= min(_HOPELESS, max(chances.values())) or bucket in near[best]
            ]
            alike = likeness(Encoded(self._space, [candidates[best]]), encoded)[0]
            for bucket in buckets:
                members, forecast = forecasts[bucket]
                forecast.assume_timed(places[bucket], alike[members])
            yield candidates[best], buckets

    def _plainest(self) -> list[Config]:
        """For a small shape, so little of a space may be feasible that no draw hits it."""
        nearest = (structure.snap(kind()) for kind, structure in self._space.structures.items())
        return list(filter(self._history.is_worth_trying, nearest))

    def _compile_times(self, candidates: Encoded) -> np.ndarray | None:
        """A guess from the trials that are most alike, once there are some."""
        ended = [outcome for outcome in self._history.outcomes if outcome.config in self._space]
        if len(ended) < _RANDOM_START:
            return None
        alike = likeness(candidates, Encoded(self._space, [outcome.config for outcome in ended]))
        weights = alike.astype(float) ** 4 + 1e-30
        return weights @ [outcome.compile_s for outcome in ended] / weights.sum(axis=1)

    def _beside_the_best(self, drawn: list[Config]) -> dict[Config, list[int]]:
        """Untried configs, each with the buckets whose best it is one step from."""
        found: dict[Config, list[int]] = {}
        for bucket in self._history.times_us:
            for best in self._history.best(bucket, 1):
                for config in self._steps_from(best, bucket, drawn) if best in self._space else ():
                    if config not in self._history.sent:
                        found.setdefault(config, []).append(bucket)
        return found

    def _steps_from(self, best: Config, bucket: int, drawn: list[Config]) -> list[Config]:
        """Choices depend on each other. Without the detours, one that does not matter could pin one that does."""
        if (best, bucket) not in self._steps:
            structure = self._space.structures[type(best)]

            def allowed(config: Config) -> bool:
                return bool(self._history.feasible_at(config, [bucket]))

            others = [config for config in drawn if bucket in self._history.buckets_for(config)]
            steps = (
                step if allowed(step) else structure.detour(best, step, others, allowed)
                for step in structure.neighbours(best)
            )
            self._steps[best, bucket] = [step for step in steps if step is not None]
        return self._steps[best, bucket]

    def _forecasts(self, candidates: list[Config], encoded: Encoded) -> dict[int, tuple[np.ndarray, Forecast]]:
        """For each bucket: which candidates are feasible there, and their forecast."""
        history = self._history
        sent = [config for config in history.sent if type(config) in self._space.structures]
        place = {config: at for at, config in enumerate(sent)}
        tried = Encoded(self._space, sent)
        known, cross = likeness(tried, tried), likeness(tried, encoded)
        feasible_at = [self._history.buckets_for(config) for config in candidates]
        forecasts = {}
        for bucket, all_times in history.times_us.items():
            times = {config: time for config, time in all_times.items() if config in place}
            untimed = [config for config in sent if bucket in history.sent[config] and config not in times]
            rows = np.array([place[config] for config in (*times, *untimed)], int)
            members = np.flatnonzero([bucket in buckets for buckets in feasible_at])
            forecast = Forecast(list(times.values()), known[np.ix_(rows, rows)], cross[np.ix_(rows, members)])
            forecasts[bucket] = members, forecast
        return forecasts

    def _candidates(self, draws: int) -> list[Config]:
        rng, history = self._rng, self._history
        found = list(self._whole)
        for kind, structure in self._space.structures.items():
            if structure.size <= _WHOLE:
                continue
            leaders = []
            for times in history.times_us.values():
                ours = sorted((config for config in times if type(config) is kind), key=times.__getitem__)
                leaders += [structure.snap(config) for config in ours[:1] + ours[:3]]
            leaders = leaders or [structure.snap(config) for config in history.sent if type(config) is kind]
            found += [structure.draw(rng) for _ in range(draws)]
            if leaders:
                found += [structure.mutate(rng.choice(leaders), rng) for _ in range(_MUTATIONS)]
                for at, leader in enumerate(leaders):  # with the others of its bucket, and of the neighbours
                    for other in rng.choices(leaders[max(0, at - 6) : at + 7], k=2):
                        found += structure.cross(leader, other)
        rng.shuffle(found)
        return [config for config in dict.fromkeys(found) if history.is_worth_trying(config)]
