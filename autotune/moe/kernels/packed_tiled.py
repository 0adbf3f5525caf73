"""A tile of each GEMM, for 4-bit weights. They are the left operand, so they are unpacked straight into registers.

The rows come in the order of `unpack.interlace`, padded with zeros to a multiple of 128. Gate's and up's weights share
a product, eight rows of each in turn, which leaves a gate and its up in one thread.
Rows in fp8 come from `rounding.py`, with a scale each.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from autotune.compat.kernel_steps import wait_for_mma
from autotune.moe.kernels.steps import activate, load_bias
from autotune.moe.kernels.unpack import (
    RUN,
    STRETCH,
    as_operand,
    interlace,
    interlaced_columns,
    load_words,
    pick,
    step_offset,
)
from autotune.moe.packing import word_span


class Outputs(NamedTuple):
    """For each row of an MMA, the output that it makes."""

    n: tl.tensor
    is_up: tl.tensor


@triton.jit
def _outputs(first_n: tl.tensor, PARTS: tl.constexpr, TILING: tl.constexpr) -> Outputs:
    at = tl.arange(0, PARTS * TILING.block_n)
    return Outputs(first_n + at // (8 * PARTS) * 8 + at % 8 if PARTS == 2 else first_n + at, at // 8 % PARTS)


@triton.jit
def _inside(n: tl.tensor, k: tl.tensor, MATRIX: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return ((n < MATRIX.n) | (MATRIX.n % TILING.span == 0)) & ((k < MATRIX.k) | (MATRIX.k % TILING.block_k == 0))


@triton.jit
def _load_groups(
    table: tl.tensor, expert: tl.tensor, outputs: Outputs, start: tl.tensor, MATRIX: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Returns the scales or the zero points of a step: [outputs, groups], with no group longer than a run."""
    SPAN: tl.constexpr = word_span(table.dtype.element_ty.primitive_bitwidth, MATRIX.scale_k)
    GROUP: tl.constexpr = MATRIX.scale_k if MATRIX.scale_k < RUN else RUN
    n, k = outputs.n[:, None], start + tl.arange(0, TILING.step_k // SPAN)[None, :] * SPAN
    words = load_words(table, expert, outputs.is_up[:, None] * MATRIX.n + n, k, _inside(n, k, MATRIX, TILING), MATRIX)
    k = tl.arange(0, TILING.step_k // GROUP).reshape(1, TILING.step_k // SPAN, SPAN // GROUP) * GROUP
    return pick(words[:, :, None], table, k, MATRIX).reshape(n.shape[0], TILING.step_k // GROUP)


@triton.jit
def _load_rows(rows: tl.tuple, start: tl.tensor, MATRIX: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    addresses, live = rows
    k = start + tl.arange(0, TILING.step_k)[None, :]
    inside = live[:, None]
    if MATRIX.k_padded % TILING.block_k != 0:
        inside = inside & (k < MATRIX.k_padded)
    return tl.trans(tl.load(addresses[:, None] + k, mask=inside, other=0.0))


@triton.jit
def _accumulate(
    total: tl.tensor,
    matrix: tl.tuple,
    expert: tl.tensor,
    outputs: Outputs,
    values: tl.tensor,
    start: tl.tensor,
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    w, scale, zero = matrix
    n, is_up = outputs.n[:, None], outputs.is_up[:, None]
    scales = _load_groups(scale, expert, outputs, start, MATRIX, TILING)
    SIZE: tl.constexpr = 1 if TILING.unpack == "scaled" else 2  # bytes that are read as one
    at = tl.arange(0, TILING.step_k // (2 * SIZE))[None, :]
    w += expert.to(tl.int64) * MATRIX.stride_e + step_offset(is_up, n, start, MATRIX)
    w = (w if SIZE == 1 else w.to(tl.pointer_type(tl.uint16))) + at
    codes = tl.load(w, mask=_inside(n, start + at // (16 // SIZE) * RUN, MATRIX, TILING), other=0)
    if TILING.unpack == "scaled":
        total = tl.dot_scaled(
            codes, scales.to(tl.uint8), "e2m1", values, None, "bf16" if values.dtype == tl.bfloat16 else "fp16", total
        )
    else:
        zeros = None if zero is None else _load_groups(zero, expert, outputs, start, MATRIX, TILING)
        total = tl.dot(as_operand(codes, scales, zeros, values, TILING, MATRIX), values, total)
    return total


@triton.jit
def _multiply(
    matrix: tl.tuple, expert: tl.tensor, outputs: Outputs, rows: tl.tuple, MATRIX: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    BLOCK_M: tl.constexpr = TILING.block_m
    total = tl.zeros((outputs.n.shape[0], BLOCK_M), tl.float32)
    for block in tl.range(0, MATRIX.k, TILING.block_k, num_stages=TILING.stages):
        for step in tl.static_range(TILING.block_k // TILING.step_k):
            start = block + step * TILING.step_k
            total = _accumulate(
                total, matrix, expert, outputs, _load_rows(rows, start, MATRIX, TILING), start, MATRIX, TILING
            )
        wait_for_mma()
    return total


@triton.jit
def _finish(
    total: tl.tensor,
    row_scales: tl.tensor,
    overall: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    outputs: Outputs,
    PARTS: tl.constexpr,
    MATRIX: tl.constexpr,
) -> tl.tensor:
    n, is_up = outputs
    if row_scales is not None:
        total *= row_scales[None, :] * (1 / STRETCH)
    if overall is not None:
        total *= tl.load(overall + expert * PARTS + is_up)[:, None]
    if bias is not None:
        total += load_bias(bias, expert, n, is_up, PARTS, MATRIX)[:, None]
    return total


@triton.jit
def gate_up_tile(
    inputs: tl.tuple, tile: tl.tuple, TOPK: tl.constexpr, MATRIX: tl.constexpr, TILING: tl.constexpr, ACT: tl.constexpr
) -> None:
    BLOCK_M: tl.constexpr = TILING.block_m
    BLOCK_N: tl.constexpr = TILING.block_n
    PARTS: tl.constexpr = 1 + ACT.is_gated
    x, x_scale, x_stride, matrix, overall, bias, order, h, _h_scale = inputs
    expert, first, count, first_n = tile
    row, live = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_M) < count
    token = tl.load(order + row, mask=live, other=0) // TOPK
    outputs = _outputs(first_n, PARTS, TILING)
    total = _multiply(matrix, expert, outputs, (x + token.to(tl.int64) * x_stride, live), MATRIX, TILING)
    row_scales = None if x_scale is None else tl.load(x_scale + token)
    gate = _finish(total, row_scales, overall, bias, expert, outputs, PARTS, MATRIX)
    up = gate
    if ACT.is_gated:
        gate, up = tl.split(gate.reshape(BLOCK_N // 8, 2, 8, BLOCK_M).permute(0, 2, 3, 1).reshape(BLOCK_N, BLOCK_M, 2))
    column = first_n + tl.arange(0, TILING.block_n)
    values = tl.trans(tl.where((column < MATRIX.n)[:, None], activate(gate, up, ACT), 0.0).to(h.dtype.element_ty))
    if TILING.unpack != "scaled" and x_scale is None:
        values, column = interlace(values), interlaced_columns(first_n, TILING.block_n)
    h += row.to(tl.int64)[:, None] * MATRIX.n_padded + column[None, :]
    tl.store(h, values, mask=live[:, None] & ((column < MATRIX.n_padded) | (TILING.block_n <= 128))[None, :])


@triton.jit
def down_tile(inputs: tl.tuple, tile: tl.tuple, MATRIX: tl.constexpr, TILING: tl.constexpr) -> None:
    BLOCK_M: tl.constexpr = TILING.block_m
    BLOCK_N: tl.constexpr = TILING.block_n
    h, h_scale, matrix, overall, bias, order, y = inputs
    expert, first, count, first_n = tile
    row, live = first + tl.minimum(tl.arange(0, BLOCK_M), count - 1), tl.arange(0, BLOCK_M) < count
    rows = h + row.to(tl.int64) * MATRIX.k_padded, live
    y += tl.load(order + row).to(tl.int64) * MATRIX.n
    row_scales = None if h_scale is None else tl.load(h_scale + row)
    # Where one stage takes a whole row, the rows stay in shared memory for all blocks of the span.
    HOLDS_ROWS: tl.constexpr = TILING.block_k >= MATRIX.k and TILING.span > TILING.block_n
    held = ()  # type: tuple
    for step in tl.static_range(MATRIX.k_padded // TILING.step_k if HOLDS_ROWS else 0):
        held = held + (_load_rows(rows, step * TILING.step_k, MATRIX, TILING),)
    for nth in tl.range(0, TILING.span // TILING.block_n, num_stages=TILING.stages, flatten=True):
        outputs = _outputs(first_n + nth * TILING.block_n, 1, TILING)
        if HOLDS_ROWS:
            total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for step in tl.static_range(len(held)):
                total = _accumulate(total, matrix, expert, outputs, held[step], step * TILING.step_k, MATRIX, TILING)
            wait_for_mma()
        else:
            total = _multiply(matrix, expert, outputs, rows, MATRIX, TILING)
        values = tl.trans(_finish(total, row_scales, overall, bias, expert, outputs, 1, MATRIX).to(y.dtype.element_ty))
        tl.store(y[:, None] + outputs.n[None, :], values, mask=live[:, None] & (outputs.n < MATRIX.n)[None, :])
