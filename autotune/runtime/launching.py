"""Launchers start kernels and take scratch memory through here, so that the launch cache can record a call."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from autotune.compat import launcher

P = ParamSpec("P")


@dataclass
class Log:
    launches: list[launcher.Launch] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)
    cacheable_launches: int = 0  # those that a `cacheable` launcher made and finished
    is_launching: bool = False


LOG: ContextVar[Log | None] = ContextVar("log", default=None)
LENT: ContextVar[Tensor | None] = ContextVar("lent", default=None)


class Lending:
    """Within this, a repeated call keeps its scratch in `block`, if it fits. That must be contiguous and aligned."""

    def __init__(self, block: Tensor | None) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._token = LENT.set(self._block)

    def __exit__(self, *error: object) -> None:
        LENT.reset(self._token)


def cacheable(launch: Callable[P, None]) -> Callable[P, None]:
    """Opts a launcher into the launch cache. It promises to do all of its work through `start` and `scratch`."""

    @wraps(launch)
    def counted(*args: P.args, **kwargs: P.kwargs) -> None:
        log = LOG.get()
        before = len(log.launches) if log else 0
        launch(*args, **kwargs)
        if log:
            log.cacheable_launches += len(log.launches) - before

    return counted


def start(
    kernel: Any,
    programs: int,
    /,
    *,
    warps: int,
    stages: int = 1,
    overlap: bool = False,
    registers: int = 0,
    **args: Any,
) -> None:
    """Launch a kernel with these named arguments.

    Args:
        overlap: It may start before the one before it has ended.
        registers: Of a thread. Told of none, the assembler may save some by asking for memory later than it could.
    """
    log = LOG.get() or Log()
    log.is_launching = True
    try:
        log.launches.append(launcher.launch(kernel, (programs,), args, warps, stages, overlap, registers))
    finally:
        log.is_launching = False


def scratch(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    tensor = like.new_empty(shape, dtype=dtype)
    if (log := LOG.get()) is not None:
        log.scratch.append(tensor)
    return tensor


def token_and_head_strides(tensor: Tensor | None) -> tuple[int, int]:
    """An axis of one entry may have any stride. It counts as 0 here, so that it asks for no kernel of its own."""
    if tensor is None:
        return 0, 0
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    return strides[0], strides[1] if tensor.ndim == 3 else 0
