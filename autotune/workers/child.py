"""The program of a supervised child: build one object, then answer calls of its methods until the parent goes."""

import ctypes
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def start(
    program: str, descriptor: int, modules: Sequence[str], environment: Mapping[str, str], output: int
) -> subprocess.Popen[bytes]:
    """It gets a session of its own. Ctrl-C then reaches only the parent, and one signal ends its compilers too."""
    return subprocess.Popen(
        [sys.executable, "-m", program, str(descriptor), str(os.getpid()), *modules],
        pass_fds=[descriptor],
        env=environment,
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
    )


def import_all(modules: Sequence[str]) -> None:
    for module in modules:
        with suppress(Exception):  # Whoever needs it reports why.
            import_module(module)


def die_with(parent: int) -> None:
    """The operating system's signal also ends a child that is stuck in a compiler or a kernel."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def serve(descriptor: int, parent: int, modules: list[str]) -> None:
    die_with(parent)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    connection = Connection(descriptor)
    from autotune.errors import AutotuneError, machine_fault, summary
    from autotune.workers.turns import own_turn

    try:
        import_all(modules)
        environment, parcel = connection.recv()
        os.environ.update(environment)  # it may have changed since an early start
        cls, args = pickle.loads(parcel).open()  # only now, since this imports Triton, which reads the environment
        if hasattr(cls, "prepare"):  # Its slow imports need no turn on the GPU.
            cls.prepare(*args)
        with own_turn(connection.send):
            servant = cls(*args)
    except Exception as error:
        ours = isinstance(error, AutotuneError)
        connection.send(
            error if ours else machine_fault(error) or AutotuneError(f"A worker could not start: {summary(error)}")
        )
        return
    connection.send(None)
    while True:
        method, args = connection.recv()
        try:
            with own_turn(connection.send):
                reply = getattr(servant, method)(*args), servant.is_spent()
        except Exception as error:
            if fault := machine_fault(error):
                return connection.send(fault)
            raise
        connection.send(reply)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
