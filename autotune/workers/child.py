"""The program of a supervised child: build one object, then answer calls of its methods until the parent goes."""

import ctypes
import os
import pickle
import resource
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def _die_with(parent: int) -> None:
    """The operating system's signal also ends a child that is stuck in a compiler or a kernel."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def serve(descriptor: int, parent: int, modules: list[str]) -> None:
    _die_with(parent)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    connection = Connection(descriptor)
    from autotune.errors import AutotuneError, machine_fault, summary
    from autotune.workers.turns import own_turn

    try:
        for module in modules:
            with suppress(Exception):  # Whoever needs it reports why.
                import_module(module)
        environment, parcel = connection.recv()
        os.environ.update(environment)  # it may have changed since an early start
        cls, args = pickle.loads(parcel).open()  # only now, since this imports Triton, which reads the environment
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
