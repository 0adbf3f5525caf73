"""Searches a kernel's `space` with Optuna, once it is known what the right result is."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass, replace
from typing import Any

import optuna

from autotune.decorator.contest import Contest, number_of
from autotune.decorator.job import BUCKET
from autotune.measure.results import Outcome
from autotune.problem import Config, Problem, Value, one_of
from autotune.search.bucket_sampler import BucketSampler
from autotune.search.history import History
from autotune.search.space import whole_space
from autotune.search.study import Search


class _Runner:
    """Puts the study's configs to a contest, which knows them by number."""

    width, now = 1, staticmethod(time.monotonic)

    def __init__(self, contest: Contest, numbers: Mapping[Config, int]) -> None:
        self._contest, self._numbers, self.capacity = contest, numbers, contest.runner.capacity
        self._points = {number: point for point, number in numbers.items()}

    def translated(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        known = (each for each in outcomes if number_of(each) in self._points)
        return [replace(each, config=self._points[number_of(each)]) for each in known]

    def submit(self, config: Config, cutoffs_us: Mapping[int, float]) -> None:
        self._contest.submit(self._numbers[config])

    def collect(self, timeout_s: float) -> list[Outcome]:
        return self.translated(self._contest.collect(timeout_s))

    def abandon(self) -> None:
        """With no deadline, nothing is in flight at the end."""


def search(
    contest: Contest, space: Mapping[str, Sequence[Value]], points: Mapping[int, Sequence[Value]], trials: int
) -> None:
    """`points` has, by number, the values of the configs that were not pruned. Those already tried count as trials."""
    choices = [(f"choice_{name}", Any, one_of(*values)) for name, values in space.items()]
    kind = make_dataclass("Point", choices, bases=(Config,), frozen=True)
    numbers = {kind(*values): number for number, values in points.items()}
    runner: Any = _Runner(contest, numbers)
    history = History([BUCKET], lambda config, buckets: list(buckets) if config in numbers else [])
    for outcome in runner.translated(contest.outcomes):
        history.add(outcome)
        history.note_sent(outcome.config, [BUCKET])
    searched = whole_space(type("Call", (Problem,), {"structures": (kind,)})())
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        Search(searched, history, BucketSampler(searched, history, 0), runner, lambda trial: None).run(trials, math.inf)
    finally:
        optuna.logging.set_verbosity(verbosity)
