"""A warp group that takes 64 rows of a tile. Its softmax of one tile of keys runs under the sums of the one before."""

from autotune.attention.kernels.hopper import steps
from autotune.attention.kernels.hopper.items import ITEM_FIELDS, Results, Rings, key_tiles
from autotune.attention.kernels.schedule import Item
from autotune.compat.channels import GROUP_ROWS, await_full, mark_empty, receive_item, stage_of
from autotune.compat.gluon import gl, jit, pack_pairs, unpack_pairs


@jit
def _attend(
    rings: Rings,
    item: Item,
    done: gl.tensor,
    step: gl.tensor,
    scales: gl.tuple,
    results: Results,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    q_channel, q_tiles = rings.q
    k_channel, keys = rings.k
    v_channel, values = rings.v
    origin, tiles = key_tiles(item, TILING)
    fixed, state = steps.begin_softmax(item, GROUP, scales, HEADS, TILING)
    await_full(q_channel, done)
    queries = steps.own_queries(q_tiles, GROUP, TILING)
    if TILING.holds_queries:
        mark_empty(q_channel, done)
    await_full(k_channel, step)
    scores = steps.await_scores(steps.start_scores(queries, keys, stage_of(k_channel, step), TILING), 0, TILING)
    mark_empty(k_channel, step)
    weights, rescale, state = steps.softmax(scores, origin, fixed, state, TILING)
    pairs, sums = pack_pairs(weights, values[0]), steps.zero_sums(values)
    for tile in range(1, tiles):
        left = steps.as_operand(unpack_pairs(pairs, values[0]), values[0])
        await_full(k_channel, step + 1)
        if not TILING.holds_queries:
            queries = steps.own_queries(q_tiles, GROUP + steps.opaque_zero(step), TILING)
        coming = steps.start_scores(queries, keys, stage_of(k_channel, step + 1), TILING)
        if TILING.rescale_late:
            sums = steps.scaled(sums, rescale)
        await_full(v_channel, step)
        started = steps.start_sums(left, values, stage_of(v_channel, step), sums, True)
        scores = steps.await_scores(coming, len(values), TILING)
        mark_empty(k_channel, step + 1)
        weights, rescale, state = steps.softmax(scores, origin + tile * TILING.block_n, fixed, state, TILING)
        await_full(v_channel, step)  # it is full, but this keeps ptxas from moving the next wait above the softmax
        sums = steps.await_sums(started, left)
        mark_empty(v_channel, step)
        pairs = pack_pairs(weights, values[0])
        if not TILING.rescale_late:
            sums = steps.scaled(sums, rescale)
        step += 1
    if not TILING.holds_queries:
        mark_empty(q_channel, done)
    if TILING.rescale_late:
        sums = steps.scaled(sums, rescale)
    left = steps.as_operand(unpack_pairs(pairs, values[0]), values[0])
    await_full(v_channel, step)
    sums = steps.await_sums(steps.start_sums(left, values, stage_of(v_channel, step), sums, True), left)
    mark_empty(v_channel, step)
    factor = steps.end_softmax(item, GROUP, state, results, HEADS, TILING)
    steps.store_sums(item, GROUP, steps.scaled(sums, factor), 0, results, HEADS, TILING)


@jit
def _pass_on(channel: gl.tuple, step: gl.tensor) -> None:
    await_full(channel, step)
    mark_empty(channel, step)


@jit
def _sit_out(rings: Rings, tiles: gl.tensor, done: gl.tensor, step: gl.tensor) -> None:
    """Passes over an item that has no rows for this group, such as a decode step."""
    _pass_on(rings.q.channel, done)
    for tile in range(tiles):
        _pass_on(rings.k.channel, step + tile)
        _pass_on(rings.v.channel, step + tile)


@jit
def take_rows(
    rings: Rings, scales: gl.tuple, results: Results, GROUP: gl.constexpr, HEADS: gl.constexpr, TILING: gl.constexpr
) -> None:
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    item = Item(*receive_item(rings.items, done, ITEM_FIELDS))
    while item.request >= 0:
        _origin, tiles = key_tiles(item, TILING)
        if GROUP > 0 and item.first_row + GROUP * GROUP_ROWS >= item.rows:
            _sit_out(rings, tiles, done, step)
        else:
            _attend(rings, item, done, step, scales, results, GROUP, HEADS, TILING)
        done, step = done + 1, step + tiles
        item = Item(*receive_item(rings.items, done, ITEM_FIELDS))
