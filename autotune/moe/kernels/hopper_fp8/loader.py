"""The warp group that fills shared memory, by `cp.async`."""

from autotune.compat.channels import GROUP_ROWS, ONE_EACH, await_empty, mark_full_once_copied, send_item, stage_of
from autotune.compat.gluon import async_load, constexpr_function, gl, jit, pinned
from autotune.moe.kernels.hopper_fp8.buffers import (
    FIRST_ROWS,
    NOTED_ROWS,
    SETS,
    STEP_K,
    UNIT,
    Notes,
    Ring,
    first_output,
)
from autotune.moe.kernels.hopper_items import Item, find_item, input_rows, item_count, take_number
from autotune.moe.kernels.unpack import SCALE_ROWS, step_offset
from autotune.moe.packing import word_span


@constexpr_function
def _layout(columns: int, each: int) -> gl.BlockedLayout:
    """A thread copies `each` columns of a row at once."""
    across = columns // each
    return gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])


@jit
def _load_rows(into: gl.shared_memory_descriptor, x: gl.tensor, row: gl.tensor, MATRIX: gl.constexpr) -> None:
    own = pinned(row)[
        :, None
    ]  # Else the compiler keeps an address for each row, for which there are too few registers.
    column = gl.arange(0, STEP_K, gl.SliceLayout(0, _layout(STEP_K, 16)))[None, :]
    async_load(into, x + column + own.to(gl.int64) * MATRIX.k_padded, own >= 0)


@jit
def _load_codes(
    into: gl.shared_memory_descriptor,
    w: gl.tensor,
    first_n: gl.tensor,
    start: gl.tensor,
    PART: gl.constexpr,
    MATRIX: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = _layout(STEP_K // 2, 16)
    row = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    byte = gl.arange(0, STEP_K // 2, gl.SliceLayout(0, LAYOUT))[None, :]
    # A set begins a band, so the rows of all sets lie at the same distances from their first.
    w += (first_n * MATRIX.row_step + PART * MATRIX.up_row).to(gl.uint32).to(gl.int64) // MATRIX.band * MATRIX.stride_n
    inside = (row < MATRIX.n - first_n) & (byte < (MATRIX.k - start) // 32 * 16)
    async_load(into, w + (step_offset(0, row, start, MATRIX) + byte), inside)


@jit
def _load_table(
    into: gl.shared_memory_descriptor,
    table: gl.tensor,
    expert: gl.tensor,
    first_n: gl.tensor,
    start: gl.tensor,
    PART: gl.constexpr,
    MATRIX: gl.constexpr,
) -> None:
    """`unpack.load_words` describes a table."""
    EACH: gl.constexpr = 32 // into.dtype.primitive_bitwidth  # entries in a word
    SPAN: gl.constexpr = word_span(into.dtype.primitive_bitwidth, MATRIX.scale_k)
    WORDS: gl.constexpr = (MATRIX.k + SPAN - 1) // SPAN
    LAYOUT: gl.constexpr = _layout(into.shape[1], EACH)
    row = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    entry = gl.arange(0, into.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    first = (expert.to(gl.int64) * MATRIX.rows + PART * MATRIX.n + first_n) * WORDS + start // SPAN * SCALE_ROWS
    within = (row // SCALE_ROWS * WORDS + entry // EACH) * SCALE_ROWS + row % SCALE_ROWS
    inside = (row < MATRIX.n - first_n) & (entry // EACH < WORDS - start // SPAN)
    async_load(into, table + first * EACH + (within * EACH + entry % EACH), inside)


@jit
def _load_notes(
    notes: Notes, done: gl.tensor, x_scale: gl.tensor, order: gl.tensor, item: Item, GEMM: gl.constexpr
) -> None:
    at = gl.arange(0, NOTED_ROWS, ONE_EACH)
    row = input_rows(order, item, at, GEMM)
    await_empty(notes.channel, done)
    stage = stage_of(notes.channel, done)
    async_load(notes.scales.index(stage), x_scale + row, row >= 0)
    if not GEMM.is_up:
        async_load(notes.pairs.index(stage), order + row, row >= 0)
    mark_full_once_copied(notes.channel, done)


@jit
def _load_steps(
    sources: gl.tuple,
    ring: Ring,
    step: gl.tensor,
    item: Item,
    PARTS: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    x, order, w, tables = sources
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _layout(STEP_K, 16))
    first_rows = input_rows(order, item, gl.arange(0, FIRST_ROWS, BY_ROW), GEMM)
    last_rows = input_rows(order, item, gl.arange(0, UNIT, BY_ROW) + FIRST_ROWS, GEMM)
    w += item.expert.to(gl.int64) * MATRIX.stride_e
    for nth in range(MATRIX.k_padded // STEP_K):
        await_empty(ring.channel, step + nth)
        stage, start, block = pinned(stage_of(ring.channel, step + nth)), pinned(nth) * STEP_K, pinned(item.block)
        for SET in gl.static_range(SETS):
            first_n, place = first_output(block, SET, PARTS), stage * SETS + SET
            _load_codes(ring.codes.index(place), w, first_n, start, SET % PARTS, MATRIX)
            for at in gl.static_range(len(tables)):
                _load_table(ring.tables[at].index(place), tables[at], item.expert, first_n, start, SET % PARTS, MATRIX)
        _load_rows(ring.rows[0].index(stage), x + start, first_rows, MATRIX)
        if item.rows > FIRST_ROWS:
            _load_rows(ring.rows[1].index(stage), x + start, last_rows, MATRIX)
        mark_full_once_copied(ring.channel, step + nth)


@jit
def load_items(
    sources: gl.tuple,
    x_scale: gl.tensor,
    buffers: gl.tuple,
    tiles: gl.tensor,
    group: gl.tensor,
    PARTS: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    items, ring, notes = buffers
    tile_count, number, done = gl.load(tiles), gl.program_id(0), gl.to_tensor(0)
    while number < item_count(tile_count, group, GEMM):
        item = find_item(tiles, tile_count, number, group, GEMM)
        number = take_number(tiles, GEMM)  # Already now, so that it waits together with the item's own loads.
        if item.rows > 0:
            send_item(items, done, item)
            _load_steps(sources, ring, done * (MATRIX.k_padded // STEP_K), item, PARTS, MATRIX, GEMM)
            _load_notes(notes, done, x_scale, sources[1], item, GEMM)
            done += 1
    send_item(items, done, (-1,))
