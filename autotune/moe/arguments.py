"""The arguments of one MoE call, as the formats prepare them and the kernels take them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from autotune.compat.constants import Constants
from autotune.moe.activations import Activation


class Scales(NamedTuple):
    """All that scales a packed matrix. It stands where the other formats have one tensor."""

    groups: Tensor
    overall: Tensor | None = None  # float32 [experts, parts]
    zeros: Tensor | None = None  # laid out as `groups`


SCALE_SUFFIXES = "scale", "global_scale", "zero"  # of the arguments of `Experts` that these come from


class MoEArguments(NamedTuple):
    """These have been checked. A "pair" is one of a token's choices: pair = token * topk + slot."""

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
    addend: Tensor | None = None  # [tokens, hidden], contiguous
    scale: float | None = None


@dataclass(frozen=True)
class Quantised(Constants):
    """How a GEMM's input rows become fp8; or, with a group and no largest value, are laid out for packed weights."""

    group: int = 0  # inputs under one scale; 0 when they stay as they are
    static: bool = False  # one given scale for all
    largest: float = 0.0  # the fp8 type's
    interlaced: bool = False
