"""Triton 3.6 generates a launcher in C for each NVIDIA kernel. Later versions have one for all."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from typing import Any

import triton

IS_INSTALLED = triton.__version__.startswith("3.6.")


def nvidia_driver() -> Any:
    """Not every build of Triton has it."""
    return import_module("triton.backends.nvidia.driver")


def build_launcher(kernel: Any) -> None:
    """Leaves it in Triton's cache. Else the first launch runs a C compiler for half a second, while the GPU idles."""
    if IS_INSTALLED and kernel.metadata.target.backend == "cuda":
        with suppress(Exception):  # without a driver's library, say; a launch then builds it, or says why it cannot
            nvidia_driver().CudaLauncher(kernel.src, kernel.metadata)
