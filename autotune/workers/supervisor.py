"""A child process that may crash or hang. The call in progress gets the blame; a new child takes the others."""

import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from autotune.errors import AutotuneError, MachineError, machine_fault
from autotune.workers.parcel import pack
from autotune.workers.spawning import TUNING, child_environment, new_child
from autotune.workers.turns import Turn

_START_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Call:
    method: str
    args: tuple[Any, ...]
    timeout_s: float


@dataclass(frozen=True)
class Death:
    """What a call returns in place of a result."""

    timed_out: bool
    cause: str


class Supervised:
    """Serves `cls(*args)` in a child. Unlike multiprocessing's, it imports the user's script only if it must."""

    def __init__(self, cls: type, args: tuple[Any, ...], environment: Mapping[str, str], purpose: str = TUNING) -> None:
        self._purpose = purpose
        self._environment = child_environment(environment)
        self._recipe = self._environment, pickle.dumps(pack((cls, args)))
        self.calls: deque[Call] = deque()
        self._start()

    def _start(self) -> None:
        self._child = new_child(self._environment, self._purpose)
        self.connection = self._child.connection
        self.is_ready = self._awaits_turn = False
        self._since = time.monotonic()
        self._send(self._recipe)
        for call in self.calls:
            self._send((call.method, call.args))

    def _send(self, message: object) -> None:
        with suppress(OSError):  # a dead child is noticed when we read
            self.connection.send(message)

    def submit(self, call: Call) -> None:
        if self.is_ready and not self.calls:
            self._since = time.monotonic()
        self.calls.append(call)
        self._send((call.method, call.args))

    @property
    def deadline(self) -> float:
        if self._awaits_turn:
            return float("inf")
        if not self.is_ready:
            return self._since + _START_TIMEOUT_S
        return self._since + self.calls[0].timeout_s if self.calls else float("inf")

    def poll(self) -> list[tuple[Call, Any]]:
        """The calls that have ended, each with its result or its `Death`. Never blocks."""
        ended: list[tuple[Call, Any]] = []
        while self.connection.poll():
            try:
                message = self.connection.recv()
            except (EOFError, OSError):
                return ended + self._replace(timed_out=False)
            self._since = time.monotonic()
            if isinstance(message, AutotuneError):
                raise message
            if isinstance(message, Turn):
                self._awaits_turn = message is Turn.AWAITED
            elif self.is_ready:
                ended.append((self.calls.popleft(), message[0]))
                if message[1]:
                    self.stop()
                    self._start()
            else:
                self.is_ready = True
        return ended + self._replace(timed_out=True) if time.monotonic() > self.deadline else ended

    def _replace(self, timed_out: bool) -> list[tuple[Call, Any]]:
        cause = f"no answer in {self.deadline - self._since:.0f} s" if timed_out else self._child.last_words()
        was_killed = not timed_out and self._child.process.returncode == -signal.SIGKILL
        self.stop()
        if was_killed:  # a candidate can crash its process, but only the system or a person kills it
            raise MachineError("a worker was killed, most likely for lack of memory (--jobs starts fewer of them)")
        if fault := machine_fault(cause):
            raise fault
        if not self.is_ready:
            raise AutotuneError(f"A worker could not start: {cause}")
        ended = [(self.calls.popleft(), Death(timed_out, cause))] if self.calls else []
        self._start()
        return ended

    def first_error(self) -> str | None:
        return self._child.first_error()

    def kill(self) -> None:
        self._child.kill()

    def stop(self) -> None:
        self._child.stop()


def call_all(
    calls: Mapping[Supervised, Call], on_waiting: Callable[[Sequence[Supervised]], None] = lambda children: None
) -> dict[Supervised, Any]:
    """Makes these calls side by side, on children that have no others. Each gives its result or its `Death`.

    `on_waiting` is given the children that are still at work, at least once a second.
    """
    results: dict[Supervised, Any] = {}
    for child, call in calls.items():
        child.submit(call)
    while waiting := [child for child in calls if child not in results]:
        on_waiting(waiting)
        wait_for_any(waiting, 1.0)
        results.update({child: result for child in waiting for _, result in child.poll()})
    return results


def wait_for_any(children: Sequence[Supervised], timeout_s: float) -> None:
    until_deadline = min(child.deadline for child in children) - time.monotonic()
    wait([child.connection for child in children], max(0.0, min(timeout_s, until_deadline)))
