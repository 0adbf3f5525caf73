"""The work of one process of the compile pool. It has no GPU context, and leaves its kernels in Triton's cache."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import product

import torch

from autotune.compat.ahead_of_time import CompileError, Disguise, compile_instead_of_launching, shared_bytes
from autotune.compat.ptxas import settle_assembler
from autotune.device import ARCHITECTURES, Device
from autotune.errors import AutotuneError, machine_fault, summary
from autotune.measure.results import Failure, Outcome
from autotune.problem import Config
from autotune.target import Case, Site, Target


class AheadOfTime:
    """Makes this process one that compiles for the device, and launches nothing."""

    def __init__(self, device: Device) -> None:
        # A run on the interpreter compiles too, for the architecture whose capabilities the interpreter claims.
        self._device, self._arch = device, ARCHITECTURES["sm_90"] if device.is_interpreter else device.arch
        settle_assembler(self._arch)
        self._kernels = compile_instead_of_launching(self._arch)

    def is_spent(self) -> bool:
        return False

    def outcome(self, config: Config, launch: Callable[[], object], is_foreign: bool) -> Outcome:
        self._kernels.clear()
        started, failure = time.monotonic(), None
        try:
            launch()
        except Exception as error:
            if fault := machine_fault(error):
                raise fault from None
            # Another project's host code may trip over tensors with no data. The worker then compiles for itself.
            if isinstance(error, CompileError) or not is_foreign:
                failure = Failure("compile_error", summary(error))
        shared = max(map(shared_bytes, self._kernels), default=0)
        if failure is None and shared > self._arch.shared_bytes:
            cause = f"needs {shared} bytes of shared memory, and a block has {self._arch.shared_bytes}"
            failure = Failure("out_of_shared_memory", cause)
        return Outcome(config, failure=failure, compile_s=time.monotonic() - started, shared_bytes=shared)


class Compiler(AheadOfTime):
    def __init__(self, target: Target, device: Device) -> None:
        super().__init__(device)
        os.nice(5)  # The worker that feeds the GPU comes first.
        self._target, self._site = target, Site(device, torch.device("meta"))
        with suppress(AutotuneError):  # the worker that measures reports it
            target.prepare()

    def compile(self, config: Config, buckets: Sequence[int], kind: str | None = None) -> Outcome:
        """Without a kind of batch it takes the first that is timed, and those that a call can tell from it."""
        first, *others = self._target.timed_kinds
        kinds = [kind] if kind else [first, *(each for each in others if each in self._target.problem.told_kinds)]

        def launch() -> None:
            for bucket, each in product(buckets, kinds):
                inputs = self._target.inputs(Case(bucket, each), self._site)
                with Disguise() if self._target.is_foreign else nullcontext():
                    self._target.launch(inputs, config, self._device)

        return self.outcome(config, launch, self._target.is_foreign)
