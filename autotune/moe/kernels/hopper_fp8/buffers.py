"""What the loader and the groups that multiply share: the buffers, and which outputs a set of weights makes."""

from typing import NamedTuple

from autotune.compat.channels import GROUP_ROWS, PLAIN, THREADS, open_channel
from autotune.compat.gluon import buffer_layout, gl, jit
from autotune.moe.config import HopperFp8Config
from autotune.moe.packing import STEP, word_span

STEP_K = gl.constexpr(STEP)
SETS = gl.constexpr(4)
UNIT = gl.constexpr(HopperFp8Config.row_unit)
FIRST_ROWS = gl.constexpr(HopperFp8Config.block_m - UNIT.value)  # A buffer's sides are powers of two, so there are two.
NOTED_ROWS = gl.constexpr(2 * FIRST_ROWS.value)
_STAGES = gl.constexpr(HopperFp8Config.stages)
_ROWS = gl.constexpr(buffer_layout(8))
_WEIGHTS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Ring(NamedTuple):
    """What goes with each step. A stage has a buffer of codes, and one of each table, for each set."""

    channel: gl.tuple
    rows: gl.tuple  # the first 128, and the others
    codes: gl.shared_memory_descriptor
    tables: gl.tuple  # the scales, and the zero points if there are any


class Notes(NamedTuple):
    """What goes with each item, for each of its rows."""

    channel: gl.tuple
    scales: gl.shared_memory_descriptor
    pairs: gl.shared_memory_descriptor


@jit
def _table_buffer(table: gl.tensor, MATRIX: gl.constexpr) -> gl.shared_memory_descriptor:
    BITS: gl.constexpr = table.dtype.element_ty.primitive_bitwidth
    ENTRIES: gl.constexpr = STEP_K // word_span(BITS, MATRIX.scale_k) * 32 // BITS
    return gl.allocate_shared_memory(table.dtype.element_ty, [_STAGES * SETS, GROUP_ROWS, ENTRIES], _WEIGHTS)


@jit
def open_ring(tables: gl.tuple, MATRIX: gl.constexpr) -> Ring:
    rows = (
        gl.allocate_shared_memory(gl.float8e4nv, [_STAGES, FIRST_ROWS, STEP_K], _ROWS),
        gl.allocate_shared_memory(gl.float8e4nv, [_STAGES, UNIT, STEP_K], _ROWS),
    )
    codes = gl.allocate_shared_memory(gl.uint8, [_STAGES * SETS, GROUP_ROWS, STEP_K // 2], _WEIGHTS)
    buffers = ()  # type: tuple
    for at in gl.static_range(len(tables)):
        buffers = buffers + (_table_buffer(tables[at], MATRIX),)
    return Ring(open_channel(_STAGES, THREADS, 2), rows, codes, buffers)


@jit
def open_notes() -> Notes:
    scales = gl.allocate_shared_memory(gl.float32, [_STAGES, NOTED_ROWS], PLAIN)
    return Notes(
        open_channel(_STAGES, THREADS, 2), scales, gl.allocate_shared_memory(gl.int32, [_STAGES, NOTED_ROWS], PLAIN)
    )


@jit
def first_output(block: gl.tensor, SET: gl.constexpr, PARTS: gl.constexpr) -> gl.tensor:
    """With two PARTS, the even sets are gate's and the odd ones up's."""
    return (block * (SETS // PARTS) + SET // PARTS) * GROUP_ROWS
