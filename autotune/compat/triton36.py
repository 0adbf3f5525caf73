"""Two savings in the launcher that Triton 3.6 generates for each NVIDIA kernel. Later versions have another one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import triton
from triton.tools.tensor_descriptor import TensorDescriptor

IS_INSTALLED = triton.__version__.startswith("3.6.")
_MOST_ADDRESSES = 512  # of one layout: a model has as many as it has layers


def _nvidia() -> Any:
    """Not every build of Triton has it."""
    return import_module("triton.backends.nvidia.driver")


def build_launcher(kernel: Any) -> None:
    """Leaves it in Triton's cache. Else the first launch runs a C compiler for half a second, while the GPU idles."""
    if IS_INSTALLED and kernel.metadata.target.backend == "cuda":
        with suppress(Exception):  # without a driver's library, say; a launch then builds it, or says why it cannot
            _nvidia().CudaLauncher(kernel.src, kernel.metadata)


@lru_cache(256)
def _encoder(shape: tuple[int, ...], strides: tuple[int, ...], padding: str, layout: tuple) -> Callable[[int], Any]:
    """From an address to its TMA map. A map holds nothing else of a tensor, and a launch copies it."""

    @lru_cache(_MOST_ADDRESSES)
    def encode(address: int) -> Any:
        base = SimpleNamespace(data_ptr=lambda: address)
        descriptor = SimpleNamespace(base=base, shape=shape, strides=strides, padding=padding)
        return _nvidia().make_tensordesc_arg(descriptor, dict(layout))[0]

    return encode


def bare_launch(
    kernel: Any, args: Sequence[Any]
) -> tuple[Callable[..., None], list[Any], list[Callable[[int], Any]]] | None:
    """The C function under `kernel.run`, and `args` as it takes them. None where the Python between has work to do.

    A descriptor stays where its TMA map belongs. The last result makes those maps, one function for each.
    """
    run = kernel.run
    if not IS_INSTALLED or type(run).__name__ != "CudaLauncher" or run.global_scratch_size or run.profile_scratch_size:
        return None
    layouts, encoders = list(getattr(kernel.metadata, "tensordesc_meta", None) or ()), []
    bare = [*args[:5], run.launch_cooperative_grid, run.launch_pdl, None, None]
    for arg in args[5:]:
        bare.append(arg)
        if isinstance(arg, TensorDescriptor):
            if not layouts:  # a GPU without TMA
                return None
            layout = layouts.pop(0)
            bare += _nvidia().make_tensordesc_arg(arg, layout)[1:]
            frozen = tuple((name, tuple(value) if type(value) is list else value) for name, value in layout.items())
            encoders.append(_encoder(tuple(arg.shape), tuple(arg.strides), arg.padding, frozen))
    return inspect.getclosurevars(run.launch).nonlocals["launcher"] if encoders else run.launch, bare, encoders
