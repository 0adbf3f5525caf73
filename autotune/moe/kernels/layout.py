"""The arguments of one MoE call, and the compile-time facts that the kernels take from them.

Sizes and weight strides are constants of a model, so they are compiled in. Token counts never are.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from autotune.compat.constants import Constants
from autotune.moe.activations import Activation
from autotune.moe.shape import MoEShape
from autotune.problem import cdiv


class Scales(NamedTuple):
    """All that scales a packed matrix. It stands where the other formats have one tensor."""

    groups: Tensor
    overall: Tensor | None = None  # float32 [experts, parts]
    zeros: Tensor | None = None  # laid out as `groups`


SCALE_SUFFIXES = "scale", "global_scale", "zero"  # of the arguments of `Experts` that these come from


class MoEArguments(NamedTuple):
    """Already checked. A "pair" is one of a token's choices: pair = token * topk + slot."""

    x: Tensor  # [tokens, hidden], rows contiguous
    w1: Tensor  # [experts, 2 * intermediate, hidden]
    w2: Tensor  # [experts, hidden, intermediate]
    topk_weights: Tensor  # [tokens, topk], contiguous
    topk_ids: Tensor  # [tokens, topk], contiguous
    w1_scale: Any = None  # [experts, row blocks, column blocks], whatever the kind of scale; or `Scales`
    w2_scale: Any = None
    a1_scale: Tensor | None = None  # one element
    a2_scale: Tensor | None = None
    expert_map: Tensor | None = None  # [global experts], contiguous
    activation: str | Activation = "silu"  # as it was called; the kernels and the reference take the problem's
    w1_bias: Tensor | None = None  # [experts, 2 * intermediate], contiguous
    w2_bias: Tensor | None = None  # [experts, hidden], contiguous
    swiglu_limit: float | None = None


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


@dataclass(frozen=True)
class Quantised(Constants):
    """How a GEMM's input rows become fp8; or, with a group and no largest value, are laid out for packed weights."""

    group: int = 0  # inputs under one scale; 0 when they stay as they are
    static: bool = False  # one given scale for all
    largest: float = 0.0  # the fp8 type's
    interlaced: bool = False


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
