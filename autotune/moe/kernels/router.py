"""A softmax router's choice of experts, for a few tokens, where its latency is a tenth of the layer's time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.device import Device
from autotune.problem import ceil_power_of_two
from autotune.runtime.launching import start

_TAKEN = tl.constexpr(-(1 << 31))  # below the rank of any score


@triton.jit
def _reflect(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _choose(
    logits: tl.tensor,
    is_padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    BINS: tl.constexpr,
    SLOTS: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One warp for each token. It compares integers, since a warp finds their largest in one instruction."""
    token, expert, slot = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, SLOTS)
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    is_live = True if is_padding is None else tl.load(is_padding + token) == 0
    scores = tl.load(logits + token * EXPERTS + expert, mask=expert < EXPERTS, other=float("-inf")).to(tl.float32)
    scores = tl.where(scores == 0, 0.0, tl.where(scores == scores, scores, float("-inf")))  # no -0 and no NaN
    ranks = _reflect(scores.to(tl.int32, bitcast=True))

    largest = _reflect(tl.max(ranks)).to(tl.float32, bitcast=True)
    chosen, shares = tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.float32)
    for nth in range(TOPK):
        best = tl.max(ranks)
        winner = tl.min(tl.where(ranks == best, expert, BINS))
        ranks = tl.where(expert == winner, _TAKEN, ranks)
        chosen = tl.where(slot == nth, winner, chosen)
        shares = tl.where(slot == nth, _reflect(best).to(tl.float32, bitcast=True), shares)
    shares = tl.where(slot < TOPK, tl.exp(shares - largest), 0.0)
    shares /= tl.sum(shares) if RENORMALISE else tl.sum(tl.exp(scores - largest))
    tl.store(weights + token * TOPK + slot, tl.where(is_live, shares, 0.0), mask=slot < TOPK)
    tl.store(ids + token * TOPK + slot, tl.where(is_live, chosen, -1), mask=slot < TOPK)


def choose_experts(
    logits: Tensor, topk: int, renormalise: bool, is_padding: Tensor | None, device: Device
) -> tuple[Tensor, Tensor]:
    """Returns the weights and ids for contiguous [tokens, experts].

    A tie goes to the lower id, and padding gets the id -1.
    """
    (tokens, experts), overlap = logits.shape, device.arch.has_dependent_launch
    weights, ids = (logits.new_empty((tokens, topk), dtype=dtype) for dtype in (torch.float32, torch.int32))
    start(
        _choose,
        tokens,
        logits=logits,
        is_padding=is_padding,
        weights=weights,
        ids=ids,
        EXPERTS=experts,
        TOPK=topk,
        BINS=ceil_power_of_two(experts, 32),
        SLOTS=ceil_power_of_two(topk, 32),
        RENORMALISE=renormalise,
        PDL=overlap,
        warps=1,
        overlap=overlap,
    )
    return weights, ids
