"""A run's record: an Optuna study in a journal file, to which each trial is added whole when it ends."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial

from autotune.errors import AutotuneError
from autotune.measure.results import Failure, Outcome, Timing
from autotune.problem import Problem


def outcome_attributes(outcome: Outcome) -> dict[str, Any]:
    """An outcome as a trial's user attributes. Its config is in the trial's parameters."""
    attributes = asdict(outcome)
    del attributes["config"]
    return {**attributes, "timings": {str(bucket): timing for bucket, timing in attributes["timings"].items()}}


def outcome_of(trial: FrozenTrial, problem: Problem) -> Outcome:
    saved = trial.user_attrs
    return Outcome(
        problem.parse_config(trial.params),
        {int(bucket): Timing(**timing) for bucket, timing in saved["timings"].items()},
        saved["failure"] and Failure(**saved["failure"]),
        *(saved[name] for name in ("compile_s", "measure_s", "shared_bytes", "memory_bytes")),
    )


class _Held:
    """Stands in for Optuna's lock file, which would outlive kill -9. The run holds a lock that does not."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _drop_torn_line(path: Path) -> None:
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


class Journal:
    def __init__(self, path: Path, name: str) -> None:
        _drop_torn_line(path)
        self.path = path
        try:
            storage = JournalStorage(JournalFileBackend(str(path), lock_obj=_Held()))  # type: ignore[arg-type]
            self.study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
        except (ValueError, KeyError, TypeError) as error:
            raise AutotuneError(f"The journal {path} is damaged ({error}). Move it away to start afresh.") from None

    @property
    def table(self) -> Path:
        return self.path.with_suffix(".parquet")

    def finish(self) -> None:
        """The same command will now start a new run, not resume this one."""
        self.path.with_suffix(".done").touch()


@contextmanager
def open_journal(folder: Path, key: str, name: str) -> Iterator[Journal]:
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
        yield Journal(folder / f"{key}-{number}.journal", name)
    finally:
        optuna.logging.set_verbosity(verbosity)
        lock.release()
