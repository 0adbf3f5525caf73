"""The temporary folder through which workers get a call's tensors. A killed program's goes at the next tuning."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "autotune-call-"


def _remove_abandoned() -> None:
    """A folder gets its job only once it is locked, and the lock ends with its owner."""
    for job in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/job"):
        with suppress(OSError, Timeout), FileLock(job.with_name("lock"), timeout=0):
            shutil.rmtree(job.parent)


@contextmanager
def call_folder() -> Iterator[Path]:
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, FileLock(Path(name, "lock")):
        yield Path(name)
