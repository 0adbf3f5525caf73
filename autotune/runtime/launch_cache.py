"""Repeats an eager call's launches without its checks, its lookup or Triton's dispatch, which are most of its cost.

All of those depend only on the arguments' shapes, strides, types and alignment. So the first call of each such form
is recorded, and later ones only allocate, fill in their addresses, and launch. No tensor is kept.

A call is replayed only if the recording explains all that it did. Any other takes the plain path each time.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.compat import launcher
from autotune.runtime.checks import span_bytes
from autotune.runtime.launching import LENT, LOG, Log

Results = tuple[Tensor, ...]

_MOST_FORMS = 4096
_ALIGNMENT = 512  # as torch's allocator gives
_PLAIN = frozenset((type(None), bool, int, float, str))
_ALLOCATIONS = ("empty", "new_empty", "empty_like")


@dataclass(frozen=True)
class _Replay:
    """Tensors are counted through the arguments, then the fresh results, then one block for all scratch."""

    device: torch.device
    fresh: Sequence[tuple[tuple[int, ...], torch.dtype]]
    scratch_bytes: int
    results: Sequence[int]
    launches: Sequence[launcher.PreparedLaunch]
    current_stream: Callable[[int], int]
    apart: Sequence[tuple[int, int, int, int]]  # a tensor that is written and another, each with its span in bytes

    def has_overlap(self, addresses: Sequence[int]) -> bool:
        for written, written_bytes, other, other_bytes in self.apart:
            if -other_bytes < addresses[other] - addresses[written] < written_bytes:
                return True
        return False

    def run(self, tensors: list[Tensor], addresses: list[int], stream: int) -> Results:
        for shape, dtype in self.fresh:
            tensors.append(new := torch.empty(*shape, dtype=dtype, device=self.device))  # its quickest spelling
            addresses.append(new.data_ptr())
        if self.scratch_bytes:
            if (block := LENT.get()) is None or block.nbytes < self.scratch_bytes:
                block = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device)
            addresses.append(block.data_ptr())
        for launch in self.launches:
            launch(tensors, addresses, stream)
        return tuple([tensors[at] for at in self.results])


class _OtherWork(TorchDispatchMode):
    """Notices any torch operation beside the launches that does more than allocate or make a view."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log, self.is_seen = log, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not (self._log.is_launching or func.is_view or func.overloadpacket.__name__ in _ALLOCATIONS):
            self.is_seen = True
        return func(*args, **(kwargs or {}))


_known: dict[Hashable, _Replay | None] = {}
_recording = threading.Lock()  # Triton's launch hook is one for all threads
forget = _known.clear


def _learn(given: list[Tensor], results: Results, log: Log) -> _Replay | None:
    """Returns None unless cacheable launchers made every launch, on known tensors, and wrote every result."""
    launched = {arg.data_ptr() for launch in log.launches for arg in launch.args if isinstance(arg, Tensor)}
    new = [result for result in results if not any(result is tensor for tensor in given)]
    if (
        log.cacheable_launches != len(log.launches)
        or not all(result.data_ptr() in launched for result in results)
        or not all(result.is_contiguous() and result._base is None for result in new)
    ):
        return None
    tensors = given + new
    places = {tensor.data_ptr(): (at, 0) for at, tensor in enumerate(tensors)}
    scratch_bytes = 0
    for tensor in log.scratch:
        places[tensor.data_ptr()] = len(tensors), scratch_bytes
        scratch_bytes += max(_ALIGNMENT, tensor.nbytes + -tensor.nbytes % _ALIGNMENT)
    launches = [prepared for launch in log.launches if (prepared := launcher.prepare(launch, tensors, places))]
    if len(launches) < len(log.launches):
        return None
    fresh = [(tuple(result.shape), result.dtype) for result in new]
    number_of = {id(tensor): at for at, tensor in enumerate(tensors)}
    apart = [
        (number_of[id(result)], span_bytes(result), at, span_bytes(other))
        for result in results
        for at, other in enumerate(given)
        if number_of[id(result)] < len(given) and other.data_ptr() != result.data_ptr()  # the form tells of that
    ]
    numbers = [number_of[id(result)] for result in results]
    return _Replay(tensors[0].device, fresh, scratch_bytes, numbers, launches, launcher.stream_getter(), apart)


def _record(key: Hashable, tensors: list[Tensor], call: Callable[[], Results]) -> Results:
    log = Log()
    token = LOG.set(log)
    try:
        with _OtherWork(log) as other_work, launcher.LaunchCounter() as launches:
            results = call()
    finally:
        LOG.reset(token)
    if len(_known) >= _MOST_FORMS:
        forget()
    is_explained = not other_work.is_seen and launches.count == len(log.launches)
    _known[key] = _learn(tensors, results, log) if is_explained else None
    return results


def _current_gpu(tensor: object) -> int | None:
    """Returns the tensor's GPU, if it is the current one.

    AMD's compiler also looks at a tensor's storage, so not there.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_cuda or torch.version.hip:
        return None
    index = tensor.get_device()
    return index if index == torch.accelerator.current_device_index() else None


def run(first: object, arguments: Sequence[object], call: Callable[[], Results]) -> Results:
    """Gives what `call` gives, which must depend on nothing but `arguments`. `first` is the first tensor of them."""
    if not launcher.CAN_REPEAT or (gpu := _current_gpu(first)) is None or launcher.is_watched():
        return call()
    tensors, addresses = [], []
    form: list[object] = []
    for value in arguments:
        if type(value) in _PLAIN:  # most are, and to ask whether one is a tensor takes longer
            form.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            addresses.append(address := value.data_ptr())
            same_as = addresses.index(address)
            form.append((value.shape, value.stride(), value.dtype, value.get_device(), address & 15, same_as))
        else:
            form.append(tuple(value) if type(value) is list else value)
    key = tuple(form)
    try:
        replay = _known[key]
    except TypeError:  # a config given as a dict, or a wrong argument
        return call()
    except KeyError:
        pass
    else:
        if replay is None or (replay.apart and replay.has_overlap(addresses)):
            return call()
        return replay.run(tensors, addresses, replay.current_stream(gpu))
    with _recording:
        return _record(key, tensors, call)
