"""Repeats an eager call's launches without its checks, its lookup or Triton's dispatch, which are most of its cost.

All of those depend only on the arguments' shapes, strides, types and alignment. So the first call of each such form
is noted, and later ones only allocate, fill in their addresses, and launch. No tensor is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.kernels.recording import LOG, Launch, Log
from autotune.kernels.triton36 import bare_launch

Results = tuple[Any, ...]  # tensors, or None

_MOST_FORMS = 4096
_ALIGNMENT = 512  # as torch's allocator gives
_STREAM = 3  # its place among a launcher's arguments


@dataclass(frozen=True)
class _Step:
    launch: Callable[..., None]
    args: tuple[Any, ...]  # the launcher's own, then the kernel's
    pointers: Sequence[tuple[int, int, int]]  # argument, tensor, offset in bytes
    descriptors: Sequence[tuple[int, int, dict[str, Any]]]  # argument, tensor, the descriptor's fields
    maps: Sequence[tuple[int, int, Callable[[int], Any]]]  # or, for a bare launch, what encodes the tensor's address


@dataclass(frozen=True)
class _Shortcut:
    """Tensors are counted through the arguments, then the fresh results, then one block for all scratch."""

    device: torch.device
    fresh: Sequence[tuple[tuple[int, ...], torch.dtype]]
    results: Sequence[int | None]
    steps: Sequence[_Step]

    def run(self, tensors: list[Tensor], addresses: list[int], stream: int) -> Results:
        for shape, dtype in self.fresh:
            tensors.append(new := torch.empty(*shape, dtype=dtype, device=self.device))  # its quickest spelling
            addresses.append(new.data_ptr())
        for step in self.steps:
            args = list(step.args)
            args[_STREAM] = stream
            for at, tensor, offset in step.pointers:
                args[at] = addresses[tensor] + offset
            for at, tensor, fields in step.descriptors:
                args[at] = object.__new__(TensorDescriptor)  # its own checks passed when it was noted
                vars(args[at]).update(fields, base=tensors[tensor])
            for at, tensor, encode in step.maps:
                args[at] = encode(addresses[tensor])
            step.launch(*args)
        return tuple([None if at is None else tensors[at] for at in self.results])


_known: dict[Hashable, _Shortcut | None] = {}
forget = _known.clear


def _step(launch: Launch, places: Mapping[int, tuple[int, int]]) -> _Step | None:
    """`places` gives the tensor and the offset for an address."""
    kernel, grid, given = launch
    # The grid, the stream, the kernel, and no hooks.
    args = [*(*grid, 1, 1)[:3], None, kernel.function, kernel.packed_metadata, None, None, None, *given]
    run, args, encoders = bare_launch(kernel, args) or (kernel.run, args, [])
    pointers, descriptors, maps = [], [], []
    for at, arg in enumerate(args):
        if isinstance(arg, Tensor | TensorDescriptor):
            place = places.get((arg if isinstance(arg, Tensor) else arg.base).data_ptr())
            if place is None:
                return None
            args[at] = None
            if isinstance(arg, Tensor):
                pointers.append((at, *place))
            elif encoders:
                maps.append((at, place[0], encoders.pop(0)))
            else:
                descriptors.append((at, place[0], {**vars(arg), "base": None}))
    return _Step(run, tuple(args), pointers, descriptors, maps)


def _learn(tensors: list[Tensor], results: Results, log: Log) -> _Shortcut | None:
    """None if the call did more than launch: if it copied an argument, a kernel got a tensor that we cannot place."""
    new = [result for result in results if result is not None and not any(result is given for given in tensors)]
    tensors = tensors + new
    places = {tensor.data_ptr(): (at, 0) for at, tensor in enumerate(tensors)}
    scratch_bytes = 0
    for tensor in log.scratch:
        places[tensor.data_ptr()] = len(tensors), scratch_bytes
        scratch_bytes += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    steps = [step for launch in log.launches if (step := _step(launch, places))]
    if len(steps) < len(log.launches):
        return None
    fresh = [*((tuple(result.shape), result.dtype) for result in new), ((scratch_bytes,), torch.uint8)]
    place_of = {id(tensor): at for at, tensor in enumerate(tensors)}
    return _Shortcut(tensors[0].device, fresh, [place_of.get(id(result)) for result in results], steps)


def _current_gpu(tensor: object) -> int | None:
    """The tensor's GPU, if it is the current one. AMD's compiler also looks at a tensor's storage, so not there."""
    if not isinstance(tensor, Tensor) or not tensor.is_cuda or torch.version.hip:
        return None
    index = tensor.get_device()
    return index if index == torch.cuda.current_device() else None


def _is_watched() -> bool:
    """A profiler's hooks are called only the long way. Each is a chain of functions, a function, or None."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def run(first: object, arguments: Sequence[object], call: Callable[[], Results]) -> Results:
    """Gives what `call` gives, which must depend on nothing but `arguments`. `first` is the first tensor of them."""
    if (gpu := _current_gpu(first)) is None or _is_watched():
        return call()
    tensors, addresses = [], []
    form: list[object] = []
    for value in arguments:
        if value is None:  # most are, and to ask whether one is a tensor takes longer
            form.append(None)
        elif isinstance(value, Tensor):
            tensors.append(value)
            addresses.append(address := value.data_ptr())
            form.append(
                (value.shape, value.stride(), value.dtype, value.device, address & 15, addresses.index(address))
            )
        else:
            form.append(tuple(value) if type(value) is list else value)
    key = tuple(form)
    try:
        shortcut = _known[key]
    except TypeError:  # a config given as a dict, or a wrong argument
        return call()
    except KeyError:
        pass
    else:
        return call() if shortcut is None else shortcut.run(tensors, addresses, driver.active.get_current_stream(gpu))

    log = Log()
    token = LOG.set(log)
    try:
        results = call()
    finally:
        LOG.reset(token)
    if len(_known) >= _MOST_FORMS:
        forget()
    _known[key] = _learn(tensors, results, log)
    return results
