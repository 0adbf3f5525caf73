"""Starts the processes that a supervisor watches. It imports no torch, so a command can start them before its own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe

TUNING = "tuning"
_COMPILING = {"TRITON_INTERPRET": "0"}


def spare_cores(gpus: int = 1) -> int:
    """For each GPU's compilers. One is left to the search, and one to each process that feeds a GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min((cores - 1) // gpus - 1, 32))


def child_environment(changes: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1", **changes}


class Child:
    """A process that runs `child.py`, and imports `modules` while it waits for its first message."""

    def __init__(self, environment: Mapping[str, str], *modules: str) -> None:
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        # A session of its own: Ctrl-C then reaches only the parent, and one signal ends the child's compilers too.
        self.process = subprocess.Popen(
            [sys.executable, "-m", "autotune.workers.child", str(theirs.fileno()), str(os.getpid()), *modules],
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )
        theirs.close()

    def last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 4096))
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return f"the process {how}: {lines[-1][:300]}" if lines else f"the process {how}"

    def first_error(self) -> str | None:
        """The first exception that it, or a process of its own, printed. Later ones are mostly its consequences."""
        size = os.fstat(self._output.fileno()).st_size
        text = os.pread(self._output.fileno(), size, 0).decode(errors="replace")
        found = re.search(r"\b\w*(?:Error|Exception): .*", text[text.find("Traceback") :])
        return found and found[0][:500]

    def kill(self) -> None:
        if not self.connection.closed:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self.process.wait()
        self.connection.close()
        self._output.close()


_early: defaultdict[str, list[Child]] = defaultdict(list)  # by the purpose for which they were started


@contextmanager
def started_early(
    count: int,
    purpose: str = TUNING,
    modules: Sequence[str] = ("autotune.measure.bench",),
    environment: Mapping[str, str] | None = None,
) -> Iterator[None]:
    """These children import their modules while the parent works. `new_child` hands them out; the rest are ended."""
    waiting = _early[purpose]
    try:
        for _ in range(count):
            waiting.append(Child(child_environment({**_COMPILING, **(environment or {})}), *modules))
        yield
    finally:
        while waiting:
            waiting.pop().stop()


def new_child(environment: Mapping[str, str], purpose: str) -> Child:
    """An early one has already told Triton not to interpret, which cannot be undone."""
    with suppress(IndexError):
        if _COMPILING.items() <= environment.items():
            return _early[purpose].pop(0)
    return Child(environment)
