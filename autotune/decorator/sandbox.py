"""Runs and times candidates on a copy of a call's tensors, and sees what they write."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from autotune.compat.tuner import first_time, wall_clock
from autotune.decorator.agreement import TOLERANCES, Output, bits
from autotune.decorator.arguments import View, tensors_in
from autotune.decorator.job import Job, Launch
from autotune.device import Device
from autotune.measure.correctness import WrongResultError

_FLUSH_BYTES = 256 << 20  # clears L2, and takes long enough for the host to queue the launch meanwhile
_SAMPLING_US = 3000.0
_MOST_SAMPLES = 15


class Sandbox:
    def __init__(self, job: Job, memories: Sequence[Tensor], device: Device) -> None:
        self._job = job
        self._device = device
        self.zeros_stored = 0  # by the last observed launch, over zeros
        self._before, self._memories = job.arguments.copies(memories), job.arguments.copies(memories)
        self._named = job.arguments.on(self._memories)
        self._dirty: Sequence[int] = ()  # the memories that the last checked launch changed
        self._views, self.tolerances = dict(job.arguments.views), dict(job.tolerances)
        self._beside: dict[str, list[View]] = {}
        for at, size in enumerate(job.arguments.sizes):
            self._watch_the_rest(at, size)

    def _watch_the_rest(self, memory: int, size: int) -> None:
        """What lies beside the arguments in their memory counts as a further tensor."""
        views = {name: view for name, view in self._job.arguments.views.items() if view.memory == memory}
        name, first = next(iter(views.items()))
        is_covered = any(math.prod(each.shape) * each.dtype.itemsize == size for each in views.values())
        if not is_covered and views.keys() <= self.tolerances.keys():
            rest = f"the memory beside {name}"
            self._views[rest] = View(memory, first.dtype, 0, (size // first.dtype.itemsize,), (1,))
            self._beside[rest], self.tolerances[rest] = list(views.values()), self.tolerances[name]

    def _read(self, name: str, memories: Sequence[Tensor]) -> Tensor:
        view = self._views[name]
        if name in self._beside:
            memories = [each.clone() if at == view.memory else each for at, each in enumerate(memories)]
            for argument in self._beside[name]:
                bits(argument.on(memories)).fill_(0)
        return view.on(memories)

    def before(self, name: str) -> Tensor:
        return self._read(name, self._before)

    def _restore(self, which: Sequence[int] | None = None) -> None:
        for at in range(len(self._memories)) if which is None else which:
            self._memories[at].copy_(self._before[at])

    def _prepare(self, launch: Launch) -> None:
        hooks = self._job.hooks
        if hooks.pre_hook:
            hooks.pre_hook(launch.hook_arguments(self._named))
        for tensor in tensors_in({name: self._named.get(name) for name in hooks.zeroed}).values():
            tensor.zero_()

    def _finish(self, launch: Launch, error: Exception | None = None) -> None:
        if self._job.hooks.post_hook:
            self._job.hooks.post_hook(launch.hook_arguments(self._named), exception=error)

    def _launch(self, launch: Launch) -> None:
        try:
            launch(self._job.kernel, self._named)
        except Exception as error:
            self._finish(launch, error)
            raise

    def _overwritten(self, launch: Launch, name: str) -> Tensor:
        """Returns the elements that a launch writes to, when each holds a neighbour of its value.

        The tensor may be an input too, even of indices, so it must not get values that the kernel does not expect.
        """
        self._restore()
        self._prepare(launch)
        held = bits(self._read(name, self._memories))
        held.copy_(marked := held ^ 1)
        self._launch(launch)
        found = held != marked
        self._finish(launch)
        return found

    def observe(self, launch: Launch) -> dict[str, Output]:
        """Returns the checked tensors that one launch writes. A `post_hook` may undo that, so it comes last."""
        self._restore()
        self._prepare(launch)
        self._launch(launch)
        self._dirty = [at for at, each in enumerate(self._memories) if not torch.equal(each, self._before[at])]
        overrun = {at for at in self._dirty if self._has_overrun(at)}
        outputs = {}
        for name in (name for name in self.tolerances if self._views[name].memory in self._dirty):
            values = self._read(name, self._memories).clone()
            if (changed := bits(values) != bits(self.before(name))).any():
                outputs[name] = Output.untouched(values)._replace(written=changed)
        self._finish(launch)
        if overrun:
            name = next(name for name, view in self._views.items() if view.memory in overrun)
            raise WrongResultError(f"it writes beyond the end of {name}")
        self.zeros_stored = 0
        for name in list(outputs or self.tolerances):
            output = outputs.get(name) or Output.untouched(self.before(name))
            if output.values.dtype in TOLERANCES and name not in self._beside and not output.written.all():
                same = ~output.written & self._overwritten(launch, name)
                rewritten = same & (bits(output.values) != 0)  # Zeros may be the caller's promise, and need no store.
                self.zeros_stored += int((same & ~rewritten).sum())
                if rewritten.any():
                    outputs[name] = Output(output.values, output.written | rewritten, rewritten)
        return outputs

    def _has_overrun(self, memory: int) -> bool:
        size = self._job.arguments.sizes[memory]
        return not torch.equal(self._memories[memory][size:], self._before[memory][size:])

    @cached_property
    def _flush(self) -> Tensor:
        return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=self._device.torch_name)

    def _events(self, launch: Launch) -> tuple[Any, Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._restore(self._dirty)
        self._prepare(launch)
        self._flush.zero_()
        start.record()
        self._launch(launch)
        end.record()
        self._finish(launch)
        return start, end

    def _samples_us(self, launch: Launch, count: int) -> list[float]:
        events = [self._events(launch) for _ in range(count)]
        torch.cuda.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in events]

    def _whole_call(self, launch: Launch, restored: Sequence[int]) -> None:
        self._restore(restored)
        self._prepare(launch)
        self._launch(launch)
        self._finish(launch)

    def time_us(self, launch: Launch) -> float:
        """Times a launch that was observed, with L2 cleared before each call, or else by the user's `do_bench`."""
        self._restore()
        if do_bench := self._job.hooks.do_bench or (wall_clock if self._device.is_interpreter else None):
            # It times whatever we do. So we set back only what the program asks for, and integers, since a count that
            # grows may lead out of bounds.
            needed = {
                view.memory
                for name, view in self._views.items()
                if view.dtype not in TOLERANCES or name in self._job.hooks.restored
            }
            call = partial(self._whole_call, launch, [at for at in self._dirty if at in needed])
            return max(1e-6, 1e3 * first_time(do_bench(call, quantiles=(0.5, 0.2, 0.8))))
        first = self._samples_us(launch, 2)
        return median(first + self._samples_us(launch, min(_MOST_SAMPLES, math.ceil(_SAMPLING_US / (min(first) + 1)))))
