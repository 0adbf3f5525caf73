"""Launchers start kernels and take scratch memory through here, so that a call's launches can be noted and repeated."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Launch(NamedTuple):
    kernel: Any  # as compiled
    grid: tuple[int, ...]
    args: tuple[Any, ...]


@dataclass
class Log:
    launches: list[Launch] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)


LOG: ContextVar[Log | None] = ContextVar("log", default=None)


def start(kernel: Any, grid: tuple[int, ...], *args: Any, warps: int, stages: int = 1, overlap: bool = False) -> None:
    early = {"launch_pdl": True} if overlap else {}  # AMD's back end refuses the keyword even when it is off
    # Triton 3.10 will stop fusing a product with a sum unless asked, and scaling fp8 tiles is made of those.
    compiled = kernel[grid](*args, num_warps=warps, num_stages=stages, enable_fp_fusion=True, **early)
    if (log := LOG.get()) is not None:
        log.launches.append(Launch(compiled, grid, args))


def scratch(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    tensor = like.new_empty(shape, dtype=dtype)
    if (log := LOG.get()) is not None:
        log.scratch.append(tensor)
    return tensor
