"""The kernel of the RMS norm. A projection that has the norm fused into it shares its steps."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait, prefetch_lines
from autotune.device import Device
from autotune.norm.problem import FP8_GROUP, NormConfig, NormProblem
from autotune.problem import cdiv, ceil_power_of_two
from autotune.runtime.calling import Result
from autotune.runtime.launching import cacheable, start, token_and_head_strides

_GROUP = tl.constexpr(FP8_GROUP)
LARGEST_FP8 = tl.constexpr(448.0)
LEAST_PEAK = tl.constexpr(1e-10)


class NormCall(NamedTuple):
    x: Tensor
    weight: Tensor
    residual: Tensor | None = None
    addend: Tensor | None = None
    gate: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0.0
    scale: float = 1.0
    gate_activation: str = "silu"
    fp8_scales: str | None = None


@dataclass(frozen=True)
class Norm(Constants):
    width: int
    block: int  # the power of two that holds a row
    eps: float
    offset: float  # of the weight
    scale: float  # of x
    has_silu: bool  # on its gate, and not the sigmoid

    @classmethod
    def of(cls, call: NormCall) -> "Norm":
        width = call.x.shape[-1]
        has_silu = call.gate_activation == "silu"
        return cls(width, ceil_power_of_two(width), float(call.eps), float(call.offset), float(call.scale), has_silu)


def results_of(call: NormCall) -> list[Result]:
    """The normed rows come first. Then come the sum, if there is a residual, and the scales of fp8 rows by group."""
    x = call.x
    sums: list[Result] = [] if call.residual is None else [(x.shape, x.dtype)]
    if call.fp8_scales is None:
        return [(x.shape, x.dtype), *sums]
    return [(x.shape, torch.float8_e4m3fn), *sums, ((x.shape[1] // FP8_GROUP, x.shape[0]), torch.float32)]


@triton.jit
def load_sum(
    x: tl.tensor, residual: tl.tensor, addend: tl.tensor, at: tl.tensor, mask: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    """Returns what is to be normed, in float32. `x` holds addresses, and `at` the places in the other two."""
    values = tl.load(x, mask=mask, other=0.0).to(tl.float32) * NORM.scale
    if addend is not None:
        values += tl.load(addend + at, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, mask=mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def load_gains(weight: tl.tensor, column: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    return tl.load(weight + column, mask=column < NORM.width, other=0.0).to(tl.float32) + NORM.offset


@triton.jit
def prefetch_gains(weight: tl.tensor, NORM: tl.constexpr, PDL: tl.constexpr) -> None:
    line = tl.arange(0, (NORM.block + 31) // 32) * 32
    prefetch_lines(weight + tl.minimum(line, NORM.width - 1), PDL)


@triton.jit
def normed_rows(
    x: tl.tensor,  # the address of each row, as a column
    weight: tl.tensor,
    residual: tl.tensor,
    addend: tl.tensor,
    summed: tl.tensor,
    row: tl.tensor,
    is_live: tl.tensor,
    NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Stores the sum. Returns the normed rows, their places in a result, and the mask of those."""
    column = tl.arange(0, NORM.block)[None, :]
    at, mask = row * NORM.width + column, is_live & (column < NORM.width)
    gains = load_gains(weight, column, NORM)
    values = load_sum(x + column, residual, addend, at, mask, NORM)
    if summed is not None:
        tl.store(summed + at, values, mask=mask)
    factors = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / NORM.width + NORM.eps)
    return values * factors * gains, at, mask


@triton.jit
def _quantised(
    values: tl.tensor, scales: tl.tensor, row: tl.tensor, rows: tl.tensor, NORM: tl.constexpr, POWERS: tl.constexpr
) -> tl.tensor:
    """Stores each group's scale, and returns the values divided by it."""
    GROUPS: tl.constexpr = NORM.block // _GROUP
    groups = values.reshape(values.shape[0], GROUPS, _GROUP)
    found = tl.maximum(tl.max(tl.abs(groups), 2), LEAST_PEAK) * (1 / LARGEST_FP8)
    if POWERS:  # Any bit of the mantissa carries into the exponent.
        found = ((found.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    group = tl.arange(0, GROUPS)[None, :]
    tl.store(scales + group * rows.to(tl.int64) + row, found, mask=(row < rows) & (group < NORM.width // _GROUP))
    return (groups * (1 / found)[:, :, None]).reshape(values.shape)


@triton.jit(do_not_specialize=["rows"])
def norm_rows(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    gate_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    POWERS: tl.constexpr,  # The scales are powers of two.
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    if tl.program_id(0) == 0:
        prefetch_gains(weight, NORM, PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // HEADS, row % HEADS
    pdl_wait(PDL)
    if gate is not None:
        column = tl.arange(0, NORM.block)[None, :]
        gate += token * gate_stride + head * gate_head_stride + column
        gates = tl.load(gate, mask=(row < rows) & (column < NORM.width), other=0.0).to(tl.float32)
    x += token * x_stride + head * x_head_stride
    values, at, mask = normed_rows(x, weight, residual, addend, summed, row, row < rows, NORM)
    if gate is not None:
        values *= tl.sigmoid(gates) * (gates if NORM.has_silu else 1.0)
    if scales is not None:
        values = _quantised(values, scales, row, rows, NORM, POWERS)
    tl.store(normed + at, values, mask=mask)


@cacheable
def launch(
    problem: NormProblem,
    call: NormCall,
    config: NormConfig,
    device: Device,
    normed: Tensor,
    *others: Tensor,
) -> None:
    heads, overlap = problem.heads or 1, device.arch.has_dependent_launch
    x_stride, x_head_stride = token_and_head_strides(call.x)
    gate_stride, gate_head_stride = token_and_head_strides(call.gate)
    start(
        norm_rows,
        cdiv(len(call.x) * heads, config.rows),
        **{name: getattr(call, name) for name in ("x", "weight", "residual", "addend", "gate")},
        normed=normed,
        summed=None if call.residual is None else others[0],
        scales=others[-1] if problem.fp8 else None,
        rows=len(call.x) * heads,
        x_stride=x_stride,
        x_head_stride=x_head_stride,
        gate_stride=gate_stride,
        gate_head_stride=gate_head_stride,
        NORM=Norm.of(call),
        HEADS=heads,
        ROWS=config.rows,
        POWERS=call.fp8_scales == "powers",
        PDL=overlap,
        warps=config.warps,
        overlap=overlap,
    )
