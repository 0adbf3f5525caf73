"""Where a call's candidates run: in supervised children if the job can be sent there, else in this process."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from autotune.decorator import modes
from autotune.decorator.call_folder import call_folder
from autotune.decorator.children import CallCompiler, CallWorker
from autotune.decorator.job import Candidate, Job
from autotune.decorator.judge import Judge
from autotune.device import Device
from autotune.errors import AutotuneError, InputError, printable, summary
from autotune.measure.results import Outcome
from autotune.parsing import parse_seconds
from autotune.workers.parcel import pack_whole
from autotune.workers.runner import Pipeline, Timeouts, stop_all
from autotune.workers.spawning import spare_cores
from autotune.workers.supervisor import Supervised

_IDLE_S = 15.0  # a model's kernels come one after another, and starting the children takes seconds
_MOST_SENT_BYTES = 8 << 30


class UnsendableError(AutotuneError):
    """The message is a clause that says why."""


class InProcess:
    capacity = 1

    def __init__(self, judge: Judge) -> None:
        self._judge, self._ended = judge, list[Outcome]()

    def submit(self, candidate: Candidate, cutoffs_us: Mapping[int, float]) -> None:
        self._ended.append(self._judge.measure(candidate))

    def collect(self, timeout_s: float) -> list[Outcome]:
        ended, self._ended = self._ended, []
        return ended

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._judge, method)(*args)


class _Children:
    """They die with the thread that started them, and have read its environment once."""

    def __init__(self, device: Device) -> None:
        self.made_for, self._device, self._timer = self.circumstances(device), device, threading.Timer(0, bool)
        self._environment = {modes.RUN: "", modes.ONLINE: "0", "TRITON_INTERPRET": str(int(device.is_interpreter))}
        self.worker, self.compilers = Supervised(CallWorker, (device,), self._environment), list[Supervised]()

    @staticmethod
    def circumstances(device: Device) -> tuple[Any, ...]:
        variables = {name: value for name, value in os.environ.items() if name.startswith(("TRITON", "CUDA"))}
        return device, threading.current_thread(), variables, list(sys.path)

    def grow(self, compilers: int) -> None:
        while len(self.compilers) < compilers:
            self.compilers.append(Supervised(CallCompiler, (self._device,), self._environment))

    def stop(self) -> None:
        self._timer.cancel()
        stop_all([self.worker, *self.compilers])

    def rest(self) -> None:
        self._timer = threading.Timer(_IDLE_S, stop_children)
        self._timer.daemon = True
        self._timer.start()
        _resting.append(self)

    @classmethod
    def ready(cls, device: Device) -> _Children:
        if (found := _take_resting()) is not None:
            found._timer.cancel()
            if found.made_for == cls.circumstances(device):
                return found
            found.stop()
        return cls(device)


_resting: list[_Children] = []
os.register_at_fork(after_in_child=_resting.clear)


def _take_resting() -> _Children | None:
    try:
        return _resting.pop()
    except IndexError:
        return None


@atexit.register
def stop_children() -> None:
    if (children := _take_resting()) is not None:
        children.stop()


def _jobs() -> int:
    if not (text := os.environ.get(modes.JOBS, "").strip()):
        return spare_cores()
    if not (text.isdecimal() and len(text) < 5 and 0 < int(text) <= 1024):
        raise InputError(f"{modes.JOBS} is {printable(text, 40)!r}. Set it to a whole number from 1 to 1024.")
    return int(text)


def _require_stateless(name: str, hook: Callable[..., Any] | None) -> None:
    """In a worker it would see and change only a copy."""
    if hook is None:
        return
    if not inspect.isfunction(hook):
        raise UnsendableError(f"its {name} is a {type(hook).__name__}, which may hold the program's state")
    used = inspect.getclosurevars(hook)
    for variable, value in {**used.globals, **used.nonlocals}.items():
        if isinstance(value, list | dict | set | Tensor | Iterator):
            raise UnsendableError(f"its {name} uses the program's {type(value).__name__} `{variable}`")


def for_workers(candidate: Candidate) -> Candidate:
    _require_stateless("config's pre_hook", candidate.opened().pre_hook)
    try:
        return replace(candidate, launch=pack_whole(candidate.launch))
    except Exception as error:
        raise UnsendableError(f"a config cannot be sent to a worker ({summary(error)})") from None


@contextmanager
def supervised(
    job: Job, memories: Sequence[Tensor], device: Device, sample: Candidate, count: int, timeout_s: float | None
) -> Iterator[Pipeline]:
    """Yields the workers for `count` candidates. `sample` is one of them."""
    for name in ("pre_hook", "post_hook", "do_bench"):
        _require_stateless(name, getattr(job.hooks, name))
    packed = for_workers(sample)
    if (size := sum(job.arguments.sizes)) > _MOST_SENT_BYTES:
        raise UnsendableError(f"its tensors have {size / 1e9:.0f} GB")
    timeout_s = timeout_s or parse_seconds(modes.TIMEOUT, os.environ.get(modes.TIMEOUT) or None)
    compilers = 0 if device.is_interpreter else min(_jobs(), count)
    children = _Children.ready(device)
    try:
        children.grow(compilers)
        with call_folder() as folder:
            try:
                fingerprint = job.fingerprint(sample.opened())
                job.save(folder, memories)
            except Exception as error:
                raise UnsendableError(f"the call cannot be sent to a worker ({summary(error)})") from None
            timeouts = Timeouts(measure_s=timeout_s) if timeout_s else Timeouts()
            pipeline = Pipeline(children.worker, children.compilers, timeouts, (folder,))
            if failure := Pipeline(children.worker, [], Timeouts(), (folder,)).call("enter", packed, fingerprint):
                raise UnsendableError(f"a worker could not take the call ({failure.cause})")
            yield pipeline
            pipeline.call("leave")
    except BaseException:
        children.stop()
        raise
    children.rest()
