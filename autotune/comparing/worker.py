"""The work of one child of a comparison: it builds one back end of a layer at a time, checks it and times it."""

import gc
from contextlib import suppress
from functools import partial

import torch

from autotune.backend import OperationTarget
from autotune.device import Device
from autotune.engines.baseline import Candidates, baseline_of, layer_on
from autotune.engines.engine import Engine
from autotune.engines.fallback import forget_reasons
from autotune.errors import AutotuneError, MemoryTakenError, machine_fault, summary
from autotune.measure.bench import Bench
from autotune.problem import Config, Problem
from autotune.runtime import serving

OUT_OF_MEMORY = "out of memory"
_NO_ROOM = f"{OUT_OF_MEMORY} on the GPU"  # torch's own message lists every process there


class ComparisonWorker:
    """A method that can fail returns why, as text."""

    def __init__(self, engine: Engine, device: Device) -> None:
        self._device = device
        if device.index is not None:
            torch.cuda.set_device(device.index)
        torch.set_grad_enabled(False)
        self._engine = engine
        for integration in engine.integrations:  # Importing the engine takes long, so all workers do it now, at once.
            with suppress(AutotuneError):  # It is reported for the layers that it concerns.
                baseline_of(engine, integration.ops[0])
        self._bench: Bench | None = None
        self._has_failed = False

    def is_spent(self) -> bool:
        """A back end that failed may have left the engine's state, or the GPU's, in any condition."""
        return self._has_failed

    def _failed(self, cause: str) -> str:
        self._has_failed = True
        return cause

    def candidates(self, problem: Problem) -> Candidates | str:
        try:
            return baseline_of(self._engine, problem.op).candidates(problem)
        except Exception as error:
            return self._failed(summary(error))

    def leave(self) -> None:
        self._bench = None
        forget_reasons()
        serving.reload()
        gc.collect()
        torch.cuda.empty_cache()

    def enter(self, target: OperationTarget, name: str, flag: str, seed: int, largest: int) -> str | None:
        backend = partial(layer_on, self._engine, name=name, flag=flag)
        try:
            self._bench = Bench(target.on(backend), self._device, seed, largest)
        except Exception as error:
            if fault := machine_fault(error):
                raise fault from None
            return self._failed(str(error) if isinstance(error, AutotuneError) else summary(error))
        return None

    def record(self, config: Config, bucket: int, is_graphed: bool) -> str | None:
        assert self._bench is not None
        try:
            failure = self._bench.record(config, bucket, is_graphed)
        except MemoryTakenError:  # most likely by the other back ends
            return self._failed(_NO_ROOM)
        if failure is None:
            return None
        status = failure.status.replace("_", " ")
        return self._failed(_NO_ROOM if status == OUT_OF_MEMORY else f"{status}: {failure.cause}")

    def sample(self, is_queued: bool) -> list[float]:
        assert self._bench is not None
        return self._bench.sample(is_queued)
