"""Launches a Triton kernel, and launches it again without Triton's dispatch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from autotune.compat import kernel_steps  # noqa: F401 (it mends the interpreter, for other people's kernels too)
from autotune.compat.bare_launch import BareLaunch, bare_launch, is_descriptor
from autotune.compat.constants import Constants

# The series whose launcher is known to take the arguments that `prepare` gives it. The tests check each of them.
CAN_REPEAT = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
_STREAM = 3  # its place among a launcher's arguments


class Launch(NamedTuple):
    kernel: Any  # as compiled
    grid: tuple[int, ...]
    args: tuple[Any, ...]  # in the order of the kernel's parameters


def launch(
    kernel: Any, grid: tuple[int, ...], args: Mapping[str, Any], warps: int, stages: int, overlap: bool, registers: int
) -> Launch:
    # AMD's back end refuses these keywords even when they are off.
    nvidia = {name: value for name, value in (("launch_pdl", overlap), ("maxnreg", registers)) if value}
    ordered = tuple([args[name] for name in kernel.arg_names])
    # Triton 3.10 will stop fusing a product with a sum unless asked, and scaling fp8 tiles is made of those.
    compiled = kernel[grid](*ordered, num_warps=warps, num_stages=stages, enable_fp_fusion=True, **nvidia)
    return Launch(compiled, grid, ordered)


def stream_getter() -> Callable[[int], int]:
    """Gives a GPU's current stream. Keep it: finding it takes longer than calling it."""
    return driver.active.get_current_stream


def is_watched() -> bool:
    """Whether a profiler has hooks, which only Triton's own dispatch calls. Each is a chain, a function, or None."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


class LaunchCounter:
    """Counts every Triton launch within a `with` block, whoever makes it."""

    count = 0

    def __call__(self, metadata: object) -> None:
        self.count += 1

    def __enter__(self) -> LaunchCounter:
        self._before, knobs.runtime.launch_enter_hook = knobs.runtime.launch_enter_hook, self
        return self

    def __exit__(self, *error: object) -> None:
        knobs.runtime.launch_enter_hook = self._before


@dataclass(frozen=True)
class PreparedLaunch:
    """A launch with gaps for the stream and for its tensors, which are known by their number."""

    launcher: Callable[..., None]
    args: tuple[Any, ...]  # the launcher's own, then the kernel's
    pointers: Sequence[tuple[int, int, int]]  # argument, tensor, offset in bytes
    descriptors: Sequence[tuple[int, int, type, dict[str, Any]]]  # argument, tensor, the descriptor's class and fields
    maps: Sequence[tuple[int, int, Callable[[int], Any]]]  # or, for a bare launch, what encodes the tensor's address
    packed_from: int | None

    def __call__(self, tensors: Sequence[Tensor], addresses: Sequence[int], stream: int) -> None:
        args = list(self.args)
        args[_STREAM] = stream
        for at, tensor, offset in self.pointers:
            args[at] = addresses[tensor] + offset
        for at, tensor, kind, fields in self.descriptors:
            args[at] = object.__new__(kind)  # its own checks passed when it was first made
            vars(args[at]).update(fields, base=tensors[tensor])
        for at, tensor, encode in self.maps:
            args[at] = encode(addresses[tensor])
        if (split := self.packed_from) is None:
            self.launcher(*args)
        else:
            self.launcher(*args[:split], tuple(args[split:]))


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Constants)


def prepare(done: Launch, tensors: Sequence[Tensor], places: Mapping[int, tuple[int, int]]) -> PreparedLaunch | None:
    """None if the launch has an argument of any type but those that we know, or a tensor that is not in `places`.

    Args:
        places: For an address, the number of the tensor that holds it and the offset there.
    """
    kernel, grid, given = done
    if not all(isinstance(arg, Tensor) or is_descriptor(arg) or _is_constant(arg) for arg in given):
        return None
    # The grid, the stream, the kernel, and no hooks.
    args = [*(*grid, 1, 1)[:3], None, kernel.function, kernel.packed_metadata, None, None, None, *given]
    launcher, args, encoders, packed_from = bare_launch(kernel, args) or BareLaunch(kernel.run, args, [])
    pointers, descriptors, maps = [], [], []
    for at, arg in enumerate(args):
        if isinstance(arg, Tensor):
            if (place := places.get(arg.data_ptr())) is None:
                return None
            pointers.append((at, *place))
        elif is_descriptor(arg):
            # A descriptor is made anew from a whole tensor, so a part of the scratch block will not do.
            if (number := next((n for n, tensor in enumerate(tensors) if tensor is arg.base), None)) is None:
                return None
            if encoders:
                maps.append((at, number, encoders.pop(0)))
            else:
                descriptors.append((at, number, type(arg), {**vars(arg), "base": None}))
        else:
            continue
        args[at] = None
    return PreparedLaunch(launcher, tuple(args), pointers, descriptors, maps, packed_from)
