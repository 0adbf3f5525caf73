"""A run's record: an Optuna study in a journal file, to which each trial is added whole when it ends."""

import math
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial

from autotune.errors import AutotuneError, InputError, summary
from autotune.measure.results import Failure, Outcome, Timing
from autotune.problem import Problem


def outcome_attributes(outcome: Outcome) -> dict[str, Any]:
    """An outcome as a trial's user attributes."""
    timings = {str(bucket): asdict(timing) for bucket, timing in outcome.timings.items()}
    return {**asdict(outcome), "config": outcome.config.to_dict(), "timings": timings}


def _outcome_of(trial: FrozenTrial, problem: Problem) -> Outcome:
    """Release 0.1 kept the config only in the trial's parameters. Raises whatever an odd trial leads to."""
    saved = trial.user_attrs
    outcome = Outcome(
        config=problem.parse_config(saved.get("config", trial.params)),
        timings={int(bucket): Timing(**timing) for bucket, timing in saved["timings"].items()},
        failure=Failure(**saved["failure"]) if saved["failure"] else None,
        compile_s=float(saved["compile_s"]),
        measure_s=float(saved["measure_s"]),
        shared_bytes=saved["shared_bytes"],
        memory_bytes=saved["memory_bytes"],
    )
    if not (outcome.failure or outcome.timings) or not all(
        0 < each.time_us < math.inf for each in outcome.timings.values()
    ):
        raise ValueError(f"trial {trial.number} has no usable time")
    return outcome


class _Held:
    """Stands in for Optuna's lock file, which would outlive kill -9. The run holds a lock that does not."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _drop_torn_line(path: Path) -> None:
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def _storage(path: Path) -> JournalStorage:
    return JournalStorage(JournalFileBackend(str(path), lock_obj=_Held()))  # type: ignore[arg-type]


def read_outcomes(path: Path, problem: Problem) -> list[Outcome]:
    """Those of any run's journal, which is left as it is. There are none if it cannot be read."""
    with suppress(Exception):
        return [
            _outcome_of(trial, problem) for trial in optuna.load_study(study_name=None, storage=_storage(path)).trials
        ]
    return []


class Journal:
    def __init__(self, path: Path, name: str, problem: Problem, buckets: Collection[int]) -> None:
        _drop_torn_line(path)
        self.path = path
        try:
            storage = _storage(path)
            open_study = optuna.load_study if storage.get_all_studies() else optuna.create_study
            self.study = open_study(storage=storage, study_name=name)
            self.trials = self.study.get_trials(deepcopy=False)  # those that it held when it was opened
            self.outcomes = [_outcome_of(trial, problem) for trial in self.trials]
            if any(bucket not in buckets for outcome in self.outcomes for bucket in outcome.timings):
                raise ValueError("it has a time for a bucket that is not being tuned")
        except OSError:
            raise
        except Exception as error:  # Optuna asserts, among other things
            raise InputError(
                f"The journal {path} is damaged ({summary(error)}). Move it away to start afresh."
            ) from None

    @property
    def table(self) -> Path:
        return self.path.with_suffix(".parquet")

    def finish(self) -> None:
        """The same command will now start a new run, not resume this one."""
        self.path.with_suffix(".done").touch()


@contextmanager
def open_journal(folder: Path, key: str, name: str, problem: Problem, buckets: Collection[int]) -> Iterator[Journal]:
    """The unfinished run of this key, or else a new one."""
    lock = FileLock(folder / f".{key}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise AutotuneError("This very search is running in another process. Wait for it, or stop it.") from None
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        number = next(number for number in count(1) if not (folder / f"{key}-{number}.done").exists())
        yield Journal(folder / f"{key}-{number}.journal", name, problem, buckets)
    finally:
        optuna.logging.set_verbosity(verbosity)
        lock.release()
