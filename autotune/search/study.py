"""The search loop: an Optuna study asks its sampler for configs, a runner measures them, and the study is told."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from statistics import geometric_mean, median

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import threadpool_limits

from autotune.errors import InputError, summary
from autotune.log import log
from autotune.measure.results import Outcome
from autotune.problem import Config
from autotune.search.history import History
from autotune.search.journal import outcome_attributes
from autotune.search.proposing import ConfigSampler
from autotune.search.space import Space
from autotune.workers.runner import Runner

_CLEARLY_LOST = 1.05
_LEAST_ROUNDS = 5  # of proposing and learning; a short search with all its trials in flight would be a random one
_LONGEST_BATCH = 32  # of proposals; many workers would idle while a longer one is made
# A sampler that proposes nothing new and feasible this often in a row, or for this long, is taken to have no more.
_MOST_REFUSALS = 2000
_LONGEST_REFUSING_S = 30.0
_COUNTABLE = 4096  # configs; in a space up to this size, we see for ourselves that none is left


class _Study(optuna.Study):
    """Held in memory. Optuna lets a sampler stop a study only within `optimize`, and we ask and tell."""

    def __init__(self, sampler: BaseSampler) -> None:
        storage = optuna.storages.InMemoryStorage()
        super().__init__(optuna.create_study(storage=storage).study_name, storage, sampler)
        self.is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True


class Search:
    """Trials in flight live only in memory, so a run that is killed leaves none half done.

    A proposal that is infeasible or was made before is pruned at once: the sampler learns of it, nothing is compiled,
    and it is not recorded.

    Args:
        record: Is given each trial that was measured, as it ends.
        resumed: Trials of an interrupted run, whose outcomes `history` already has.
    """

    def __init__(
        self,
        space: Space,
        history: History,
        sampler: BaseSampler,
        runner: Runner,
        record: Callable[[FrozenTrial], object],
        resumed: Sequence[FrozenTrial] = (),
    ) -> None:
        self._space, self._history, self._runner, self._record = space, history, runner, record
        self._study = _Study(sampler)
        self._study.add_trials([trial for trial in resumed if trial.params])
        self._flying: dict[Config, optuna.Trial | None] = {}  # None for a config outside the space
        self._untold: list[tuple[optuna.Trial | None, Outcome]] = []
        self._required: set[Config] = set()
        self._baselines_us: dict[int, float] = {}
        self._refusals, self._refusing_s = 0, 0.0

    def require(self, configs: Mapping[Config, Sequence[int]]) -> None:
        """Try these first, whatever the budget, at least at the given buckets: the defaults and the incumbents."""
        history = self._history
        for config, own in configs.items():
            self._required.add(config)
            if config not in history.failed and not set(own) <= history.sent.get(config, set()):
                self._enqueue(config, sorted({*own, *(history.buckets_for(config) if config in self._space else ())}))

    def suggest(self, configs: Sequence[Config], most: int) -> None:
        """Try up to so many of these next, or the nearest that the space has."""
        for config in configs:
            if most > 0 and type(config) in self._space.structures:
                config = self._space.structures[type(config)].snap(config)
                most -= config not in self._required
                if self._history.is_worth_trying(config):
                    self._enqueue(config, self._history.buckets_for(config))

    def run(self, trials: int, deadline: float, on_progress: Callable[[int], None] = lambda done: None) -> None:
        """Until `trials` configs beyond the required ones have been tried, the sampler has no more, or time is up."""
        runner, history = self._runner, self._history
        done = sum(outcome.config not in self._required for outcome in history.outcomes)
        try:
            with threadpool_limits(1):  # the other cores are compiling
                while True:
                    in_time = runner.now() < deadline
                    wanted = self._room(trials, deadline) if in_time else 0
                    for _ in range(_LONGEST_BATCH):
                        if wanted > 0 and not self._study.is_stopped:
                            wanted -= self._ask()
                    wants_more = wanted > 0 and not self._study.is_stopped
                    if not (self._flying or wants_more) or not (in_time or self._required & self._flying.keys()):
                        break
                    for outcome in runner.collect(0 if wants_more else 0.2):
                        history.add(outcome)
                        self._untold.append((self._flying.pop(outcome.config), outcome))
                        done += outcome.config not in self._required
                    if not self._required & self._flying.keys():  # their times are what the others are measured by
                        self._tell_all()
                    on_progress(done)
        finally:
            self._tell_all()
        runner.abandon()

    def _room(self, trials: int, deadline: float) -> int:
        """How many configs to ask for now. Asking in batches shares the cost of a sampler's model."""
        # A longer queue evens out slow and quick compilations. It delays learning, so it grows with what is known.
        capacity = min(2 * self._runner.capacity, max(self._runner.capacity, len(self._history.outcomes) // 3))
        if trials < self._space.size:
            capacity = min(capacity, max(8, trials // _LEAST_ROUNDS))
        # No more than can be timed by the deadline: a GPU would finish the others too, and delay the final selection.
        if recent := [outcome.measure_s for outcome in self._history.outcomes[-capacity:] if outcome.measure_s]:
            capacity = int(min(capacity, self._runner.width * (deadline - self._runner.now()) / median(recent)))
        room, left = capacity - len(self._flying), trials - len(self._history.sent.keys() - self._required)
        return min(room, left) if room >= max(1, capacity // 4) else 0

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """A user's sampler may not suit the space: a grid that lacks one of its parameters, say."""
        try:
            yield
        except (ValueError, KeyError, TypeError, ImportError) as error:
            if isinstance(self._study.sampler, ConfigSampler):
                raise
            names = {name: None for each in self._space.structures.values() for name in self._space.parameters(each[0])}
            raise InputError(
                f"The sampler failed ({summary(error)}). The study's parameters, all categorical, are "
                f"{', '.join(names)}."
            ) from None

    def _start(self, config: Config, trial: optuna.Trial | None, buckets: Sequence[int]) -> None:
        self._history.note_sent(config, buckets)
        self._flying[config] = trial
        self._runner.submit(config, {bucket: _CLEARLY_LOST * self._history.best_us(bucket) for bucket in buckets})

    def _enqueue(self, config: Config, buckets: Sequence[int]) -> None:
        trial = None
        if config in self._space:
            with self._sampling():
                self._study.enqueue_trial(self._space.parameters(config))
                self._space.suggest(trial := self._study.ask())
        self._start(config, trial, buckets)

    def _ask(self) -> bool:
        """Whether a trial was started."""
        study, sampler, began = self._study, self._study.sampler, time.monotonic()
        with self._sampling():
            trial = study.ask()
            if study.is_stopped:
                return False
            if not self._history.is_worth_trying(config := self._space.suggest(trial)):
                study.tell(trial, state=TrialState.PRUNED)
                self._note_refusal(time.monotonic() - began)
                return False
        self._refusals, self._refusing_s = 0, 0.0
        buckets_of = sampler.buckets_worth_timing if isinstance(sampler, ConfigSampler) else self._history.buckets_for
        self._start(config, trial, buckets_of(config))
        return True

    @cached_property
    def _feasible_configs(self) -> set[Config]:
        configs = (config for structure in self._space.structures.values() for config in structure)
        return set(filter(self._history.buckets_for, configs))

    def _note_refusal(self, seconds: float) -> None:
        self._refusals, self._refusing_s = self._refusals + 1, self._refusing_s + seconds
        if self._space.size <= _COUNTABLE and self._feasible_configs <= self._history.sent.keys():
            self._study.stop()
        elif self._refusals >= _MOST_REFUSALS or self._refusing_s > _LONGEST_REFUSING_S:
            log.warning(
                "warning: the sampler proposed nothing new and feasible %d times in a row, so the search ends early.",
                self._refusals,
            )
            self._study.stop()

    def _value(self, outcome: Outcome) -> float:
        """Its time over that of what runs today, as a geometric mean over the buckets at which it was timed."""
        for bucket in outcome.timings.keys() - self._baselines_us.keys():
            times = self._history.times_us[bucket]
            today = [times[config] for config in self._required if config in times]
            self._baselines_us[bucket] = min(today or [*times.values(), outcome.timings[bucket].time_us][:1])
        return geometric_mean(each.time_us / self._baselines_us[bucket] for bucket, each in outcome.timings.items())

    def _tell_all(self) -> None:
        while self._untold:
            trial, outcome = self._untold.pop(0)
            attributes = outcome_attributes(outcome)
            if trial is None:  # it has no parameters, and as a complete trial it would spoil Optuna's importances
                self._record(optuna.trial.create_trial(state=TrialState.PRUNED, user_attrs=attributes))
                continue
            for name, value in attributes.items():
                trial.set_user_attr(name, value)
            result = {"state": TrialState.FAIL} if outcome.failure else {"values": self._value(outcome)}
            with self._sampling():
                self._record(self._study.tell(trial, **result))  # type: ignore[arg-type]
