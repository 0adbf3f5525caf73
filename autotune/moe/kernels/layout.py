"""The arguments of one MoE call, and the compile-time facts that the kernels take from them.

Sizes and weight strides are constants of a model, so they are compiled in. Token counts never are.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from autotune.compat.constants import Constants
from autotune.moe.activations import Activation
from autotune.problem import cdiv


class MoEArguments(NamedTuple):
    """Already checked. A "pair" is one of a token's choices: pair = token * topk + slot."""

    x: Tensor  # [tokens, hidden], rows contiguous
    w1: Tensor  # [experts, 2 * intermediate, hidden]
    w2: Tensor  # [experts, hidden, intermediate]
    topk_weights: Tensor  # [tokens, topk], contiguous
    topk_ids: Tensor  # [tokens, topk], contiguous
    w1_scale: Tensor | None = None  # [experts, row blocks, column blocks], whatever the kind of scale
    w2_scale: Tensor | None = None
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


@dataclass(frozen=True)
class Weights(Constants):
    """Each expert's matrix of one GEMM: `n` outputs from `k` inputs. In w1, up's `n` rows follow gate's."""

    n: int
    k: int
    stride_e: int
    stride_n: int
    stride_k: int
    scale_n: int = 0  # rows under one scale; 0 without scales
    scale_k: int = 0  # columns under one scale
    scale_stride_e: int = 0
    scale_stride_n: int = 0
    scale_stride_k: int = 0
    scale_up: int = 0  # the row that up's first row counts as, when its scale is looked up


@dataclass(frozen=True)
class Quantised(Constants):
    """How a GEMM's input rows become fp8."""

    group: int = 0  # inputs under one scale; 0 when they stay as they are
    static: bool = False  # one given scale for all
    largest: float = 0.0  # the fp8 type's


@dataclass(frozen=True)
class Activated(Constants):
    """An `Activation`, with 0 for what it lacks."""

    name: str
    is_gated: bool
    limit: float
    first: float  # of its constants
    second: float


def describe_activation(activation: Activation) -> Activated:
    first, second, *_ = *(activation.constants or ()), 0.0, 0.0
    return Activated(activation.name, activation.is_gated, activation.limit or 0.0, first, second)


def describe_weights(w: Tensor, scale: Tensor | None, n: int, block_shape: tuple[int, int] | None) -> Weights:
    _, rows, k = w.shape
    stride_e, stride_n, stride_k = w.stride()
    if scale is None:
        return Weights(n, k, stride_e, stride_n, stride_k)
    scale_n, scale_k = block_shape or (rows // scale.shape[1], k)
    # Gate and up that were quantised apart each end in a part block, and so have one row of scales more.
    scale_up = n if scale.shape[1] == cdiv(rows, scale_n) else cdiv(n, scale_n) * scale_n
    by_expert, by_row, by_column = scale.stride()
    return Weights(n, k, stride_e, stride_n, stride_k, scale_n, scale_k, by_expert, by_row, by_column, scale_up)
