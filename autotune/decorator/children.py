"""What runs in the supervised children. They outlast a job, so each call names the job's folder."""

import gc
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import torch
import triton

from autotune.compat import kernel_steps  # noqa: F401 (it mends the interpreter)
from autotune.compat.ptxas import settle_assembler
from autotune.decorator.job import Candidate, Job
from autotune.decorator.judge import Judge
from autotune.device import Device
from autotune.errors import summary
from autotune.measure.results import Failure, Outcome
from autotune.workers.compiler import AheadOfTime

_to_compile = lru_cache(1)(Job.to_compile)


class CallCompiler(AheadOfTime):
    def compile(self, candidate: Candidate, buckets: Sequence[int], folder: Path) -> Outcome:
        def launch() -> None:
            job = _to_compile(folder)
            candidate.opened()(job.kernel, job.arguments.on(job.arguments.copies(None)))

        return self.outcome(candidate, launch, is_foreign=True)


class CallWorker:
    def __init__(self, device: Device) -> None:
        self._device, self._judges = device, dict[Path, Judge]()
        torch.set_grad_enabled(False)
        if not device.is_interpreter:
            torch.cuda.set_device(device.torch_name)
            settle_assembler(device.arch)
            triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device.torch_name))

    def is_spent(self) -> bool:
        try:
            if not self._device.is_interpreter:
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def _judge(self, folder: Path) -> Judge:
        if folder not in self._judges:
            self._judges = {folder: Judge(*Job.load(folder), self._device, folder)}
        return self._judges[folder]

    def enter(self, sample: Candidate, fingerprint: str, folder: Path) -> Failure | None:
        """Says why the job has not arrived as the program has it."""
        try:
            if self._judge(folder).job.fingerprint(sample.opened()) != fingerprint:
                return Failure("launch_error", "the program has changed a constant since its module was imported")
        except Exception as error:
            return Failure("launch_error", summary(error))
        return None

    def measure(self, candidate: Candidate, cutoffs_us: Mapping[int, float], folder: Path) -> Outcome:
        return self._judge(folder).measure(candidate)

    def head_to_head(self, candidates: Sequence[Candidate], group: int, folder: Path) -> list[Outcome] | Failure:
        return self._judge(folder).head_to_head(candidates, group)

    def leave(self, folder: Path) -> None:
        self._judges.clear()
        gc.collect()
        torch.cuda.empty_cache()
