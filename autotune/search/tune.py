"""`autotune.tune`: plan, search, race, write."""

from __future__ import annotations

import hashlib
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import cast

import torch

from autotune import __version__
from autotune.errors import AutotuneError, InputError
from autotune.measure.results import Outcome
from autotune.ops import serving
from autotune.problem import Config, cdiv
from autotune.search import seeds
from autotune.search.driver import Search
from autotune.search.final import FINALISTS, Final, Winner, drift, edge_cases, side_by_side
from autotune.search.history import History
from autotune.search.journal import Journal, open_journal, outcome_of
from autotune.search.plan import Plan, StrPath, make_plan
from autotune.search.runner import Runner, Timeouts
from autotune.search.table import write_table
from autotune.search.team import Job, Team, Versions, teams
from autotune.store import schema
from autotune.store.catalogue import log
from autotune.targets.base import Target

_FINAL_S = 0.8  # about what racing and verifying one bucket takes
_ENDING_S = 1.5  # and writing the files and ending the processes


@dataclass(frozen=True)
class Progress:
    phase: str  # "search" or "race"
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


def tune(
    target: Target,
    *,
    buckets: Sequence[int] | None = None,
    trials: int | None = None,
    budget_s: float | None = None,
    space: StrPath | None = None,
    out: StrPath | None = None,
    device: str | torch.device | Team = "auto",
    ray: str | None = None,
    seed: int = 0,
    jobs: int | None = None,
    timeout_s: float | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> TuneResult:
    """Search for the target's fastest right config at each bucket, and merge the winners into its file.

    An interrupted call resumes when it is made again.

    Args:
        buckets: The batch sizes to tune. By default, the problem's standard ones.
        trials: How many configs to try, beyond the defaults and those served today.
        budget_s: Stop searching in time to end after about this long.
        space: A TOML file to search instead of the target's own.
        out: The folder to write to. By default, the user's.
        device: "auto", "cuda", "cuda:N", "cpu", or GPUs of one kind: "all", "cuda:0,cuda:1". With no GPU, "auto"
            rehearses a miniature on the interpreter.
        ray: The address of a Ray cluster whose GPUs are of one kind, or "local".
        jobs: How many processes compile for each GPU. By default, its share of the spare cores.
        timeout_s: After this long, a candidate that is compiling or running counts as hung.
    """
    started = time.monotonic()
    for name, value in (("trials", trials), ("budget", budget_s), ("jobs", jobs), ("timeout", timeout_s)):
        if value is not None and not value > 0:
            raise InputError(f"--{name} {value} must be above 0.")
    is_named = isinstance(device, str | torch.device)
    with teams(str(device), ray) if is_named else nullcontext([cast(Team, device)]) as (team, *others):
        if others:
            raise InputError(
                f"These GPUs are unlike ({team.device.name}, {others[0].device.name}), and each kind needs its own "
                "file. Call tune once for each kind, or use the command, which does."
            )
        found = team.device
        if cause := target.unready(found):
            raise InputError(cause)
        plan = make_plan(target.miniature() if found.is_interpreter else target, found, buckets, space, out)
        if trials is None:
            trials = 4 if found.is_interpreter else plan.target.usual_trials(len(plan.buckets))
        timeouts = Timeouts(timeout_s, timeout_s) if timeout_s else Timeouts()
        # Trials carry over only where the same config would be measured the same way.
        identity = plan.target, plan.buckets, plan.space, seed, target.problem.kernel_version, team.versions.triton
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
        try:
            with (
                open_journal(plan.prepare_folders(), key, plan.path.stem) as journal,
                team.start(Job(plan.target, plan.largest, seed, trials, jobs, timeouts)) as runner,
            ):
                deadline = started + (budget_s - min(_ENDING_S, 0.05 * budget_s) if budget_s else math.inf)
                run = _Run(plan, journal, team.versions, started, deadline, progress or (lambda state: None))
                return run.complete(runner, trials, seed)
        except OSError as error:
            raise AutotuneError(f"{error}. Mend that and run the same command; finished trials are kept.") from None


class _Run:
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
        self._history = History(plan.buckets)
        for trial in journal.study.get_trials(deepcopy=False):
            self._history.add(outcome_of(trial, problem))
        self._resumed = len(self._history.outcomes)
        self._raced: list[Outcome] = []
        self._defaults = {bucket: problem.default_config(bucket, device) for bucket in plan.buckets}
        self._incumbents = plan.shelf.incumbents(plan.buckets)
        self._provenance = schema.Provenance(
            *versions, problem.kernel_version, __version__, date.today().isoformat(),
            "+".join(plan.target.timed_kinds), plan.target.kernel_name,
        )  # fmt: skip

    def complete(self, runner: Runner, trials: int, seed: int) -> TuneResult:
        plan, journal = self._plan, self._journal
        winners: list[Winner] = []
        try:
            self._search(runner, trials, seed)
            winners = self._race(runner)
        finally:
            if self._history.outcomes:
                phases = {"search": self._history.outcomes, "race": self._raced}
                write_table(
                    journal.table, plan.target.problem, plan.device.name, self._provenance, phases,
                    self._defaults, {winner.bucket: winner for winner in winners},
                )  # fmt: skip
        failures = [outcome.failure for outcome in (*self._history.outcomes, *self._raced) if outcome.failure]
        if not winners:
            journal.finish()
            first = f" The first failed with {failures[0].status}: {failures[0].cause}." if failures else ""
            raise AutotuneError(f"No config was right, so none was written.{first} All causes are in {journal.table}.")
        entries = {winner.bucket: self._entry(winner) for winner in winners}
        set_aside = plan.shelf.write(entries)
        journal.finish()
        serving.reload()
        if not plan.device.is_interpreter and (drifted := drift(winners, self._history)):
            log.warning("warning: %s", drifted)
        return TuneResult(
            plan, winners, [bucket for bucket in plan.buckets if bucket not in entries], len(self._history.outcomes),
            self._resumed, Counter(failure.status for failure in failures), time.monotonic() - self._started,
            journal.table, journal.path, set_aside,
        )  # fmt: skip

    def _report(self, phase: str, done: int, total: int, seconds_left: float | None) -> None:
        self._progress(Progress(phase, done, total, len(self._history.failed), self._resumed, seconds_left))

    def _search(self, runner: Runner, trials: int, seed: int) -> None:
        plan, problem = self._plan, self._plan.target.problem
        search = Search(problem, plan.space, self._history, plan.feasible, runner, seed, self._journal.study.add_trial)
        required: dict[Config, list[int]] = {}
        for bucket, config in (*self._defaults.items(), *self._incumbents.items()):
            required.setdefault(config, []).append(bucket)
        search.require(required)
        search.suggest(seeds.from_nearest_file(problem, plan.device, plan.shelf.folders)[: trials // 4])
        final_s = min(_FINAL_S * cdiv(len(plan.buckets), runner.width), 0.4 * (self._deadline - self._started))
        first: list[tuple[float, int]] = []  # when the first trial ended; the start-up before it is no guide

        def on_progress(done: int) -> None:
            now, left = runner.now(), None
            if not first and len(self._history.outcomes) > self._resumed:
                first.append((now, done))
            if first and done > first[0][1]:
                left = (trials - done) * (now - first[0][0]) / (done - first[0][1]) + final_s
            if self._deadline < math.inf:
                left = max(0.0, min(self._deadline - now, math.inf if left is None else left))
            self._report("search", min(done, trials), trials, left)

        search.run(trials, self._deadline - final_s, on_progress)

    def _race(self, runner: Runner) -> list[Winner]:
        plan, winners = self._plan, list[Winner | None]()
        final, began = Final(runner, self._history, self._raced.append), runner.now()

        def seconds_left() -> float:
            each_s = (runner.now() - began) / len(winners) if winners else _FINAL_S / runner.width
            return (len(plan.buckets) - len(winners)) * each_s

        def decide(bucket: int) -> Winner | None:
            finalists = FINALISTS if runner.now() + seconds_left() < self._deadline else 1
            cases = edge_cases(plan.target, bucket, *plan.sizes_served(bucket))
            return final.decide(bucket, self._defaults[bucket], self._incumbents.get(bucket), cases, finalists)

        self._report("race", 0, len(plan.buckets), seconds_left())
        for winner in side_by_side(decide, plan.buckets[::-1], runner.width):
            winners.append(winner)
            self._report("race", len(winners), len(plan.buckets), seconds_left())
        return [winner for winner in reversed(winners) if winner]

    def _entry(self, winner: Winner) -> schema.Entry:
        times = winner.timing.time_us, winner.timing.spread_us, winner.default_us, winner.limit_us
        time_us, spread_us, default_us, limit_us = (None if each is None else round(each, 2) for each in times)
        return schema.Entry(winner.config.to_dict(), time_us, spread_us, default_us, limit_us, self._provenance)
