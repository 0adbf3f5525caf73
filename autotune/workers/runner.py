"""Runners take configs from the search, and give outcomes back."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any, Protocol

from autotune.device import Device
from autotune.measure.bench import Bench
from autotune.measure.results import Failure, HeadToHead, Outcome, Status
from autotune.problem import Config
from autotune.target import Case, Target
from autotune.workers.compiler import Compiler
from autotune.workers.supervisor import Call, Death, Supervised, wait_for_any
from autotune.workers.turns import LOCK


class Runner(Protocol):
    @property
    def capacity(self) -> int:
        """How many trials in flight keep it busy."""

    @property
    def width(self) -> int:
        """How many head-to-heads it can run at once."""

    def now(self) -> float:
        """Seconds, by the clock on which its work is paid."""

    def submit(self, config: Config, cutoffs_us: Mapping[int, float]) -> None:
        """Start a trial at these buckets. Beyond a bucket's cutoff, one timing is enough."""

    def collect(self, timeout_s: float) -> list[Outcome]:
        """The trials that have ended, waiting up to this long for one."""

    def abandon(self) -> None:
        """Drop the trials in flight."""

    def verify(self, config: Config, cases: Sequence[Case]) -> Failure | None: ...

    def head_to_head(self, bucket: int, configs: Sequence[Config]) -> HeadToHead | Failure: ...


@dataclass(frozen=True)
class Timeouts:
    compile_s: float = 90.0
    measure_s: float = 60.0


def _as_failure(death: Death, status: Status) -> Failure:
    return Failure("timeout" if death.timed_out else status, death.cause)


def stop_all(children: Sequence[Supervised]) -> None:
    for child in children:
        child.kill()
    for child in children:
        child.stop()


class Pipeline:
    """A pool of processes compiles ahead of one that checks and times on the device.

    Args:
        context: Further arguments of every call, for children that serve more than one run.
    """

    width = 1

    def __init__(
        self, worker: Supervised, compilers: Sequence[Supervised], timeouts: Timeouts, context: tuple[Any, ...] = ()
    ) -> None:
        self._worker, self._compilers, self._timeouts, self._context = worker, compilers, timeouts, context
        self._waiting: list[tuple[Config, Mapping[int, float]]] = []
        self._cutoffs_us: dict[Config, Mapping[int, float]] = {}
        self._compiled: dict[Config, Outcome] = {}

    @property
    def capacity(self) -> int:
        return 2 * max(1, len(self._compilers))

    def now(self) -> float:
        return time.monotonic()

    def submit(self, config: Config, cutoffs_us: Mapping[int, float]) -> None:
        if self._compilers:
            self._waiting.append((config, cutoffs_us))
            self._dispatch()
        else:
            self._measure(Outcome(config), cutoffs_us)

    def _measure(self, compiled: Outcome, cutoffs_us: Mapping[int, float]) -> None:
        self._compiled[compiled.config] = compiled
        self._worker.submit(Call("measure", (compiled.config, cutoffs_us, *self._context), self._timeouts.measure_s))

    def _dispatch(self) -> None:
        for compiler in self._compilers:
            if self._waiting and not compiler.calls:
                config, cutoffs_us = self._waiting.pop(0)
                self._cutoffs_us[config] = cutoffs_us
                compiler.submit(Call("compile", (config, list(cutoffs_us), *self._context), self._timeouts.compile_s))

    def collect(self, timeout_s: float) -> list[Outcome]:
        wait_for_any([self._worker, *self._compilers], timeout_s)
        outcomes = []
        for call, result in self._worker.poll():
            compiled = self._compiled.pop(call.args[0])
            if isinstance(result, Death):
                result = Outcome(compiled.config, failure=_as_failure(result, "crash"))
            outcomes.append(replace(result, compile_s=compiled.compile_s, shared_bytes=compiled.shared_bytes))
        for call, result in (ended for compiler in self._compilers for ended in compiler.poll()):
            config = call.args[0]
            cutoffs_us = self._cutoffs_us.pop(config)
            if isinstance(result, Death):
                outcomes.append(Outcome(config, failure=_as_failure(result, "compiler_crash")))
            elif result.failure:
                outcomes.append(result)
            else:
                self._measure(result, cutoffs_us)
        self._dispatch()
        return outcomes

    def call(self, method: str, *args: Any) -> Any:
        """The worker's answer, or a `Failure` if it died."""
        mine = Call(method, (*args, *self._context), self._timeouts.measure_s)
        self._worker.submit(mine)
        while True:
            wait_for_any([self._worker], 1.0)
            for call, result in self._worker.poll():
                if call is mine:
                    return _as_failure(result, "crash") if isinstance(result, Death) else result


class LocalRunner(Pipeline):
    """Runs a target, with children of its own."""

    def __init__(
        self,
        target: Target,
        device: Device,
        largest: int,
        seed: int,
        jobs: int,
        timeouts: Timeouts,
        lock: str | None = None,
    ) -> None:
        """With a `lock`, its worker takes turns with the others that have the same."""
        environment = {"TRITON_INTERPRET": "1" if device.is_interpreter else "0", **({LOCK: lock} if lock else {})}
        worker = Supervised(Bench, (target, device, seed, largest), environment)
        compilers = [Supervised(Compiler, (target, device), {"TRITON_INTERPRET": "0"}) for _ in range(jobs)]
        super().__init__(worker, compilers, timeouts)
        self._hard_kinds = () if device.is_interpreter else target.hard_kinds

    def __enter__(self) -> LocalRunner:
        return self

    def __exit__(self, *error: object) -> None:
        stop_all([self._worker, *self._compilers])

    def abandon(self) -> None:
        self._waiting.clear()
        busy = [compiler for compiler in self._compilers if compiler.calls]
        stop_all(busy)
        self._compilers = [compiler for compiler in self._compilers if compiler not in busy]

    def _compile_hard_kinds(self, bucket: int, configs: Sequence[Config]) -> None:
        """They may be kernels of their own, which the worker would compile one by one when it verifies a winner."""
        for compiler in self._compilers:
            compiler.poll()
        idle = [compiler for compiler in self._compilers if not compiler.calls]
        for compiler, (config, kind) in zip(cycle(idle), product(configs, self._hard_kinds)):
            compiler.submit(Call("compile", (config, [bucket], kind), self._timeouts.compile_s))

    def verify(self, config: Config, cases: Sequence[Case]) -> Failure | None:
        """It waits for the pool, or the worker would compile the same kernels during its turn on the GPU."""
        while busy := [each for each in self._compilers if any(call.args[0] == config for call in each.calls)]:
            wait_for_any(busy, 1.0)
            for compiler in busy:
                compiler.poll()
        return self.call("verify", config, cases)

    def head_to_head(self, bucket: int, configs: Sequence[Config]) -> HeadToHead | Failure:
        self._compile_hard_kinds(bucket, configs)
        return self.call("head_to_head", bucket, configs)
