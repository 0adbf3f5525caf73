"""Compiles kernels for a GPU without touching one.

In a process that has called `compile_instead_of_launching`, a Triton launch (on meta tensors) only compiles. It
goes through Triton's own specialisation, so it fills the disk cache under the key that a real launch will ask for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotune.device import Architecture


class CompileError(Exception):
    """Triton could not compile a kernel. The cause is chained."""


class Disguise(TorchFunctionMode):
    """Meta tensors pass for a GPU's, since an engine picks its kernel by asking, and its C++ kernels do nothing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        asked = getattr(getattr(func, "__self__", None), "__name__", None)
        if asked in ("device", "is_cuda") and args[0].is_meta:
            return asked == "is_cuda" or torch.device("cuda", 0)
        if func is torch.Tensor.get_device:
            return 0
        schema = getattr(getattr(func, "default", func), "_schema", None)
        if schema is not None and not schema.returns:
            return None
        kwargs = kwargs or {}
        return func(*args, **({**kwargs, "device": "meta"} if "cuda" in str(kwargs.get("device")) else kwargs))


class _AbsentDriver:
    def __init__(self, arch: Architecture) -> None:
        self._arch = arch

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self._arch.is_amd:
            return GPUTarget("hip", self._arch.name, 64 if self._arch.name.startswith("gfx9") else 32)
        return GPUTarget("cuda", int(self._arch.name.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        return self._arch.name  # Triton keeps its compiled kernels under this

    def get_current_stream(self, device: str) -> int:
        return 0


def shared_bytes(kernel: Any) -> int:
    """The shared memory that a block of this compiled kernel takes."""
    return int(kernel.metadata.shared)


def compile_instead_of_launching(arch: Architecture) -> list[Any]:
    """From now on, in this process, each launch compiles for `arch` and adds its kernel to the returned list."""
    from triton.runtime import JITFunction, driver

    run = getattr(JITFunction.run, "original", JITFunction.run)
    kernels: list[Any] = []

    def compile_only(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        try:
            kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))
        except Exception as error:
            raise CompileError from error
        return kernels[-1]

    compile_only.original = run  # type: ignore[attr-defined]
    JITFunction.run = compile_only
    driver.set_active(_AbsentDriver(arch))
    return kernels
