"""Rounds the rows that meet 4-bit weights to fp8, with one scale for each row.

A GEMM can then add a whole row up on the tensor cores, and apply the scale at its end.
"""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.moe.kernels.routing import FIRST, ROWS, TILE_FIELDS
from autotune.moe.kernels.unpack import interlace_bytes

ELEMENTS = 4096  # of a program's tile
_LARGEST = tl.constexpr(448.0)


@triton.jit
def _load(rows: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + column, mask=live[:, None] & (column < WIDTH), other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def round_rows(
    x: tl.tensor,
    rounded: tl.tensor,  # [rows, PADDED], in the order of `interlace_bytes`
    scales: tl.tensor,
    tiles: tl.tensor,  # the sort's, if only the rows of its tiles were written
    count: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if tiles is not None:  # They were complete before the launch before this one let it start.
        last = tl.load(tiles)
        entry = tiles + last * TILE_FIELDS
        count = tl.where(last > 0, tl.load(entry + FIRST) + tl.load(entry + ROWS), 0)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows, live = x + row * x_stride, row < count
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    peak = tl.full((BLOCK_M,), 1e-20, tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        peak = tl.maximum(peak, tl.max(tl.abs(_load(rows, live, start, WIDTH, BLOCK)), 1))
    stretch = tl.div_rn(tl.full(peak.shape, _LARGEST, tl.float32), peak)
    for start in tl.static_range(0, WIDTH, BLOCK):
        values = (_load(rows, live, start, WIDTH, BLOCK) * stretch[:, None]).to(rounded.dtype.element_ty)
        column = start + tl.arange(0, BLOCK)[None, :]
        inside = live[:, None] & (column < PADDED)
        tl.store(rounded + row[:, None] * PADDED + column, interlace_bytes(values), mask=inside)
    tl.store(scales + row, peak * (1.0 / _LARGEST), mask=live)
