"""Takes a `@triton.jit` kernel apart, so that another process can make it again, interpreted or compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")


def parts_of(kernel: Any) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """Its Python function and the arguments of its `triton.jit`. None for anything but a kernel."""
    if isinstance(kernel, InterpretedFunction):
        return kernel.fn, kernel.kwargs
    if type(kernel) is JITFunction:
        return kernel.fn, {name: getattr(kernel, name) for name in _OPTIONS}
    return None


def innermost(kernel: Any) -> Any:
    """The kernel under any `triton.autotune` and `triton.heuristics`."""
    while parts_of(kernel) is None:
        kernel = kernel.fn
    return kernel
