"""The router's kernel. It compares integers, since a warp finds their largest in one instruction."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait, prefetch_lines
from autotune.device import Device
from autotune.problem import ceil_power_of_two
from autotune.routing.problem import RouteConfig, RouteProblem
from autotune.runtime.calling import Result
from autotune.runtime.launching import cacheable, start, token_and_head_strides

_OUT = tl.constexpr(-(1 << 31))  # below the rank of any score
_NONE = tl.constexpr(1 << 30)  # above any id


class RouteCall(NamedTuple):
    logits: Tensor
    topk: int
    scoring: str = "softmax"
    bias: Tensor | None = None
    groups: int = 1
    topk_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    is_padding: Tensor | None = None


def results_of(call: RouteCall) -> list[Result]:
    shape = call.logits.shape[0], call.topk
    return [(shape, torch.float32), (shape, torch.int32)]


@dataclass(frozen=True)
class Rule(Constants):
    experts: int
    topk: int
    scoring: str
    groups: int
    topk_groups: int
    renormalises: bool
    scale: float
    group_bins: int  # the power of two that holds the groups
    member_bins: int  # the same for the experts of one
    slots: int  # and for the chosen ones


@triton.jit
def _reflect(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that sorts as the float does, or the other way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _rank_of(values: tl.tensor) -> tl.tensor:
    values = tl.where(values == 0, 0.0, tl.where(values == values, values, float("-inf")))  # no -0 and no NaN
    return _reflect(values.to(tl.int32, bitcast=True))


@triton.jit
def _value_of(ranks: tl.tensor) -> tl.tensor:
    return _reflect(ranks).to(tl.float32, bitcast=True)


@triton.jit
def _scores(logits: tl.tensor, largest: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """A softmax's scores are not yet divided by their sum."""
    if RULE.scoring == "softmax":
        return tl.exp(logits - largest)
    elif RULE.scoring == "sigmoid":
        return tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))
        series = small * (1 - small * (0.5 - small / 3))  # log(1 + small) would lose its digits.
        return tl.sqrt(tl.maximum(logits, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small)))


@triton.jit
def _in_best_groups(ranks: tl.tensor, BY_TWO: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    """Returns the ranks, without those of the experts whose group is not chosen."""
    group, member = tl.arange(0, RULE.group_bins)[:, None], tl.arange(0, RULE.member_bins)[None, :]
    standing = tl.max(ranks, 1, keep_dims=True)
    if BY_TWO and RULE.experts > RULE.groups:
        winner = tl.min(tl.where(ranks == standing, member, _NONE), 1, keep_dims=True)
        second = tl.max(tl.where(member == winner, _OUT, ranks), 1, keep_dims=True)
        standing = tl.where(group < RULE.groups, _rank_of(_value_of(standing) + _value_of(second)), _OUT)
    is_kept = group < 0
    for _ in tl.static_range(tl.constexpr(RULE.topk_groups)):
        is_best = group == tl.min(tl.where(standing == tl.max(standing), group, _NONE))
        is_kept, standing = is_kept | is_best, tl.where(is_best, _OUT, standing)
    return tl.where(is_kept, ranks, _OUT)


@triton.jit
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    is_padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    logits_stride: tl.tensor,
    RULE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has one token, whose experts it holds as [groups, members]."""
    pdl_launch_dependents(PDL)
    MEMBERS: tl.constexpr = RULE.experts // RULE.groups
    token, slot = tl.program_id(0).to(tl.int64), tl.arange(0, RULE.slots)
    group, member = tl.arange(0, RULE.group_bins)[:, None], tl.arange(0, RULE.member_bins)[None, :]
    expert, is_expert = group * MEMBERS + member, (group < RULE.groups) & (member < MEMBERS)
    if bias is not None:
        prefetch_lines(bias + tl.minimum(tl.arange(0, 32) * 32, RULE.experts - 1), PDL)
    pdl_wait(PDL)
    is_live = True if is_padding is None else tl.load(is_padding + token) == 0
    logits += token * logits_stride
    given = tl.load(logits + expert, mask=is_expert, other=float("-inf")).to(tl.float32)

    # Without a bias the logits decide. They are in the scores' order, and do not round to equal values as those may.
    ranks = _rank_of(given)
    largest = _value_of(tl.max(tl.ravel(ranks)))
    scores = _scores(given, largest, RULE)
    total = tl.sum(scores) if RULE.scoring == "softmax" else 1.0
    if bias is not None:
        ranks = _rank_of(scores / total + tl.load(bias + expert, mask=is_expert).to(tl.float32))
    ranks = tl.where(is_expert, ranks, _OUT)
    if RULE.groups > 1:
        ranks = _in_best_groups(ranks, bias is not None, RULE)

    ranks, candidates, chosen = tl.ravel(ranks), tl.ravel(tl.where(is_expert, expert, _NONE)), tl.zeros_like(slot)
    for nth in range(RULE.topk):
        winner = tl.min(tl.where(ranks == tl.max(ranks), candidates, _NONE))
        ranks, chosen = tl.where(candidates == winner, _OUT, ranks), tl.where(slot == nth, winner, chosen)
    shares = tl.where(slot < RULE.topk, _scores(tl.load(logits + chosen).to(tl.float32), largest, RULE), 0.0)
    shares *= RULE.scale / (tl.maximum(tl.sum(shares), 1e-30) if RULE.renormalises else total)
    tl.store(weights + token * RULE.topk + slot, tl.where(is_live, shares, 0.0), mask=slot < RULE.topk)
    tl.store(ids + token * RULE.topk + slot, tl.where(is_live, chosen, -1), mask=slot < RULE.topk)


@cacheable
def launch(
    problem: RouteProblem, call: RouteCall, config: RouteConfig, device: Device, weights: Tensor, ids: Tensor
) -> None:
    rule = Rule(
        experts=problem.experts,
        topk=problem.topk,
        scoring=problem.scoring,
        groups=problem.groups or 1,
        topk_groups=problem.topk_groups or 1,
        renormalises=call.renormalize,
        scale=float(call.scale),
        group_bins=ceil_power_of_two(problem.groups or 1),
        member_bins=ceil_power_of_two(problem.experts // (problem.groups or 1)),
        slots=ceil_power_of_two(problem.topk, 32),
    )
    start(
        choose_experts,
        len(weights),
        logits=call.logits,
        bias=call.bias,
        is_padding=call.is_padding,
        weights=weights,
        ids=ids,
        logits_stride=token_and_head_strides(call.logits)[0],
        RULE=rule,
        PDL=device.arch.has_dependent_launch,
        warps=config.warps,
        overlap=device.arch.has_dependent_launch,
    )
