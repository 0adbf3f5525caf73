"""The two grouped GEMMs. A program takes one tile (up to `block_m` rows of one expert) and a block of outputs.

Under dependent launch the down GEMM does not wait for the whole gate/up GEMM, only for its own tile. It starts
once every gate/up program is running, so the wait cannot deadlock, and memory stays busy through their last wave.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.moe.kernels import packed_tiled
from autotune.moe.kernels.routing import DONE, EXPERT, FIRST, ROWS, TILE_FIELDS
from autotune.moe.kernels.steps import activate, gate_and_up, load_bias, scale_statically, scale_to_range, weight_row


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
    paired: bool  # one product serves gate and up: each gate row is followed by its up row, or they take turns as in w1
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
def _load_rows(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, MATRIX: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    k = start + tl.arange(0, TILING.step_k)
    inside = live[:, None]
    if MATRIX.k % TILING.block_k != 0:
        inside = inside & (k < MATRIX.k)[None, :]
    return tl.load(rows[:, None] + k[None, :], mask=inside, other=0.0)


@triton.jit
def _load_row_scales(
    scale: tl.tensor, row: tl.tensor, start: tl.tensor, MATRIX: tl.constexpr, QUANT: tl.constexpr
) -> tl.tensor:
    if QUANT.group == 0:
        scales = 1.0
    elif QUANT.static:
        scales = tl.load(scale + row * 0).to(tl.float32)
    else:
        GROUPS: tl.constexpr = (MATRIX.k + QUANT.group - 1) // QUANT.group
        scales = tl.load(scale + row * GROUPS + tl.minimum(start // QUANT.group, GROUPS - 1))
    return scales


@triton.jit
def _weight_rows(
    n: tl.tensor,
    UP: tl.constexpr,
    FIRST_UP: tl.constexpr,
    STEP: tl.constexpr,
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns the row of each output of a block."""
    if TILING.paired:
        at = tl.arange(0, 2 * TILING.block_n)
        rows = at % 2 * FIRST_UP + tl.minimum(n + at // 2, MATRIX.n - 1) * STEP
    else:
        rows = UP * FIRST_UP + tl.minimum(n + tl.arange(0, TILING.block_n), MATRIX.n - 1) * STEP
    return rows


@triton.jit
def _load_weights(
    w: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    start: tl.tensor,
    UP: tl.constexpr,
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, step_k]. Rows past the last are not zero; their outputs are dropped."""
    if TILING.tma and MATRIX.turn > 0:  # The descriptor has [all experts' turns, up's and gate's rows, k].
        corner = [(expert * MATRIX.n + n) // MATRIX.turn, 0 if TILING.paired else (1 - UP) * MATRIX.turn, start]
        weights = w.load(corner).reshape((1 + TILING.paired) * TILING.block_n, TILING.step_k)
    elif TILING.tma and TILING.paired:
        weights = w.load([expert, n, 0, start]).reshape(2 * TILING.block_n, TILING.step_k)
    elif TILING.tma:
        weights = w.load([expert, UP * MATRIX.n + n, start]).reshape(TILING.block_n, TILING.step_k)
    else:
        if MATRIX.turn == 0:
            row = _weight_rows(n, UP, MATRIX.up_row, MATRIX.row_step, MATRIX, TILING)
        elif TILING.paired:
            row = tl.minimum(2 * n + tl.arange(0, 2 * TILING.block_n), 2 * MATRIX.n - 1)
        else:
            row = weight_row(tl.minimum(n + tl.arange(0, TILING.block_n), MATRIX.n - 1), UP, MATRIX)
        k = start + tl.arange(0, TILING.step_k)
        w += (
            expert.to(tl.int64) * MATRIX.stride_e
            + row.to(tl.int64)[:, None] * MATRIX.stride_n
            + k[None, :] * MATRIX.stride_k
        )
        weights = tl.load(w) if MATRIX.k % TILING.block_k == 0 else tl.load(w, mask=(k < MATRIX.k)[None, :], other=0.0)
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
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    if TILING.swap:
        left, right = weights, tl.trans(rows)
    else:
        left, right = rows, tl.trans(weights)
    if w_scale is None:
        total = tl.dot(left, right, total)
    else:
        ROW_AXIS: tl.constexpr = 1 if TILING.swap else 0
        w_scale += (
            expert.to(tl.int64) * MATRIX.scale_stride_e
            + tl.minimum(start, MATRIX.k - 1) // MATRIX.scale_k * MATRIX.scale_stride_k
        )
        if (
            MATRIX.scale_n % TILING.block_n == 0 and (UP + TILING.paired) * MATRIX.scale_up % TILING.block_n == 0
        ):  # a block has one scale
            scale_row = (UP * MATRIX.scale_up + tl.minimum(n, MATRIX.n - 1)) // MATRIX.scale_n
            scale = tl.load(w_scale + scale_row * MATRIX.scale_stride_n).to(tl.float32)
            scales = tl.expand_dims(row_scales * scale, 1 - ROW_AXIS)
            if TILING.paired:
                scale = tl.load(w_scale + (MATRIX.scale_up + n) // MATRIX.scale_n * MATRIX.scale_stride_n).to(
                    tl.float32
                )
                is_up = tl.expand_dims(tl.arange(0, 2 * TILING.block_n) % 2 == 1, ROW_AXIS)
                scales = tl.where(is_up, tl.expand_dims(row_scales * scale, 1 - ROW_AXIS), scales)
        else:
            scale_row = _weight_rows(n, UP, MATRIX.scale_up, 1, MATRIX, TILING) // MATRIX.scale_n
            scale = tl.load(w_scale + scale_row * MATRIX.scale_stride_n).to(tl.float32)
            scales = tl.expand_dims(row_scales, 1 - ROW_AXIS) * tl.expand_dims(scale, ROW_AXIS)
        total += tl.dot(left, right) * scales
    return total


@triton.jit
def _zeros(TILING: tl.constexpr) -> tl.tensor:
    BLOCK_M: tl.constexpr = TILING.block_m
    BLOCK_N: tl.constexpr = TILING.block_n * (1 + TILING.paired)
    return tl.zeros((BLOCK_N, BLOCK_M) if TILING.swap else (BLOCK_M, BLOCK_N), tl.float32)


@triton.jit
def _gate_up_tile(
    inputs: tl.tuple,
    tile: tl.tuple,
    TOPK: tl.constexpr,
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
    X_QUANT: tl.constexpr,
    H_QUANT: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = TILING.block_m
    APART: tl.constexpr = ACT.is_gated and not TILING.paired  # up is a product of its own
    x, x_scale, x_stride, matrix, _overall, bias, order, h, h_scale = inputs
    w, w_scale, _ = matrix
    expert, first, count, n = tile
    row = first + tl.arange(0, BLOCK_M)
    live = tl.arange(0, BLOCK_M) < count
    token = tl.load(order + row, mask=live, other=0) // TOPK
    x += token.to(tl.int64) * x_stride

    gate, up = _zeros(TILING), _zeros(TILING)
    for block in tl.range(0, MATRIX.k, TILING.block_k, num_stages=TILING.stages):
        for step in tl.static_range(TILING.block_k // TILING.step_k):
            k = block + step * TILING.step_k
            rows = _load_rows(x, live, k, MATRIX, TILING)
            scales = _load_row_scales(x_scale, token, k, MATRIX, X_QUANT)
            gate_weights = _load_weights(w, expert, n, k, 0, MATRIX, TILING)
            if APART:
                up_weights = _load_weights(w, expert, n, k, 1, MATRIX, TILING)
            gate = _accumulate(gate, rows, scales, gate_weights, w_scale, expert, n, k, 0, MATRIX, TILING)
            if APART:
                up = _accumulate(up, rows, scales, up_weights, w_scale, expert, n, k, 1, MATRIX, TILING)

    if TILING.paired and MATRIX.turn > 0:
        gate, up = gate_and_up(tl.trans(gate) if TILING.swap else gate, MATRIX.turn)
    elif TILING.paired:
        gate, up = tl.split((tl.trans(gate) if TILING.swap else gate).reshape(BLOCK_M, TILING.block_n, 2))
    column = n + tl.arange(0, TILING.block_n)
    if bias is not None:
        ROW_AXIS: tl.constexpr = 1 if TILING.swap and not TILING.paired else 0
        gate += tl.expand_dims(load_bias(bias, expert, column, 0, 1 + ACT.is_gated, MATRIX), ROW_AXIS)
        if ACT.is_gated:
            up += tl.expand_dims(load_bias(bias, expert, column, 1, 2, MATRIX), ROW_AXIS)
    values = activate(gate, up, ACT)
    if TILING.swap and not TILING.paired:
        values = tl.trans(values)
    if H_QUANT.static:
        values = scale_statically(values, h_scale, H_QUANT)
    elif H_QUANT.group > 0:
        GROUPS: tl.constexpr = (MATRIX.n + H_QUANT.group - 1) // H_QUANT.group
        MINE: tl.constexpr = TILING.block_n // H_QUANT.group
        values = tl.where((column < MATRIX.n)[None, :], values, 0.0)
        values, scale = scale_to_range(values.reshape(BLOCK_M * MINE, H_QUANT.group), H_QUANT)
        values = values.reshape(BLOCK_M, TILING.block_n)
        group = n // H_QUANT.group + tl.arange(0, MINE)
        inside = live[:, None] & (group < GROUPS)[None, :]
        tl.store(h_scale + row[:, None] * GROUPS + group[None, :], tl.reshape(scale, (BLOCK_M, MINE)), mask=inside)
    h += row.to(tl.int64)[:, None] * MATRIX.n + column[None, :]
    tl.store(h, values.to(h.dtype.element_ty), mask=live[:, None] & (column < MATRIX.n)[None, :])


@triton.jit
def _any_gate_up_tile(
    inputs: tl.tuple,
    tile: tl.tuple,
    TOPK: tl.constexpr,
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
    X_QUANT: tl.constexpr,
    H_QUANT: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    if MATRIX.code != "":
        packed_tiled.gate_up_tile(inputs, tile, TOPK, MATRIX, TILING, ACT)
    else:
        _gate_up_tile(inputs, tile, TOPK, MATRIX, TILING, X_QUANT, H_QUANT, ACT)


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
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
    TAIL: tl.constexpr,  # the tiling of a tile with so few rows, or None
    X_QUANT: tl.constexpr,
    H_QUANT: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    pdl_wait(TILING.overlap)
    pdl_launch_dependents(TILING.overlap)  # only now, because the next kernels read the sort's tables before they wait
    entry, expert, first, count, block = _find_tile(
        tiles, group, (MATRIX.n_padded + TILING.block_n - 1) // TILING.block_n
    )
    if count > 0:
        inputs = (x, x_scale, x_stride, (w, w_scale, w_zero), w_overall, bias, order, h, h_scale)
        tile = (expert, first, count, block * TILING.block_n)
        if TAIL is not None and count <= TAIL.block_m:
            _any_gate_up_tile(inputs, tile, TOPK, MATRIX, TAIL, X_QUANT, H_QUANT, ACT)
        else:
            _any_gate_up_tile(inputs, tile, TOPK, MATRIX, TILING, X_QUANT, H_QUANT, ACT)
        if TILING.overlap:
            tl.debug_barrier()
            tl.atomic_add(entry + DONE, 1, sem="release")


@triton.jit
def _down_tile(
    inputs: tl.tuple, tile: tl.tuple, MATRIX: tl.constexpr, TILING: tl.constexpr, H_QUANT: tl.constexpr
) -> None:
    BLOCK_M: tl.constexpr = TILING.block_m
    h, h_scale, matrix, _overall, bias, order, y = inputs
    w, w_scale, _ = matrix
    expert, first, count, first_n = tile
    live = tl.arange(0, BLOCK_M) < count
    row = first + tl.minimum(tl.arange(0, BLOCK_M), count - 1)
    h += row.to(tl.int64) * MATRIX.k
    y += tl.load(order + row).to(tl.int64) * MATRIX.n

    # Flattened, the next block's weights are on their way while this one is written.
    for nth in tl.range(0, TILING.span // TILING.block_n, num_stages=TILING.stages, flatten=True):
        n = first_n + nth * TILING.block_n
        total = _zeros(TILING)
        for block in tl.range(0, MATRIX.k, TILING.block_k, num_stages=TILING.stages):
            for step in tl.static_range(TILING.block_k // TILING.step_k):
                k = block + step * TILING.step_k
                rows = _load_rows(h, live, k, MATRIX, TILING)
                scales = _load_row_scales(h_scale, row, k, MATRIX, H_QUANT)
                weights = _load_weights(w, expert, n, k, 0, MATRIX, TILING)
                total = _accumulate(total, rows, scales, weights, w_scale, expert, n, k, 0, MATRIX, TILING)
        column = n + tl.arange(0, TILING.block_n)
        if bias is not None:
            total += tl.expand_dims(load_bias(bias, expert, column, 0, 1, MATRIX), 1 if TILING.swap else 0)
        values = total.to(y.dtype.element_ty)
        if TILING.swap:
            values = tl.trans(values)
        tl.store(y[:, None] + column[None, :], values, mask=live[:, None] & (column < MATRIX.n)[None, :])


@triton.jit
def _any_down_tile(
    inputs: tl.tuple, tile: tl.tuple, MATRIX: tl.constexpr, TILING: tl.constexpr, H_QUANT: tl.constexpr
) -> None:
    if MATRIX.code != "":
        packed_tiled.down_tile(inputs, tile, MATRIX, TILING)
    else:
        _down_tile(inputs, tile, MATRIX, TILING, H_QUANT)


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
    MATRIX: tl.constexpr,
    TILING: tl.constexpr,
    TAIL: tl.constexpr,
    H_QUANT: tl.constexpr,
) -> None:
    pdl_launch_dependents(TILING.overlap)
    entry, expert, first, count, block = _find_tile(tiles, group, (MATRIX.n + TILING.span - 1) // TILING.span)
    if count > 0:
        if MATRIX.code != "" and h_scale is not None:  # A launch between the two GEMMs rounds the rows.
            pdl_wait(TILING.overlap)
        elif TILING.overlap:
            while tl.atomic_add(entry + DONE, 0, sem="acquire") < producers:
                pass
        inputs = (h, h_scale, (w, w_scale, w_zero), w_overall, bias, order, y)
        tile = (expert, first, count, block * TILING.span)
        if TAIL is not None and count <= TAIL.block_m:
            _any_down_tile(inputs, tile, MATRIX, TAIL, H_QUANT)
        else:
            _any_down_tile(inputs, tile, MATRIX, TILING, H_QUANT)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        pdl_wait(TILING.overlap)  # whoever waits for this kernel takes the one before it for finished too
