"""A projection's call, and its weights as the kernels are told of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune.compat.constants import Constants
from autotune.norm import kernel as norm
from autotune.problem import cdiv
from autotune.projection.problem import LinearProblem
from autotune.runtime.calling import Result


class LinearCall(NamedTuple):
    """The fields from `norm_weight` on are those of a norm before the product."""

    x: Tensor
    weight: Tensor
    weight_scale: Tensor | None = None
    block_shape: Sequence[int] | None = None
    bias: Tensor | None = None
    float32_out: bool = False
    norm_weight: Tensor | None = None
    residual: Tensor | None = None
    addend: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0.0
    scale: float = 1.0


def norm_of(call: LinearCall) -> norm.NormCall | None:
    if call.norm_weight is None:
        return None
    return norm.NormCall(call.x, call.norm_weight, call.residual, call.addend, None, call.eps, call.offset, call.scale)


def with_norm(product: LinearCall, before: norm.NormCall) -> LinearCall:
    """Returns the call that norms its rows first."""
    shared = {name: getattr(before, name) for name in ("x", "residual", "addend", "eps", "offset", "scale")}
    return product._replace(norm_weight=before.weight, **shared)


def results_of(call: LinearCall) -> list[Result]:
    """The product comes first, and then the norm's results."""
    product = (*call.x.shape[:-1], call.weight.shape[-2]), torch.float32 if call.float32_out else call.x.dtype
    return [product, *(norm.results_of(before) if (before := norm_of(call)) else ())]


@dataclass(frozen=True)
class Matrix(Constants):
    heads: int
    n: int
    k: int
    stride_head: int
    stride_n: int
    stride_k: int
    scale_n: int  # the outputs under one scale
    scale_k: int
    scale_stride_n: int
    scale_stride_k: int

    @classmethod
    def of(cls, problem: LinearProblem, call: LinearCall) -> "Matrix":
        block = problem.scale_block
        grid = cdiv(problem.n, block[0]), cdiv(problem.k, block[1])
        scale_strides = (0, 0) if call.weight_scale is None else call.weight_scale.view(grid).stride()
        strides = (0, *call.weight.stride())[-3:]
        return cls(problem.heads or 1, problem.n, problem.k, *strides, *block, *scale_strides)  # type: ignore[call-arg]


@triton.jit
def place_of(BLOCK_N: tl.constexpr, MATRIX: tl.constexpr, program: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the program's block of tokens, its head, and its first output."""
    BLOCKS: tl.constexpr = (MATRIX.n + BLOCK_N - 1) // BLOCK_N
    head = program // BLOCKS % MATRIX.heads
    return (program // (BLOCKS * MATRIX.heads)).to(tl.int64), head.to(tl.int64), program % BLOCKS * BLOCK_N


@triton.jit
def load_scales(
    scale: tl.tensor, first_n: tl.tensor, n: tl.tensor, k: tl.tensor, BLOCK_N: tl.constexpr, MATRIX: tl.constexpr
) -> tl.tensor:
    """Returns the scales of these outputs, from these inputs on. Beyond the matrix they are those of its edge."""
    scales = 1.0
    if scale is not None:
        if MATRIX.scale_n % BLOCK_N == 0 or MATRIX.scale_n >= MATRIX.n:  # All of the outputs lie under one scale.
            scale += first_n // MATRIX.scale_n * MATRIX.scale_stride_n
        else:
            scale += tl.minimum(n, MATRIX.n - 1) // MATRIX.scale_n * MATRIX.scale_stride_n
        if MATRIX.scale_k < MATRIX.k:
            scale += tl.minimum(k, MATRIX.k - 1) // MATRIX.scale_k * MATRIX.scale_stride_k
        scales = tl.load(scale).to(tl.float32)
    return scales
