"""A process that imports torch once, and then forks a run's children. Each would take seconds to import it.

Unlike multiprocessing's fork server, it never imports the user's script.
What it imports must not touch the GPU, or its children could not use that.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from autotune.workers import child


class Forked:
    """Stands for a child's `Popen`. Over its line come its process id, and later its exit status."""

    def __init__(self, line: Connection) -> None:
        self._line = line
        self.returncode: int | None = None

    def _receive(self) -> int | None:
        """Returns None if the server was killed, which kills its children too."""
        with suppress(EOFError):
            return self._line.recv()
        return None

    @cached_property
    def pid(self) -> int | None:
        return self._receive()

    def wait(self, timeout: float | None = None) -> None:
        if self.returncode is not None:
            return
        if self.pid is not None and not self._line.poll(timeout):
            raise subprocess.TimeoutExpired("a worker", timeout or 0)
        status = self._receive()
        self.returncode = -signal.SIGKILL if status is None else status
        self._line.close()


class ForkServer:
    def __init__(self, environment: Mapping[str, str], modules: Sequence[str]) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = child.start(__name__, theirs.fileno(), modules, environment, subprocess.DEVNULL)

    def fork(self, connection: int, output: int) -> Forked:
        """Returns at once, even while the server still imports."""
        ours, theirs = Pipe(duplex=False)
        with theirs, suppress(OSError):  # A dead server is noticed as a dead child.
            socket.send_fds(self._requests, [b"\0"], [connection, output, theirs.fileno()])
        return Forked(ours)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()


def _become_child(connection: int, output: int, line: Connection, server: int) -> None:
    os.setsid()
    line.send(os.getpid())
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    child.serve(connection, server, [])


def _serve(descriptor: int, parent: int, modules: list[str]) -> None:
    child.die_with(parent)
    child.import_all(modules)
    requests = socket.socket(fileno=descriptor)
    running: dict[object, tuple[BaseProcess, Connection]] = {}  # by what becomes ready as the process ends
    while True:
        for ready in wait([requests, *(process.sentinel for process, _ in running.values())]):
            if ready is requests:
                connection, output, to_parent = socket.recv_fds(requests, 1, 3)[1]
                line = Connection(to_parent, readable=False)
                new = get_context("fork").Process(target=_become_child, args=(connection, output, line, os.getpid()))
                new.start()
                os.close(connection)
                os.close(output)
                running[new.sentinel] = new, line
            else:
                ended, line = running.pop(ready)
                ended.join()
                with line, suppress(OSError):
                    line.send(ended.exitcode)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
