"""The two grouped GEMMs. A program takes one tile (up to `block_m` rows of one expert) and a block of outputs.

Under dependent launch the down GEMM does not wait for the whole gate/up GEMM, only for its own tile. It starts
once every gate/up program is running, so the wait cannot deadlock, and memory stays busy through their last wave.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import admit_next, await_previous
from autotune.moe.kernels import packed_tiled
from autotune.moe.kernels.routing import DONE, EXPERT, FIRST, ROWS, TILE_FIELDS
from autotune.moe.kernels.steps import activate, load_bias, scale_statically, scale_to_range


@dataclass(frozen=True)
class Tiling(Constants):
    """What one GEMM is compiled for."""

    block_m: int
    block_n: int
    block_k: int
    step_k: int  # of one dot: block_k, or less where the scales change within it
    stages: int
    swap: bool  # accumulate [outputs, rows]: Hopper's tensor cores want 64 on the left, but take 8 on the right
    tma: bool
    overlap: bool
    paired: bool  # each gate row is followed by its up row, and one product serves both
    span: int  # outputs of one program
    unpack: str = ""  # these two for 4-bit weights
    ptx: str = ""


@triton.jit
def _find_tile(
    tiles: tl.tensor, group: tl.tensor, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`group` tiles run side by side on each block of outputs, so that those of one expert share weights in L2."""
    within = tl.program_id(0) % (group * BLOCKS)
    tile = tl.program_id(0) // (group * BLOCKS) * group + within % group
    entry = tiles + (1 + tile) * TILE_FIELDS
    count, expert, first, rows = tl.load(tiles), tl.load(entry + EXPERT), tl.load(entry + FIRST), tl.load(entry + ROWS)
    return entry, expert, first, tl.where(tile < count, rows, 0), within // group


@triton.jit
def _load_rows(rows: tl.tensor, live: tl.tensor, start: tl.tensor, W: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    k = start + tl.arange(0, T.step_k)
    inside = live[:, None]
    if W.k % T.block_k != 0:
        inside = inside & (k < W.k)[None, :]
    return tl.load(rows[:, None] + k[None, :], mask=inside, other=0.0)


@triton.jit
def _load_row_scales(scale: tl.tensor, row: tl.tensor, start: tl.tensor, W: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    if Q.group == 0:
        scales = 1.0
    elif Q.static:
        scales = tl.load(scale + row * 0).to(tl.float32)
    else:
        GROUPS: tl.constexpr = (W.k + Q.group - 1) // Q.group
        scales = tl.load(scale + row * GROUPS + tl.minimum(start // Q.group, GROUPS - 1))
    return scales


@triton.jit
def _weight_rows(
    n: tl.tensor, UP: tl.constexpr, FIRST_UP: tl.constexpr, STEP: tl.constexpr, W: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """The row of each output of a block."""
    if T.paired:
        at = tl.arange(0, 2 * T.block_n)
        rows = at % 2 * FIRST_UP + tl.minimum(n + at // 2, W.n - 1) * STEP
    else:
        rows = UP * FIRST_UP + tl.minimum(n + tl.arange(0, T.block_n), W.n - 1) * STEP
    return rows


@triton.jit
def _load_weights(
    w: tl.tensor, expert: tl.tensor, n: tl.tensor, start: tl.tensor, UP: tl.constexpr, W: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """[outputs, step_k]. Rows past the last are not zero; their outputs are dropped."""
    if T.tma and T.paired:
        weights = w.load([expert, n, 0, start]).reshape(2 * T.block_n, T.step_k)
    elif T.tma:
        weights = w.load([expert, UP * W.n + n, start]).reshape(T.block_n, T.step_k)
    else:
        row = _weight_rows(n, UP, W.up_row, W.row_step, W, T)
        k = start + tl.arange(0, T.step_k)
        w += expert.to(tl.int64) * W.stride_e + row.to(tl.int64)[:, None] * W.stride_n + k[None, :] * W.stride_k
        weights = tl.load(w) if W.k % T.block_k == 0 else tl.load(w, mask=(k < W.k)[None, :], other=0.0)
    return weights


@triton.jit
def _accumulate(
    total: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    w_scale: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    start: tl.tensor,
    UP: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    if T.swap:
        left, right = weights, tl.trans(rows)
    else:
        left, right = rows, tl.trans(weights)
    if w_scale is None:
        total = tl.dot(left, right, total)
    else:
        ROW_AXIS: tl.constexpr = 1 if T.swap else 0
        w_scale += expert.to(tl.int64) * W.scale_stride_e + tl.minimum(start, W.k - 1) // W.scale_k * W.scale_stride_k
        if W.scale_n % T.block_n == 0 and (UP + T.paired) * W.scale_up % T.block_n == 0:  # a block has one scale
            scale_row = (UP * W.scale_up + tl.minimum(n, W.n - 1)) // W.scale_n
            scale = tl.load(w_scale + scale_row * W.scale_stride_n).to(tl.float32)
            scales = tl.expand_dims(row_scales * scale, 1 - ROW_AXIS)
            if T.paired:
                scale = tl.load(w_scale + (W.scale_up + n) // W.scale_n * W.scale_stride_n).to(tl.float32)
                is_up = tl.expand_dims(tl.arange(0, 2 * T.block_n) % 2 == 1, ROW_AXIS)
                scales = tl.where(is_up, tl.expand_dims(row_scales * scale, 1 - ROW_AXIS), scales)
        else:
            scale_row = _weight_rows(n, UP, W.scale_up, 1, W, T) // W.scale_n
            scale = tl.load(w_scale + scale_row * W.scale_stride_n).to(tl.float32)
            scales = tl.expand_dims(row_scales, 1 - ROW_AXIS) * tl.expand_dims(scale, ROW_AXIS)
        total += tl.dot(left, right) * scales
    return total


@triton.jit
def _zeros(T: tl.constexpr) -> tl.tensor:
    BLOCK_M: tl.constexpr = T.block_m
    BLOCK_N: tl.constexpr = T.block_n * (1 + T.paired)
    return tl.zeros((BLOCK_N, BLOCK_M) if T.swap else (BLOCK_M, BLOCK_N), tl.float32)


@triton.jit
def _gate_up_tile(
    inputs: tl.tuple,
    tile: tl.tuple,
    TOPK: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    QX: tl.constexpr,
    QH: tl.constexpr,
    A: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = T.block_m
    APART: tl.constexpr = A.is_gated and not T.paired  # up is a product of its own
    x, x_stride, matrix, x_scale, bias, order, h, h_scale = inputs
    w, w_scale, _ = matrix
    expert, first, count, n = tile
    row = first + tl.arange(0, BLOCK_M)
    live = tl.arange(0, BLOCK_M) < count
    token = tl.load(order + row, mask=live, other=0) // TOPK
    x += token.to(tl.int64) * x_stride

    gate, up = _zeros(T), _zeros(T)
    for block in tl.range(0, W.k, T.block_k, num_stages=T.stages):
        for step in tl.static_range(T.block_k // T.step_k):
            k = block + step * T.step_k
            rows = _load_rows(x, live, k, W, T)
            scales = _load_row_scales(x_scale, token, k, W, QX)
            gate_weights = _load_weights(w, expert, n, k, 0, W, T)
            if APART:
                up_weights = _load_weights(w, expert, n, k, 1, W, T)
            gate = _accumulate(gate, rows, scales, gate_weights, w_scale, expert, n, k, 0, W, T)
            if APART:
                up = _accumulate(up, rows, scales, up_weights, w_scale, expert, n, k, 1, W, T)

    if T.paired:
        gate, up = tl.split((tl.trans(gate) if T.swap else gate).reshape(BLOCK_M, T.block_n, 2))
    column = n + tl.arange(0, T.block_n)
    if bias is not None:
        ROW_AXIS: tl.constexpr = 1 if T.swap and not T.paired else 0
        gate += tl.expand_dims(load_bias(bias, expert, column, 0, 1 + A.is_gated, W), ROW_AXIS)
        if A.is_gated:
            up += tl.expand_dims(load_bias(bias, expert, column, 1, 2, W), ROW_AXIS)
    values = activate(gate, up, A)
    if T.swap and not T.paired:
        values = tl.trans(values)
    if QH.static:
        values = scale_statically(values, h_scale, QH)
    elif QH.group > 0:
        GROUPS: tl.constexpr = (W.n + QH.group - 1) // QH.group
        MINE: tl.constexpr = T.block_n // QH.group
        values = tl.where((column < W.n)[None, :], values, 0.0)
        values, scale = scale_to_range(values.reshape(BLOCK_M * MINE, QH.group), QH)
        values = values.reshape(BLOCK_M, T.block_n)
        group = n // QH.group + tl.arange(0, MINE)
        inside = live[:, None] & (group < GROUPS)[None, :]
        tl.store(h_scale + row[:, None] * GROUPS + group[None, :], tl.reshape(scale, (BLOCK_M, MINE)), mask=inside)
    h += row.to(tl.int64)[:, None] * W.n + column[None, :]
    tl.store(h, values.to(h.dtype.element_ty), mask=live[:, None] & (column < W.n)[None, :])


@triton.jit
def _any_gate_up_tile(
    inputs: tl.tuple,
    tile: tl.tuple,
    TOPK: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    QX: tl.constexpr,
    QH: tl.constexpr,
    A: tl.constexpr,
) -> None:
    if W.code != "":
        packed_tiled.gate_up_tile(inputs, tile, TOPK, W, T, A)
    else:
        _gate_up_tile(inputs, tile, TOPK, W, T, QX, QH, A)


@triton.jit(do_not_specialize=["group"])
def gate_up(
    x: tl.tensor,
    x_scale: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_zero: tl.tensor,
    w_overall: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    h: tl.tensor,  # [pairs, intermediate], in expert order
    h_scale: tl.tensor,
    x_stride: tl.tensor,
    group: tl.tensor,
    TOPK: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    TAIL: tl.constexpr,  # the tiling of a tile with so few rows, or None
    QX: tl.constexpr,
    QH: tl.constexpr,
    A: tl.constexpr,
) -> None:
    await_previous(T.overlap)
    admit_next(T.overlap)  # only now, because the next kernels read the sort's tables before they wait
    entry, expert, first, count, block = _find_tile(tiles, group, (W.n_padded + T.block_n - 1) // T.block_n)
    if count > 0:
        inputs = (
            x,
            x_stride,
            (w, w_scale, w_zero),
            x_scale if w_overall is None else w_overall,
            bias,
            order,
            h,
            h_scale,
        )
        tile = (expert, first, count, block * T.block_n)
        if TAIL is not None and count <= TAIL.block_m:
            _any_gate_up_tile(inputs, tile, TOPK, W, TAIL, QX, QH, A)
        else:
            _any_gate_up_tile(inputs, tile, TOPK, W, T, QX, QH, A)
        if T.overlap:
            tl.debug_barrier()
            tl.atomic_add(entry + DONE, 1, sem="release")


@triton.jit
def _down_tile(inputs: tl.tuple, tile: tl.tuple, W: tl.constexpr, T: tl.constexpr, QH: tl.constexpr) -> None:
    BLOCK_M: tl.constexpr = T.block_m
    h, matrix, h_scale, bias, order, y = inputs
    w, w_scale, _ = matrix
    expert, first, count, first_n = tile
    live = tl.arange(0, BLOCK_M) < count
    row = first + tl.minimum(tl.arange(0, BLOCK_M), count - 1)
    h += row.to(tl.int64) * W.k
    y += tl.load(order + row).to(tl.int64) * W.n

    # Flattened, the next block's weights are on their way while this one is written.
    for nth in tl.range(0, T.span // T.block_n, num_stages=T.stages, flatten=True):
        n = first_n + nth * T.block_n
        total = _zeros(T)
        for block in tl.range(0, W.k, T.block_k, num_stages=T.stages):
            for step in tl.static_range(T.block_k // T.step_k):
                k = block + step * T.step_k
                rows = _load_rows(h, live, k, W, T)
                scales = _load_row_scales(h_scale, row, k, W, QH)
                weights = _load_weights(w, expert, n, k, 0, W, T)
                total = _accumulate(total, rows, scales, weights, w_scale, expert, n, k, 0, W, T)
        column = n + tl.arange(0, T.block_n)
        if bias is not None:
            total += tl.expand_dims(load_bias(bias, expert, column, 0, 1, W), 1 if T.swap else 0)
        values = total.to(y.dtype.element_ty)
        if T.swap:
            values = tl.trans(values)
        tl.store(y[:, None] + column[None, :], values, mask=live[:, None] & (column < W.n)[None, :])


@triton.jit
def _any_down_tile(inputs: tl.tuple, tile: tl.tuple, W: tl.constexpr, T: tl.constexpr, QH: tl.constexpr) -> None:
    if W.code != "":
        packed_tiled.down_tile(inputs, tile, W, T)
    else:
        _down_tile(inputs, tile, W, T, QH)


@triton.jit(do_not_specialize=["group", "producers"])
def down(
    h: tl.tensor,
    h_scale: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_zero: tl.tensor,
    w_overall: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    y: tl.tensor,  # [pairs, hidden], in token order
    group: tl.tensor,
    producers: tl.tensor,  # the gate/up programs of one tile
    W: tl.constexpr,
    T: tl.constexpr,
    TAIL: tl.constexpr,
    QH: tl.constexpr,
) -> None:
    admit_next(T.overlap)
    entry, expert, first, count, block = _find_tile(tiles, group, (W.n + T.span - 1) // T.span)
    if count > 0:
        if T.overlap:
            while tl.atomic_add(entry + DONE, 0, sem="acquire") < producers:
                pass
        inputs = (h, (w, w_scale, w_zero), h_scale if w_overall is None else w_overall, bias, order, y)
        tile = (expert, first, count, block * T.span)
        if TAIL is not None and count <= TAIL.block_m:
            _any_down_tile(inputs, tile, W, TAIL, QH)
        else:
            _any_down_tile(inputs, tile, W, T, QH)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        await_previous(T.overlap)  # whoever waits for this kernel takes the one before it for finished too
