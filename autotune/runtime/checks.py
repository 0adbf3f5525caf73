"""Checks of tensor arguments. Each error names the argument, and comes before any launch."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError, printable

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
HALVES = {DTYPES[name]: name for name in ("bf16", "fp16")}
FLOATS = (torch.float32, *HALVES)
INDICES = (torch.int32, torch.int64)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def require(name: str, tensor: object, shape: Sequence[int | str] | None, dtypes: Collection[torch.dtype]) -> None:
    """In `shape` a word stands for any size."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} is a {type(tensor).__name__}. It must be a tensor.")
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} is {tensor.dtype}. It must be {' or '.join(map(str, dtypes))}.")
    if shape is not None and (
        tensor.ndim != len(shape)
        or any(not isinstance(want, str) and want != got for want, got in zip(shape, tensor.shape, strict=True))
    ):
        raise InputError(f"{name} has shape {list(tensor.shape)}. It must be [{', '.join(map(str, shape))}].")


def require_together(**tensors: Tensor | None) -> None:
    (first_name, first), *others = tensors.items()
    assert first is not None
    for name, tensor in others:
        if tensor is not None and tensor.device != first.device:
            raise InputError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}. Move it there.")


def require_fp8(name: str, tensor: Tensor, device: Device) -> None:
    native = device.arch.fp8_dtype
    if native is None:
        raise InputError(f"{name} is fp8, which {device.name} ({device.arch.name}) lacks. Use bf16 or fp16.")
    if not device.is_interpreter and tensor.dtype != getattr(torch, native):
        raise InputError(f"{name} is {tensor.dtype}, but {device.name} computes in torch.{native}. Convert it.")


def require_output(out: object, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    require("out", out, shape, (dtype,))
    assert isinstance(out, Tensor)
    if out.device != device:
        raise InputError(f"out is on {out.device}, but the inputs are on {device}. Move it there.")
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise InputError("out is an expanded view, whose elements share memory. Give a tensor of its own.")


def span_bytes(tensor: Tensor) -> int:
    """Returns the bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def may_overlap(out: Tensor, inputs: Iterable[object]) -> bool:
    """Tells whether writing `out` could change one of the tensors among `inputs` while a kernel still reads it."""
    start, size = out.data_ptr(), span_bytes(out)
    return any(isinstance(each, Tensor) and -span_bytes(each) < each.data_ptr() - start < size for each in inputs)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy of it if its last axis has gaps."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def require_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"{name} is {printable(value)}. It must be a finite number.")


def is_free_to_write(out: Tensor, inputs: Iterable[object]) -> bool:
    """Tells whether kernels that take a contiguous result may write this one directly."""
    return out.is_contiguous() and not may_overlap(out, inputs)


@contextmanager
def as_arguments(**names: str) -> Iterator[None]:
    """A problem's errors name the flags of its command. Within this they name a function's arguments instead."""
    try:
        yield
    except InputError as error:

        def argument(found: re.Match[str]) -> str:
            return names.get(name := found[1].replace("-", "_"), name)

        raise InputError(re.sub(r"--([a-z][a-z-]*)", argument, str(error))) from None


def require_dense_rows(**written: Tensor) -> None:
    """A tensor that is written in place cannot be copied to a better layout."""
    for name, tensor in written.items():
        if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
            raise InputError(f"{name} has gaps along its last axis. Give a tensor whose last stride is 1.")
