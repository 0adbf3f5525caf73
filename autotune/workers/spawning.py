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

from autotune.workers import child
from autotune.workers.forking import Forked, ForkServer

TUNING = "tuning"
_COMPILING = {"TRITON_INTERPRET": "0"}
_FOR_TUNING = "autotune.workers.runner", "torch._dynamo", "triton.experimental.gluon"  # Meta tensors need the second.


def spare_cores(gpus: int = 1) -> int:
    """For each GPU's compilers. One is left to the search, and one to each process that feeds a GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min((cores - 1) // gpus - 1, 32))


def child_environment(changes: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1", **changes}


class Child:
    """A process that runs `child.py`, and imports `modules` while it waits for its first message."""

    def __init__(self, environment: Mapping[str, str], *modules: str, server: ForkServer | None = None) -> None:
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        self.process: subprocess.Popen[bytes] | Forked
        with theirs:
            if server:
                self.process = server.fork(theirs.fileno(), self._output.fileno())
            else:
                self.process = child.start(child.__name__, theirs.fileno(), modules, environment, self._output.fileno())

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
        if not self.connection.closed and self.process.pid is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self.process.wait()
        self.connection.close()
        self._output.close()


_early: defaultdict[str, list[Child]] = defaultdict(list)  # by the purpose for which they were started
_servers: dict[str, ForkServer] = {}  # likewise


@contextmanager
def started_early(count: int, purpose: str, modules: Sequence[str], environment: Mapping[str, str]) -> Iterator[None]:
    """These children import their modules while the parent works. `new_child` hands them out; the rest are ended."""
    waiting = _early[purpose]
    try:
        for _ in range(count):
            waiting.append(Child(child_environment({**_COMPILING, **environment}), *modules))
        yield
    finally:
        while waiting:
            waiting.pop().stop()


@contextmanager
def forking_for_tuning() -> Iterator[None]:
    """Within this, a tuning run's children start at once, and share the memory of their imports."""
    _servers[TUNING] = ForkServer(child_environment(_COMPILING), _FOR_TUNING)
    try:
        yield
    finally:
        _servers.pop(TUNING).stop()


def new_child(environment: Mapping[str, str], purpose: str) -> Child:
    """An early or a forked one has already told Triton not to interpret, which cannot be undone."""
    if not _COMPILING.items() <= environment.items():
        return Child(environment)
    with suppress(IndexError):
        return _early[purpose].pop(0)
    return Child(environment, server=_servers.get(purpose))
