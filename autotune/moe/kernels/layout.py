"""The compile-time facts that the kernels take from an MoE call's arguments.

Sizes and weight strides are constants of a model, so they are compiled in. Token counts never are.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from autotune.compat.constants import Constants
from autotune.moe.activations import Activation
from autotune.moe.arguments import Scales
from autotune.moe.shape import MoEShape
from autotune.problem import cdiv


@dataclass(frozen=True)
class Routing(Constants):
    topk: int
    experts: int  # held here
    ids: int  # valid ids are below this

    @classmethod
    def of(cls, problem: MoEShape) -> Routing:
        return cls(problem.topk, problem.experts, problem.routed_experts)


@dataclass(frozen=True)
class Weights(Constants):
    """Each expert's matrix of one GEMM: `n` outputs from `k` inputs."""

    n: int
    k: int
    stride_e: int
    stride_n: int
    stride_k: int
    up_row: int  # in w1, the first of up's
    row_step: int  # from one output's row to the next one's
    n_padded: int  # the widths of the rows that the GEMM writes and reads, which are padded for packed weights
    k_padded: int
    scale_n: int = 0  # rows under one scale; 0 without scales
    scale_k: int = 0  # columns under one scale
    scale_stride_e: int = 0
    scale_stride_n: int = 0
    scale_stride_k: int = 0
    scale_up: int = 0  # the row that up's first row counts as, when its scale is looked up
    code: str = ""  # the format of packed weights, whose strides are in bytes
    rows: int = 0  # of such a matrix
    band: int = 1  # its rows that lie together, and `stride_n` apart from the next ones
    turn: int = (
        0  # If w1 has so many rows of up, as many of gate, and so on; `up_row` and `row_step` then do not count.
    )


@dataclass(frozen=True)
class Activated(Constants):
    """An `Activation`, with 0 for what it lacks."""

    name: str
    is_gated: bool
    limit: float
    first: float  # of its constants
    second: float


def scale_arguments(scale: Tensor | Scales | None) -> dict[str, Any]:
    """One matrix's scales, under the names that the kernels give them."""
    parts = scale if isinstance(scale, Scales) else (scale, None, None)
    return dict(zip(("w_scale", "w_overall", "w_zero"), parts, strict=True))


def describe_activation(activation: Activation) -> Activated:
    first, second, *_ = *(activation.constants or ()), 0.0, 0.0
    return Activated(activation.name, activation.is_gated, activation.limit or 0.0, first, second)


def describe_weights(
    w: Tensor,
    scale: Tensor | Scales | None,
    n: int,
    block: tuple[int, int] | None,
    code: str,
    interleaved: bool = False,
) -> Weights:
    """With `interleaved`, blocks of scales follow the rows. Other scales, and biases, have gate's before up's."""
    band = w.shape[2] if w.ndim == 4 else 1
    rows, k, (by_expert, by_row, *_, by_column) = w.shape[1] * band, w.shape[-1], w.stride()
    plain = Weights(n, k, by_expert, by_row, by_column, 1 if interleaved else n, 1 + interleaved, n, k)
    if scale is None:
        return plain
    if isinstance(scale, Scales):
        assert block is not None
        padded = {"n_padded": cdiv(n, 128) * 128, "k_padded": cdiv(2 * k, 128) * 128}
        return replace(plain, k=2 * k, scale_k=block[1], code=code, rows=rows, band=band, **padded)
    scale_n, scale_k = block or (rows // scale.shape[1], k)
    # Gate and up that were quantised apart each end in a part block, and so have one row of scales more.
    scale_up = n if scale.shape[1] == cdiv(rows, scale_n) else cdiv(n, scale_n) * scale_n
    if interleaved and block and scale_n > 1:
        scale_n, scale_up = scale_n // 2, 0
    strides = dict(zip(("scale_stride_e", "scale_stride_n", "scale_stride_k"), scale.stride(), strict=True))
    return replace(plain, scale_n=scale_n, scale_k=scale_k, scale_up=scale_up, **strides)  # type: ignore[arg-type]
