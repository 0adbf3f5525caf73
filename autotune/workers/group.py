"""The GPUs that share a run. They are of one kind, since a config is true for only one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import triton

from autotune import machine
from autotune.device import Device
from autotune.target import Target
from autotune.workers.pool import PoolRunner
from autotune.workers.runner import LocalRunner, Runner, Timeouts
from autotune.workers.spawning import spare_cores


class Versions(NamedTuple):
    triton: str
    torch: str
    driver: str | None

    @classmethod
    def here(cls, device: Device) -> Versions:
        return cls(triton.__version__, str(torch.__version__), machine.driver_version(device))


@dataclass(frozen=True)
class Job:
    target: Target
    largest: int
    seed: int
    trials: int
    jobs: int | None  # compiling processes, for each GPU
    timeouts: Timeouts

    def runner(self, device: Device, neighbours: int, lock: str | None = None) -> LocalRunner:
        """`neighbours` is how many GPUs share this machine's cores."""
        jobs = min(self.jobs or spare_cores(neighbours), self.trials)
        return LocalRunner(self.target, device, self.largest, self.seed, jobs, self.timeouts, lock)


class WorkerGroup(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def versions(self) -> Versions: ...

    def cautions(self) -> list[str]:
        """What would spoil the timings."""

    def start(self, job: Job) -> AbstractContextManager[Runner]: ...


@dataclass(frozen=True)
class LocalGroup:
    gpus: Sequence[Device]
    locks: str | None = None  # the folder by which several runs take turns on these GPUs

    @property
    def device(self) -> Device:
        return self.gpus[0]

    @property
    def versions(self) -> Versions:
        return Versions.here(self.device)

    def cautions(self) -> list[str]:
        return [busy for gpu in self.gpus if (busy := machine.why_busy(gpu))]

    @contextmanager
    def start(self, job: Job) -> Iterator[Runner]:
        with ExitStack() as stack:
            locks = {gpu: self.locks and f"{self.locks}/{gpu.index}" for gpu in self.gpus}
            runners = [stack.enter_context(job.runner(gpu, len(locks), lock)) for gpu, lock in locks.items()]
            yield runners[0] if len(runners) == 1 else PoolRunner(runners)
