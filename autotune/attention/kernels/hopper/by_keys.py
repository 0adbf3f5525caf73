"""The one warp group of a program that decodes few rows. Tiles are [keys or columns, rows], so that none is padded.

The cache is then the left operand, which may lie in registers. So an fp8 cache is widened on its way there, as pairs of
columns (`widening.py`), and no 16-bit copy of it is written. Two such programs share an SM, and fill each other's gaps.
"""

from typing import NamedTuple

from autotune.attention.kernels.hopper import steps
from autotune.attention.kernels.hopper.items import (
    ITEM_FIELDS,
    Results,
    Rings,
    key_tiles,
    query_rows,
    tile_layout,
)
from autotune.attention.kernels.schedule import Item
from autotune.attention.kernels.widening import widen_pairs
from autotune.compat.channels import await_full, mark_empty, receive_item, stage_of
from autotune.compat.gluon import gl, hopper, jit, reinterpret, sums_layout
from autotune.compat.kernel_steps import tanh

_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))


class Operands(NamedTuple):
    """The right operands, in shared memory."""

    queries: gl.tuple  # a tile for each piece; to meet pairs, one for its even columns and one for its odd ones
    weights: gl.shared_memory_descriptor


@jit
def _tile(dtype: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [1, ROWS, COLUMNS], tile_layout(ROWS, COLUMNS, dtype))


@jit
def open_operands(dtype: gl.constexpr, cache: gl.constexpr, HEADS: gl.constexpr, TILING: gl.constexpr) -> Operands:
    HALVES: gl.constexpr = 1 if dtype == cache else 2
    queries = ()  # type: tuple
    for at in gl.static_range(HALVES * len(HEADS.key_pieces)):
        queries = queries + (
            _tile(dtype if HALVES == 1 else gl.float16, TILING.block_m, HEADS.key_pieces[at // HALVES].block // HALVES),
        )
    return Operands(queries, _tile(gl.float16 if cache.is_fp8() else dtype, TILING.block_n, TILING.block_m))


@jit
def _only(tiles: gl.tuple, step: gl.tensor) -> gl.tuple:
    """Returns the one buffer of each, in such a way that no address in it is worked out ahead of the loop."""
    buffers = ()  # type: tuple
    for at in gl.static_range(len(tiles)):
        buffers = buffers + (tiles[at].index(steps.opaque_zero(step)),)
    return buffers


@jit
def _fetch_queries(
    source: gl.tuple, into: gl.tuple, item: Item, HEADS: gl.constexpr, TILING: gl.constexpr
) -> gl.tensor:
    """Returns what each row's scores must be multiplied by.

    Widened keys are fp16. A bf16 query is that too, exactly, once a power of two has brought its row into range.
    """
    row = item.first_row + gl.arange(0, TILING.block_m, gl.SliceLayout(1, _BY_ROW))
    rows, live = query_rows(source, item, row, HEADS)[:, None], (row < item.rows)[:, None]
    tiles, peak = (), gl.zeros([TILING.block_m], gl.float32, gl.SliceLayout(1, _BY_ROW))  # type: tuple, gl.tensor
    for at in gl.static_range(len(HEADS.key_pieces)):
        column = gl.arange(0, HEADS.key_pieces[at].block, gl.SliceLayout(0, _BY_ROW))[None, :]
        inside = live & (column < HEADS.key_pieces[at].width)
        tiles = tiles + (gl.load(rows + (column + HEADS.key_pieces[at].first), mask=inside, other=0.0),)
    if len(into) == len(tiles):
        for at in gl.static_range(len(tiles)):
            into[at].store(tiles[at])
        factor = 1.0
    else:
        for at in gl.static_range(len(tiles)):
            peak = gl.maximum(peak, gl.max(gl.abs(tiles[at].to(gl.float32)), 1))
        exponent = gl.maximum(peak.to(gl.int32, bitcast=True) >> 23, 64) - 14
        stretch = (254 - exponent << 23).to(gl.float32, bitcast=True)[:, None]
        for at in gl.static_range(len(tiles)):
            halves = (tiles[at].to(gl.float32) * stretch).to(gl.float16)
            even, odd = gl.split(halves.reshape([TILING.block_m, into[2 * at].shape[1], 2]))
            into[2 * at].store(even)
            into[2 * at + 1].store(odd)
        factor = (exponent << 23).to(gl.float32, bitcast=True)
        factor = gl.convert_layout(factor, gl.SliceLayout(0, sums_layout(TILING.block_m)))[None, :]
    hopper.fence_async_shared()
    return factor


@jit
def _as_pairs(tiles: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = tiles.shape[0]
    KEYS: gl.constexpr = tiles.shape[1]
    PAIRS: gl.constexpr = tiles.shape[2] // 2
    return reinterpret(tiles, gl.uint16, [STAGES, KEYS, PAIRS], tile_layout(KEYS, PAIRS, gl.uint16))


@jit
def _widened(pairs: gl.shared_memory_descriptor, TILING: gl.constexpr) -> gl.tuple:
    return widen_pairs(pairs.load(gl.DotOperandLayout(0, sums_layout(TILING.block_m), 2)), gl.float16)


@jit
def _scores(keys: gl.tuple, stage: gl.tensor, queries: gl.tuple, TILING: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = sums_layout(TILING.block_m, queries[0].dtype.primitive_bitwidth)
    scores = gl.zeros([TILING.block_n, TILING.block_m], gl.float32, LAYOUT)
    for at in gl.static_range(len(keys)):
        if len(queries) == len(keys):
            right = queries[at].permute((1, 0))
            scores = hopper.warpgroup_mma(keys[at].index(stage), right, scores, use_acc=at > 0, is_async=True)
        else:  # A piece is widened under the products of the one before.
            even, odd = _widened(_as_pairs(keys[at]).index(stage), TILING)
            if at > 0:
                scores = hopper.warpgroup_mma_wait(0, deps=[scores])
            scores = hopper.warpgroup_mma(even, queries[2 * at].permute((1, 0)), scores, use_acc=at > 0, is_async=True)
            scores = hopper.warpgroup_mma(odd, queries[2 * at + 1].permute((1, 0)), scores, is_async=True)
    return gl.convert_layout(hopper.warpgroup_mma_wait(0, deps=[scores]), sums_layout(TILING.block_m), True)


@jit
def _add_values(
    sums: gl.tuple,
    rescale: gl.tensor,
    weights: gl.shared_memory_descriptor,
    values: gl.tuple,
    stage: gl.tensor,
    TILING: gl.constexpr,
) -> gl.tuple:
    added, running = (), ()  # type: tuple, tuple
    for at in gl.static_range(len(values)):
        if len(sums) == len(values):
            left = values[at].index(stage).permute((1, 0))
            running = running + (hopper.warpgroup_mma(left, weights, sums[at] * rescale, is_async=True),)
        else:
            even, odd = _widened(_as_pairs(values[at]).index(stage).permute((1, 0)), TILING)
            if at > 0:
                added = added + hopper.warpgroup_mma_wait(0, deps=running)
            first, second = sums[2 * at] * rescale, sums[2 * at + 1] * rescale
            running = (
                hopper.warpgroup_mma(even, weights, first, is_async=True),
                hopper.warpgroup_mma(odd, weights, second, is_async=True),
            )
    return added + steps.await_sums(running, weights)


@jit
def _zero_sums(HALVES: gl.constexpr, HEADS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    sums = ()  # type: tuple
    for at in gl.static_range(HALVES * len(HEADS.value_pieces)):
        sums = sums + (
            gl.zeros(
                [HEADS.value_pieces[at // HALVES].block // HALVES, TILING.block_m],
                gl.float32,
                sums_layout(TILING.block_m),
            ),
        )
    return sums


@jit
def _store(
    sums: gl.tuple, factor: gl.tensor, item: Item, results: Results, HEADS: gl.constexpr, TILING: gl.constexpr
) -> None:
    for at in gl.static_range(len(HEADS.value_pieces)):
        if len(sums) == len(HEADS.value_pieces):
            values = (sums[at] * factor).permute((1, 0))
        else:
            values = gl.join(sums[2 * at] * factor, sums[2 * at + 1] * factor).permute((1, 0, 2))
            values = values.reshape([TILING.block_m, HEADS.value_pieces[at].block])
        if item.scratch < 0:
            rounded = values.to(results.out.dtype.element_ty)
            steps.store_piece(results.out, rounded, item, 0, False, HEADS.value_pieces[at], HEADS, TILING)
        else:
            steps.store_piece(results.part_out, values, item, 0, True, HEADS.value_pieces[at], HEADS, TILING)


@jit
def _attend(
    rings: Rings,
    operands: Operands,
    sources: gl.tuple,
    received: gl.tuple,
    step: gl.tensor,
    scales: gl.tuple,
    results: Results,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = sums_layout(TILING.block_m)
    item, first_hole = Item(*received[:ITEM_FIELDS]), received[ITEM_FIELDS]
    values = rings.v.tiles[: len(HEADS.value_pieces)]
    row = item.first_row + gl.arange(0, TILING.block_m, gl.SliceLayout(0, LAYOUT))
    row_begin, row_end, clear_begin, clear_end, to_base_2, to_tanh = steps.fixed_terms(item, row, scales, HEADS, TILING)
    query_factor = _fetch_queries(sources[0], _only(operands.queries, step), item, HEADS, TILING)
    sums = _zero_sums(2 if values[0].dtype.is_fp8() else 1, HEADS, TILING)
    row_max = gl.full([TILING.block_m], -float("inf"), gl.float32, gl.SliceLayout(0, LAYOUT))
    # Keys lie across warps, so the weights are added up in place, and across the tile only at the end.
    row_sum = gl.zeros([TILING.block_n, TILING.block_m], gl.float32, LAYOUT)
    origin, tiles = key_tiles(item, TILING)
    for tile in range(tiles):
        start = origin + tile * TILING.block_n
        key = start + gl.arange(0, TILING.block_n, gl.SliceLayout(1, LAYOUT))
        await_full(rings.k.channel, step + tile)
        queries, shared_weights = _only(operands.queries, step + tile), operands.weights.index(0)
        scores = _scores(rings.k.tiles, stage_of(rings.k.channel, step + tile), queries, TILING) * query_factor
        if not HEADS.values_in_keys:
            mark_empty(rings.k.channel, step + tile)
        if TILING.capped:
            scores = tanh(scores * to_tanh)
        if (start < clear_begin) | (start + TILING.block_n > clear_end):
            is_seen = (key[:, None] >= row_begin[None, :]) & (key[:, None] < row_end[None, :])
            scores = gl.where(is_seen, scores, -float("inf"))
        if HEADS.sparse and start + TILING.block_n > first_hole:
            scores = gl.where(steps.chosen_keys(sources[1], item, key)[:, None], scores, -float("inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 0) * to_base_2)
        shift = gl.where(new_max == -float("inf"), 0.0, new_max)
        weights, rescale = gl.exp2(scores * to_base_2 - shift[None, :]), gl.exp2(row_max - shift)[None, :]
        row_max, row_sum = new_max, row_sum * rescale + weights
        shared_weights.store(weights.to(shared_weights.dtype))
        hopper.fence_async_shared()
        if not HEADS.values_in_keys:
            await_full(rings.v.channel, step + tile)
        sums = _add_values(sums, rescale, shared_weights, values, stage_of(rings.v.channel, step + tile), TILING)
        mark_empty(rings.v.channel, step + tile)
    factor = steps.end_softmax(item, 0, (row_max, row_sum.permute((1, 0))), results, HEADS, TILING)
    _store(sums, factor[None, :], item, results, HEADS, TILING)


@jit
def take_keys(
    rings: Rings,
    operands: Operands,
    sources: gl.tuple,
    scales: gl.tuple,
    results: Results,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    received = receive_item(rings.items, done, ITEM_FIELDS + 1)  # and the first hole in a sparse table
    while Item(*received[:ITEM_FIELDS]).request >= 0:
        _attend(rings, operands, sources, received, step, scales, results, HEADS, TILING)
        _origin, tiles = key_tiles(Item(*received[:ITEM_FIELDS]), TILING)
        done, step = done + 1, step + tiles
        received = receive_item(rings.items, done, ITEM_FIELDS + 1)
