"""The two launches of a decode step of the gated delta rule.

Many programs need each query and key. So the convolution, which moves its own state on, is a launch before them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait, prefetch_lines
from autotune.delta.problem import DeltaConfig, DeltaProblem
from autotune.device import Device
from autotune.problem import cdiv, ceil_power_of_two
from autotune.runtime.calling import Result
from autotune.runtime.launching import cacheable, scratch, start, token_and_head_strides


class DeltaCall(NamedTuple):
    qkv: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    conv_state: Tensor
    state: Tensor
    slots: Tensor
    a_log: Tensor
    dt_bias: Tensor
    conv_bias: Tensor | None = None
    first_slot: int = 0


def results_of(call: DeltaCall) -> list[Result]:
    return [((call.qkv.shape[0], *call.state.shape[1:3]), call.qkv.dtype)]


@dataclass(frozen=True)
class Layer(Constants):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    key_block: int  # the power of two that holds a key
    head_block: int  # and a key or a value
    channels: int
    taps: int
    first_slot: int
    conv_stride_slot: int
    conv_stride_channel: int
    conv_stride_tap: int
    stride_slot: int  # of the state


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slots"])
def convolve(
    qkv: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    mixed: tl.tensor,
    qkv_stride: tl.tensor,
    capacity: tl.tensor,
    LAYER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has one head of a request's queries, keys or values. It brings queries and keys to a length of 1."""
    HEADS: tl.constexpr = 2 * LAYER.key_heads + LAYER.value_heads
    TAPS: tl.constexpr = LAYER.taps
    request, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    is_value, column = head >= 2 * LAYER.key_heads, tl.arange(0, LAYER.head_block)
    channel = (
        head * LAYER.key_dim + tl.maximum(head - 2 * LAYER.key_heads, 0) * (LAYER.value_dim - LAYER.key_dim) + column
    )
    weight += tl.minimum(channel, LAYER.channels - 1) * TAPS
    prefetch_lines(weight, PDL)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # only now, because the next kernel reads its state before it waits
    slot = tl.load(slots + request).to(tl.int64)
    mask = (
        (column < tl.where(is_value, LAYER.value_dim, LAYER.key_dim)) & (slot >= LAYER.first_slot) & (slot < capacity)
    )
    state += slot * LAYER.conv_stride_slot + channel * LAYER.conv_stride_channel

    window = ()  # type: tuple
    for tap in tl.static_range(TAPS - 1):
        window = window + (tl.load(state + tap * LAYER.conv_stride_tap, mask=mask, other=0.0),)
    window = window + (tl.load(qkv + request * qkv_stride + channel, mask=mask, other=0.0),)
    total = 0.0 if bias is None else tl.load(bias + channel, mask=mask).to(tl.float32)
    for tap in tl.static_range(TAPS):
        total += window[tap].to(tl.float32) * tl.load(weight + tap).to(tl.float32)
    total = tl.where(mask, total * tl.sigmoid(total), 0.0)
    total *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(total * total) + 1e-6))
    tl.store(mixed + request * LAYER.channels + channel, total, mask=mask)
    tl.debug_barrier()  # Another thread may have read what this one overwrites.
    for tap in tl.static_range(TAPS - 1):
        tl.store(state + tap * LAYER.conv_stride_tap, window[tap + 1], mask=mask)


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["a", "b", "slots"])
def update_state(
    mixed: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    capacity: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All but `mixed` is read before the wait. The convolution starts this only once earlier launches have ended."""
    pdl_launch_dependents(PDL)
    BLOCKS: tl.constexpr = (LAYER.value_dim + BLOCK_V - 1) // BLOCK_V
    request = (tl.program_id(0) // (BLOCKS * LAYER.value_heads)).to(tl.int64)
    head = tl.program_id(0) // BLOCKS % LAYER.value_heads
    row = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    column = tl.broadcast_to(tl.arange(0, LAYER.key_block)[None, :], (BLOCK_V, LAYER.key_block))  # for one layout
    slot = tl.load(slots + request).to(tl.int64)
    is_live = (slot >= LAYER.first_slot) & (slot < capacity)
    is_row, is_column = is_live & (row < LAYER.value_dim), is_live & (column < LAYER.key_dim)
    state += slot * LAYER.stride_slot + (head * LAYER.value_dim + row) * LAYER.key_dim + column
    held = tl.load(state, mask=is_row & is_column, other=0.0).to(tl.float32)
    step = tl.load(a + request * a_stride + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    softplus = tl.where(step > 20, step, tl.log(1 + tl.exp(step)))
    held *= tl.exp(-tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus)
    strength = tl.sigmoid(tl.load(b + request * b_stride + head).to(tl.float32))

    pdl_wait(PDL)
    KEYS: tl.constexpr = LAYER.key_heads * LAYER.key_dim
    mixed += request * LAYER.channels
    own = mixed + head // (LAYER.value_heads // LAYER.key_heads) * LAYER.key_dim + column
    q = tl.load(own, mask=is_column, other=0.0)
    k = tl.load(own + KEYS, mask=is_column, other=0.0)
    v = tl.load(mixed + 2 * KEYS + head * LAYER.value_dim + row, mask=is_row, other=0.0)
    held += (v - tl.sum(held * k, 1, keep_dims=True)) * strength * k
    result = tl.sum(held * q, 1, keep_dims=True) * LAYER.key_dim**-0.5
    out += (request * LAYER.value_heads + head) * LAYER.value_dim + row
    tl.store(out, tl.where(is_live, result, 0.0), mask=row < LAYER.value_dim)
    tl.store(state, held, mask=is_row & is_column)


@cacheable
def launch(problem: DeltaProblem, call: DeltaCall, config: DeltaConfig, device: Device, out: Tensor) -> None:
    requests, overlap = len(call.qkv), device.arch.has_dependent_launch
    layer = Layer(
        key_heads=problem.key_heads,
        value_heads=problem.value_heads,
        key_dim=problem.key_dim,
        value_dim=problem.value_dim,
        key_block=ceil_power_of_two(problem.key_dim),
        head_block=ceil_power_of_two(max(problem.key_dim, problem.value_dim)),
        channels=problem.channels,
        taps=call.conv_weight.shape[1],
        first_slot=call.first_slot,
        conv_stride_slot=call.conv_state.stride(0),
        conv_stride_channel=call.conv_state.stride(1),
        conv_stride_tap=call.conv_state.stride(2),
        stride_slot=call.state.stride(0),
    )
    mixed = scratch(call.qkv, (requests, problem.channels), torch.float32)
    common: dict[str, Any] = {
        "slots": call.slots,
        "mixed": mixed,
        "capacity": len(call.state),
        "LAYER": layer,
        "PDL": overlap,
    }
    start(
        convolve,
        requests * (2 * problem.key_heads + problem.value_heads),
        qkv=call.qkv,
        weight=call.conv_weight,
        bias=call.conv_bias,
        state=call.conv_state,
        qkv_stride=token_and_head_strides(call.qkv)[0],
        **common,
        warps=1,
        overlap=overlap,
    )
    start(
        update_state,
        requests * problem.value_heads * cdiv(problem.value_dim, config.block_v),
        **{name: getattr(call, name) for name in ("a", "b", "a_log", "dt_bias", "state")},
        out=out,
        a_stride=token_and_head_strides(call.a)[0],
        b_stride=token_and_head_strides(call.b)[0],
        BLOCK_V=config.block_v,
        **common,
        warps=config.warps,
        overlap=overlap,
    )
