"""Calls the C function under Triton's launcher for NVIDIA GPUs, without the Python between."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton

# In these series, one C function serves all kernels, and takes a kernel's arguments as one sequence.
_IS_KNOWN_LAUNCHER = triton.__version__.startswith(("3.8.", "3.9."))
_MOST_ADDRESSES = 512  # of one layout: a model has as many as it has layers
_DESCRIPTORS = "triton.tools.tensor_descriptor", "triton.experimental.gluon.nvidia.hopper"
_Frozen = tuple[tuple[str, Any], ...]


class BareLaunch(NamedTuple):
    function: Callable[..., None]
    args: list[Any]  # a descriptor stays where its TMA map belongs
    encoders: list[Callable[[int], Any]]  # for each descriptor, from an address to that map
    packed_from: int | None = None  # the arguments from here on are passed as one


def is_descriptor(value: object) -> bool:
    """Triton's or Gluon's. They are known by name, since importing Gluon takes a while."""
    return type(value).__name__ == "TensorDescriptor" and type(value).__module__ in _DESCRIPTORS


def _frozen(fields: Mapping[str, Any]) -> _Frozen:
    return tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in fields.items())


def _expanded(descriptor: Any, layout: Mapping[str, Any]) -> list[Any]:
    """Returns the descriptor's TMA map, shape and strides."""
    from triton.backends.nvidia import driver  # Not every build of Triton has it.

    return driver.make_tensordesc_arg(descriptor, layout, None)


@lru_cache(256)
def _encoder(fields: _Frozen, layout: _Frozen) -> Callable[[int], Any]:
    """A map holds nothing of a tensor but its address and these, and a launch copies it."""

    @lru_cache(_MOST_ADDRESSES)
    def encode(address: int) -> Any:
        base = SimpleNamespace(data_ptr=lambda: address)
        return _expanded(SimpleNamespace(**dict(fields, base=base)), dict(layout))[0]

    return encode


def bare_launch(kernel: Any, args: Sequence[Any]) -> BareLaunch | None:
    """Returns what `kernel.run(*args)` comes to. None where the Python between has work to do."""
    run = kernel.run
    if not _IS_KNOWN_LAUNCHER or type(run).__name__ != "CudaLauncher":
        return None
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return None
    grid_stream_kernel, metadata_and_hooks, given = args[:5], args[5:9], args[9:]
    no_scratch = None, None
    bare = [*grid_stream_kernel, run.launch_cooperative_grid, run.launch_pdl, *metadata_and_hooks, *no_scratch]
    bare += run.arg_annotations, run.kernel_signature
    packed_from = len(bare)
    layouts, encoders = list(getattr(kernel.metadata, "tensordesc_meta", None) or ()), []
    for arg in given:
        bare.append(arg)
        if is_descriptor(arg):
            if not layouts:  # a GPU without TMA
                return None
            layout = layouts.pop(0)
            bare += _expanded(arg, layout)[1:]
            encoders.append(_encoder(_frozen({**vars(arg), "base": None}), _frozen(layout)))
    function = inspect.getclosurevars(run.launch).nonlocals["launcher"] if encoders else run.launch
    return BareLaunch(function, bare, encoders, packed_from)
