"""One tuning run: the search, the final selection, and the files that it leaves."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune.errors import AutotuneError
from autotune.log import log
from autotune.measure.results import Outcome
from autotune.problem import Config, cdiv
from autotune.runtime import serving
from autotune.search import seeds
from autotune.search.history import History
from autotune.search.journal import Journal
from autotune.search.plan import Plan
from autotune.search.samplers import make_sampler
from autotune.search.selection import FINALISTS, Selection, Winner, drift, edge_cases
from autotune.search.study import Search
from autotune.search.table import write_table
from autotune.store import schema
from autotune.version import __version__
from autotune.workers.group import Versions
from autotune.workers.runner import Runner

_SELECTION_S = 0.8  # about what timing and verifying one bucket's finalists takes


@dataclass(frozen=True)
class Progress:
    phase: str  # "search", or "race" for the final selection
    done: int
    total: int
    failed: int
    resumed: int  # trials taken over from an interrupted run
    seconds_left: float | None


@dataclass(frozen=True)
class TuneResult:
    plan: Plan
    winners: Sequence[Winner]
    unsolved: Sequence[int]  # buckets at which no config was right
    trials: int
    resumed: int
    failures: Mapping[str, int]  # by status
    seconds: float
    table: Path
    journal: Path
    set_aside: Path | None  # where an unusable file of the same name went

    @property
    def path(self) -> Path:
        return self.plan.path


class Run:
    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        versions: Versions,
        started: float,
        deadline: float,
        progress: Callable[[Progress], None],
    ) -> None:
        self._plan, self._journal, self._progress = plan, journal, progress
        self._started, self._deadline = started, deadline
        problem, device = plan.target.problem, plan.device
        self._finals: list[Outcome] = []
        self._defaults = {bucket: problem.default_config(bucket, device) for bucket in plan.buckets}
        self._incumbents = plan.config_file.incumbents(plan.buckets)
        self._kind_incumbents = plan.config_file.kind_incumbents(plan.buckets)
        self._served = [*self._incumbents.items()]
        self._served += [(bucket, config) for bucket, own in self._kind_incumbents.items() for config in own.values()]
        tuned = {config for _, config in self._served} - set(self._defaults.values())
        self._history, self._resumed = History(plan.buckets, plan.feasible_at, tuned), len(journal.outcomes)
        for outcome in journal.outcomes:
            self._history.add(outcome)
        self._provenance = schema.Provenance(
            **versions._asdict(),
            kernel=problem.kernel_version,
            autotune=__version__,
            date=date.today().isoformat(),
            workload="+".join(plan.target.timed_kinds),
            engine=plan.target.kernel_name,
        )

    def complete(self, runner: Runner, sampler: str | BaseSampler, trials: int, seed: int) -> TuneResult:
        plan, journal = self._plan, self._journal
        winners: list[Winner] = []
        try:
            self._search(runner, sampler, trials, seed)
            winners = self._select(runner)
        finally:
            if self._history.outcomes:
                phases = {"search": self._history.outcomes, "race": self._finals}
                write_table(
                    path=journal.table,
                    problem=plan.target.problem,
                    device_name=plan.device.name,
                    provenance=self._provenance,
                    phases=phases,
                    defaults=self._defaults,
                    winners={winner.bucket: winner for winner in winners},
                )
        failures = [outcome.failure for outcome in (*self._history.outcomes, *self._finals) if outcome.failure]
        if not winners:
            journal.finish()
            first = f" The first failed with {failures[0].status}: {failures[0].cause}." if failures else ""
            raise AutotuneError(f"No config was right, so none was written.{first} All causes are in {journal.table}.")
        entries = {winner.bucket: self._entry(winner) for winner in winners}
        set_aside = plan.config_file.write(entries)
        journal.finish()
        serving.reload()
        if not plan.device.is_interpreter and (drifted := drift(winners, self._history)):
            log.warning("warning: %s", drifted)
        return TuneResult(
            plan=plan,
            winners=winners,
            unsolved=[bucket for bucket in plan.buckets if bucket not in entries],
            trials=len(self._history.outcomes),
            resumed=self._resumed,
            failures=Counter(failure.status for failure in failures),
            seconds=time.monotonic() - self._started,
            table=journal.table,
            journal=journal.path,
            set_aside=set_aside,
        )

    def _report(self, phase: str, done: int, total: int, seconds_left: float | None) -> None:
        self._progress(Progress(phase, done, total, len(self._history.failed), self._resumed, seconds_left))

    def _search(self, runner: Runner, sampler: str | BaseSampler, trials: int, seed: int) -> None:
        plan, problem = self._plan, self._plan.target.problem
        tries_all = trials >= plan.space.size and self._deadline == math.inf
        sampler, journal = make_sampler(sampler, plan.space, self._history, seed, tries_all), self._journal
        search = Search(plan.space, self._history, sampler, runner, journal.study.add_trial, journal.trials)
        required: dict[Config, list[int]] = {}
        for bucket, config in (*self._defaults.items(), *self._served):
            required.setdefault(config, []).append(bucket)
        search.require(required)
        nearest = seeds.from_nearest_file(problem, plan.device, plan.config_file.search_path)
        search.suggest([*seeds.from_unfinished_runs(problem, journal.path), *nearest], most=trials // 4)
        selection_s = min(_SELECTION_S * cdiv(len(plan.buckets), runner.width), 0.4 * (self._deadline - self._started))
        total = min(trials, plan.space.size)
        first: list[tuple[float, int]] = []  # when the first trial ended; the start-up before it is no guide

        def on_progress(done: int) -> None:
            now, left = runner.now(), None
            if not first and len(self._history.outcomes) > self._resumed:
                first.append((now, done))
            if first and done > first[0][1]:
                left = max(0, total - done) * (now - first[0][0]) / (done - first[0][1]) + selection_s
            if self._deadline < math.inf:
                left = max(0.0, min(self._deadline - now, math.inf if left is None else left))
            self._report("search", min(done, total), total, left)

        search.run(trials, self._deadline - selection_s, on_progress)

    def _select(self, runner: Runner) -> list[Winner]:
        plan, winners = self._plan, dict[int, Winner | None]()
        told, began = plan.target.problem.told_kinds, runner.now()
        selection = Selection(runner, self._history, self._finals.append, set(), told, self._kind_incumbents)

        def seconds_left() -> float:
            each_s = (runner.now() - began) / len(winners) if winners else _SELECTION_S / runner.width
            return (len(plan.buckets) - len(winners)) * each_s

        def decide(bucket: int) -> Winner | None:
            finalists = FINALISTS if runner.now() + seconds_left() < self._deadline else 1
            cases = edge_cases(plan.target, bucket, *plan.sizes_served(bucket))
            return selection.decide(bucket, self._defaults[bucket], self._incumbents.get(bucket), cases, finalists)

        self._report("race", 0, len(plan.buckets), seconds_left())
        for decided in selection.decide_all(decide, plan.buckets[::-1]):
            winners.update(decided)
            self._report("race", len(winners), len(plan.buckets), seconds_left())
        return [winner for bucket in plan.buckets if (winner := winners[bucket])]

    def _entry(self, winner: Winner) -> schema.Entry:
        times = winner.timing.time_us, winner.timing.spread_us, winner.default_us, winner.limit_us
        time_us, spread_us, default_us, limit_us = (None if each is None else round(each, 2) for each in times)
        kinds = {kind: config.to_dict() for kind, config in winner.kinds.items()}
        return schema.Entry(winner.config.to_dict(), time_us, spread_us, default_us, limit_us, self._provenance, kinds)
