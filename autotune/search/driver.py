"""The search loop: Optuna proposes, a runner measures, and every trial is recorded as it ends."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import optuna
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import threadpool_limits

from autotune.measure.results import Outcome
from autotune.problem import Config, Problem, Value
from autotune.search.history import History
from autotune.search.journal import outcome_attributes
from autotune.search.runner import Runner
from autotune.search.sampler import BucketSampler
from autotune.search.space import Space

_CLEARLY_LOST = 1.05
_LARGEST_BATCH = 32  # of proposals; many workers would idle while a larger one is made
_LEAST_ROUNDS = 5  # of proposing and learning; a short search with all its trials in flight would be a random one


def _all_values(problem: Problem) -> dict[str, list[Value]]:
    """Optuna wants one list for each name, whatever the structure, and a default may lie outside the space."""
    values: dict[str, set[Value]] = {"structure": {kind.structure for kind in problem.structures}}
    for kind in problem.structures:
        for name, allowed in kind.choices().items():
            values.setdefault(name, set()).update(allowed)
    return {name: sorted(allowed) for name, allowed in values.items()}


class Search:
    """Trials in flight live only in memory, so a run that is killed leaves none half done."""

    def __init__(
        self,
        problem: Problem,
        space: Space,
        history: History,
        feasible: Callable[[Config, int], bool],
        runner: Runner,
        seed: int,
        record: Callable[[FrozenTrial], object],
    ) -> None:
        self._space, self._history, self._runner, self._record = space, history, runner, record
        self._values = _all_values(problem)
        self._sampler = BucketSampler(space, history, feasible, seed)
        self._study = optuna.create_study(sampler=self._sampler)
        self._flying: dict[Config, optuna.Trial] = {}
        self._required: set[Config] = set()

    def require(self, configs: Mapping[Config, Sequence[int]]) -> None:
        """Try these first, whatever the budget, at least at the given buckets: the defaults and the incumbents."""
        for config, own in configs.items():
            self._required.add(config)
            wanted = {*own, *(self._sampler.buckets_for(config) if config in self._space else ())}
            if config not in self._history.failed and not set(own) <= self._history.sent.get(config, set()):
                self._sampler.enqueue(config, sorted(wanted))

    def suggest(self, configs: Sequence[Config]) -> None:
        """Try these next, or the nearest that the space has."""
        for config in configs:
            if type(config) in self._space.structures:
                config = self._space.structures[type(config)].snap(config)
                if config not in self._history.sent and (buckets := self._sampler.buckets_for(config)):
                    self._sampler.enqueue(config, buckets)

    def run(self, trials: int, deadline: float, on_progress: Callable[[int], None] = lambda done: None) -> None:
        """Until `trials` configs beyond the required ones have been tried, the space is used up, or time is."""
        runner, sampler = self._runner, self._sampler
        done = sum(outcome.config not in self._required for outcome in self._history.outcomes)
        exhausted, is_whole = False, trials >= sum(each.size for each in self._space.structures.values())
        with threadpool_limits(1):  # the other cores are compiling
            while True:
                in_time = runner.now() < deadline
                capacity = runner.capacity if is_whole else min(runner.capacity, max(8, trials // _LEAST_ROUNDS))
                capacity = self._measurable(capacity, deadline)
                room = capacity - len(self._flying) - sampler.queued
                left = trials - sum(config not in self._required for config in self._history.sent)
                # Proposing in batches shares the cost of the forecasts.
                if in_time and not exhausted and left > 0 and room >= max(1, capacity // 4):
                    exhausted = sampler.propose(min(room, left, _LARGEST_BATCH), is_whole and deadline == math.inf) == 0
                while sampler.queued:
                    self._ask()
                if not self._flying or not (in_time or self._required & self._flying.keys()):
                    break
                wants_more = in_time and not exhausted and min(room, left) > _LARGEST_BATCH
                for outcome in runner.collect(0 if wants_more else 0.2):
                    self._tell(outcome)
                    done += outcome.config not in self._required
                on_progress(done)
        runner.abandon()

    def _measurable(self, trials: int, deadline: float) -> int:
        """How many of so many can be timed by the deadline. A GPU would finish the others too, and delay the race."""
        recent = [outcome.measure_s for outcome in self._history.outcomes[-trials:] if outcome.measure_s]
        if not recent:
            return trials
        return int(min(trials, self._runner.width * (deadline - self._runner.now()) / median(recent)))

    def _ask(self) -> None:
        trial = self._study.ask()
        assert self._sampler.current is not None
        config, buckets = self._sampler.current
        for name in config.to_dict():
            trial.suggest_categorical(name, self._values[name])
        self._flying[config] = trial
        self._runner.submit(config, {bucket: _CLEARLY_LOST * self._history.best_us(bucket) for bucket in buckets})

    def _tell(self, outcome: Outcome) -> None:
        trial = self._flying.pop(outcome.config)
        self._history.add(outcome)
        for name, value in outcome_attributes(outcome).items():
            trial.set_user_attr(name, value)
        if outcome.failure:
            self._record(self._study.tell(trial, state=TrialState.FAIL))
            return
        # One number for Optuna's plots: the trial's time where it did best, over that bucket's first time.
        firsts = {bucket: next(iter(self._history.times_us[bucket].values())) for bucket in outcome.timings}
        value = min(timing.time_us / firsts[bucket] for bucket, timing in outcome.timings.items())
        self._record(self._study.tell(trial, value))
