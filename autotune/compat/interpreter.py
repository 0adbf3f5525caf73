"""Mends Triton's interpreter, so that a kernel gives on a CPU what it gives on a GPU, with no code of its own.

Unmended, it truncates casts to bf16, misrounds casts to fp8, widens an fp8 NaN to 480, computes on bf16's raw
bits, and takes a scalar comparison for a number. It raises on the instructions of dependent launch, and (Triton 3.6
with numpy 2.4) on loops with a run-time bound.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import interpreter

_FLOATS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
}
_RAW = ("bf16", "fp8e4nv", "fp8e4b8", "fp8e5")  # numpy lacks these, so the interpreter holds their bits


def _convert(handle: Any, dtype: Any) -> Any:
    source, wanted = handle.dtype.scalar, dtype.scalar
    values = torch.from_numpy(np.array(handle.data, order="C", ndmin=1))
    if source.name in _RAW:
        values = values.view(_FLOATS[source.name]).float()
    if wanted.name not in _RAW:
        data = values.numpy().astype(interpreter._get_np_dtype(wanted))
    elif wanted.name == "bf16":
        data = values.bfloat16().view(torch.uint16).numpy()
    else:
        largest = torch.finfo(_FLOATS[wanted.name]).max  # a GPU saturates where torch gives NaN
        data = values.float().clamp(-largest, largest).to(_FLOATS[wanted.name]).view(torch.uint8).numpy()
    return interpreter.TensorHandle(data.reshape(np.shape(handle.data)), wanted)


def _widen(handle: Any) -> Any:
    return _convert(handle, tl.float32) if handle.dtype.scalar.name in _RAW else handle


def _mend_arithmetic(builder: Any) -> None:
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self: Any, source: Any, dtype: Any) -> Any:
        is_raw = source.dtype.scalar.name in _RAW or dtype.scalar.name in _RAW
        return _convert(source, dtype) if is_raw else cast(self, source, dtype)

    def binary_op(self: Any, left: Any, right: Any, op: Callable[..., Any]) -> Any:
        result = binary(self, _widen(left), _widen(right), op)
        if result.data.dtype == np.bool_:
            return interpreter.TensorHandle(result.data, tl.int1)
        return _convert(result, left.dtype) if left.dtype.scalar.name in _RAW else result

    builder.cast_impl = cast_impl
    builder.binary_op = binary_op
    builder.create_fp_to_fp = lambda self, source, dtype, rounding: _convert(source, dtype)
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    builder.get_bf16 = lambda self, value: _convert(self.get_fp32(value), tl.bfloat16)


def _mend_calls() -> None:
    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched: dict[str, Any] = {}

    def patch_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # Triton patches its whole language again for each call of a helper, which is most of a launch's time.
    def patch_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        with warnings.catch_warnings():  # a GPU does not warn of NaN in lanes that are masked later
            warnings.simplefilter("ignore", RuntimeWarning)
            return launch(self, *args, **kwargs)

    interpreter._patch_lang_tensor = patch_index
    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _spare_work(builder: Any) -> None:
    """Each integer sum is repeated in 64 bits, for an assertion that is made only when debugging."""
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


@cache
def mend() -> None:
    _mend_arithmetic(interpreter.InterpreterBuilder)
    _mend_calls()
    _spare_work(interpreter.interpreter_builder)
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None  # launches are serial here
