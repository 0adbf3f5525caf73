"""The kernel that norms and rotates queries and keys, and writes keys and values to their cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait, prefetch_lines
from autotune.device import Device
from autotune.problem import cdiv, ceil_power_of_two
from autotune.rotary.problem import RopeConfig, RopeProblem
from autotune.runtime.calling import Result
from autotune.runtime.launching import cacheable, start, token_and_head_strides


class RopeCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    positions: Tensor
    cos_sin: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    v_weight: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0.0
    interleaved: bool = False
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


def results_of(call: RopeCall) -> list[Result]:
    """The values are a result only if a norm changes them."""
    return [(each.shape, each.dtype) for each in (call.q, call.k, call.v)[: 2 if call.v_weight is None else 3]]


@dataclass(frozen=True)
class Part(Constants):
    """Describes the queries, the keys or the values."""

    heads: int
    width: int
    first: int  # The columns before this one are only copied.
    first_block: int
    together: int  # the heads of a program
    half: int  # Twice so many of a head's values are rotated.
    half_block: int  # the power of two that holds those
    rest_block: int  # and the others
    is_interleaved: bool
    eps: float
    offset: float
    page_size: int
    stride_page: int  # of its cache
    stride_slot: int
    stride_head: int
    largest: float  # that its cache can hold, if that has scales


@triton.jit
def _span(FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr) -> tl.tuple:
    """Returns the columns of one piece of a block of heads, and which of them exist.

    They are the same for each head. Loading by them still takes whole tiles, so that all tiles have one layout.
    """
    column = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (PART.together, BLOCK))
    return FIRST + column, column < COUNT


@triton.jit
def _load(x: tl.tensor, weight: tl.tensor, is_head: tl.tensor, span: tl.tuple, PART: tl.constexpr) -> tl.tuple:
    """Returns a piece times the norm's weight, and the sum of its squares."""
    column, is_column = span
    values = tl.load(x + column, mask=is_head & is_column, other=0.0).to(tl.float32)
    squares = tl.sum(values * values, 1, keep_dims=True)
    if weight is not None:
        values *= tl.load(weight + column, mask=is_column, other=0.0).to(tl.float32) + PART.offset
    return values, squares


@triton.jit
def _rotated(first: tl.tensor, second: tl.tensor, angles: tl.tuple, PART: tl.constexpr) -> tl.tuple:
    position, table, rows = angles
    angle, is_angle = _span(0, PART.half, PART.half_block, PART)
    is_angle &= (position >= 0) & (position < rows)
    table += position * (2 * PART.half) + angle
    cos = tl.load(table, mask=is_angle, other=1.0).to(tl.float32)
    sin = tl.load(table + PART.half, mask=is_angle, other=0.0).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _pieces(x: tl.tensor, weight: tl.tensor, is_head: tl.tensor, angles: tl.tuple, PART: tl.constexpr) -> tl.tuple:
    """Returns the pieces of a block of heads, each with its span, and the sum of their squares."""
    pieces, squares = (), 0.0  # type: tuple, float
    if PART.half > 0:
        if PART.is_interleaved:
            span = _span(PART.first, 2 * PART.half, 2 * PART.half_block, PART)
            values, squares = _load(x, weight, is_head, span, PART)
            first, second = tl.split(tl.reshape(values, (PART.together, PART.half_block, 2)))
            first, second = _rotated(first, second, angles, PART)
            pieces = ((tl.reshape(tl.join(first, second), values.shape), span),)
        else:
            low = _span(PART.first, PART.half, PART.half_block, PART)
            high = _span(PART.first + PART.half, PART.half, PART.half_block, PART)
            first, squares = _load(x, weight, is_head, low, PART)
            second, more = _load(x, weight, is_head, high, PART)
            first, second = _rotated(first, second, angles, PART)
            pieces, squares = ((first, low), (second, high)), squares + more
    if PART.first > 0:
        before = _span(0, PART.first, PART.first_block, PART)
        pieces = pieces + ((_load(x, None, is_head, before, PART)[0], before),)
    END: tl.constexpr = PART.first + 2 * PART.half
    if PART.width > END:
        rest = _span(END, PART.width - END, PART.rest_block, PART)
        unrotated, others = _load(x, weight, is_head, rest, PART)
        pieces, squares = pieces + ((unrotated, rest),), squares + others
    return pieces, squares


@triton.jit
def _prepare(
    x: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor,
    angles: tl.tuple,  # the token's position, the table, and the table's rows
    out: tl.tensor,
    cache: tl.tensor,
    scale: tl.tensor,
    slot: tl.tensor,
    token: tl.tensor,
    block: tl.tensor,
    PART: tl.constexpr,
) -> None:
    """Does all that one block of a token's heads needs."""
    head = (block * PART.together + tl.arange(0, PART.together)[:, None]).to(tl.int64)
    is_head = head < PART.heads
    divisor = 1.0 if scale is None else tl.load(scale)
    pieces, squares = _pieces(x + token * strides[0] + head * strides[1], weight, is_head, angles, PART)
    factors = 1.0 if weight is None else tl.rsqrt(squares / PART.width + PART.eps)
    for at in tl.static_range(len(pieces)):
        values = pieces[at][0] * factors
        column, is_column = pieces[at][1]
        if out is not None:
            tl.store(out + (token * PART.heads + head) * PART.width + column, values, mask=is_head & is_column)
        if cache is not None:
            if cache.dtype.element_ty.primitive_bitwidth == 8:
                values = tl.clamp(values / divisor, -PART.largest, PART.largest, propagate_nan=tl.PropagateNan.ALL)
            place = slot // PART.page_size * PART.stride_page + slot % PART.page_size * PART.stride_slot
            tl.store(cache + place + head * PART.stride_head + column, values, mask=is_head & is_column & (slot >= 0))


@triton.jit(
    do_not_specialize=["cached_tokens", "capacity", "table_rows"], do_not_specialize_on_alignment=["positions", "slots"]
)
def rotate_and_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    cached_tokens: tl.tensor,
    capacity: tl.tensor,
    table_rows: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    Q_END: tl.constexpr = (Q.heads + Q.together - 1) // Q.together
    K_END: tl.constexpr = Q_END + (K.heads + K.together - 1) // K.together
    BLOCKS: tl.constexpr = K_END + (V.heads + V.together - 1) // V.together
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    if tl.program_id(0) == 0:
        if q_weight is not None:
            prefetch_lines(q_weight + tl.minimum(tl.arange(0, 32) * 32, Q.width - 1), PDL)
        if k_weight is not None:
            prefetch_lines(k_weight + tl.minimum(tl.arange(0, 32) * 32, K.width - 1), PDL)
    pdl_wait(PDL)
    angles = tl.load(positions + token).to(tl.int64), cos_sin, table_rows
    if block < Q_END:
        _prepare(q, q_strides, q_weight, angles, q_out, None, None, 0, token, block, Q)
    else:
        slot = tl.load(slots + token, mask=token < cached_tokens, other=-1).to(tl.int64)
        slot = tl.where(slot < capacity, slot, -1)
        if block < K_END:
            _prepare(k, k_strides, k_weight, angles, k_out, k_cache, k_scale, slot, token, block - Q_END, K)
        else:
            _prepare(v, v_strides, v_weight, angles, v_out, v_cache, v_scale, slot, token, block - K_END, V)


def _part(call: RopeCall, x: Tensor, cache: Tensor, rotated: int, config: RopeConfig, first: int = 0) -> Part:
    heads, width = x.shape[1:]
    together = max(1, config.heads * ceil_power_of_two(call.k.shape[2]) // ceil_power_of_two(width))
    return Part(
        heads=heads,
        width=width,
        first=first,
        first_block=ceil_power_of_two(first),
        together=min(together, ceil_power_of_two(heads)),
        half=rotated // 2,
        half_block=ceil_power_of_two(rotated // 2),
        rest_block=ceil_power_of_two(width - first - rotated),
        is_interleaved=call.interleaved,
        eps=float(call.eps),
        offset=float(call.offset),
        page_size=cache.shape[1],
        stride_page=cache.stride(0),
        stride_slot=cache.stride(1),
        stride_head=cache.stride(2),
        largest=torch.finfo(cache.dtype).max,
    )


@cacheable
def launch(
    problem: RopeProblem,
    call: RopeCall,
    config: RopeConfig,
    device: Device,
    q_out: Tensor,
    k_out: Tensor,
    v_out: Tensor | None = None,
) -> None:
    rotated = call.cos_sin.shape[1]
    parts: dict[str, Any] = {
        "Q": _part(call, call.q, call.k_cache, rotated, config, call.q.shape[2] - call.k.shape[2]),
        "K": _part(call, call.k, call.k_cache, rotated, config),
        "V": _part(call, call.v, call.v_cache, 0, config),
    }
    start(
        rotate_and_cache,
        len(call.q) * sum(cdiv(part.heads, part.together) for part in parts.values()),
        **{name: value for name, value in call._asdict().items() if name not in ("eps", "offset", "interleaved")},
        q_out=q_out,
        k_out=k_out,
        v_out=v_out,
        q_strides=token_and_head_strides(call.q),
        k_strides=token_and_head_strides(call.k),
        v_strides=token_and_head_strides(call.v),
        cached_tokens=len(call.slots),
        capacity=call.k_cache.shape[0] * call.k_cache.shape[1],
        table_rows=len(call.cos_sin),
        **parts,
        PDL=device.arch.has_dependent_launch,
        warps=config.warps,
        overlap=device.arch.has_dependent_launch,
    )
