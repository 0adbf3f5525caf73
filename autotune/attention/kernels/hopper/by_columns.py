"""Two warp groups that share 64 rows, since the sums of a whole latent would not fit the registers of one.

The first also makes the weights. It hands them to the second through shared memory, with the factor for the sums.
"""

from autotune.attention.kernels.hopper import steps
from autotune.attention.kernels.hopper.items import ITEM_FIELDS, Cache, Results, Rings, key_tiles
from autotune.attention.kernels.schedule import Item
from autotune.compat.channels import await_empty, await_full, mark_empty, mark_full, receive_item, stage_of
from autotune.compat.gluon import gl, hopper, jit, sums_layout


@jit
def take_first_columns(
    rings: Rings,
    handed: gl.tuple,
    source: Cache,
    scales: gl.tuple,
    results: Results,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    items = rings.items
    q_channel, queries = rings.q
    k_channel, keys = rings.k
    v_channel, values = rings.v.channel, rings.v.tiles[: len(HEADS.value_pieces) // 2]
    channel, shared_weights, shared_factor = handed
    done, step = gl.to_tensor(0), gl.to_tensor(0)  # an item has one more hand-over than tiles, hence their sum below
    received = receive_item(items, done, ITEM_FIELDS + 1)  # and the first hole in a sparse table
    while Item(*received[:ITEM_FIELDS]).request >= 0:
        item = Item(*received[:ITEM_FIELDS])
        origin, tiles = key_tiles(item, TILING)
        fixed, state = steps.begin_softmax(item, 0, scales, HEADS, TILING)
        sums = steps.zero_sums(values)
        await_full(q_channel, done)
        for tile in range(tiles):
            start = origin + tile * TILING.block_n
            await_full(k_channel, step)
            rows = steps.own_queries(queries, steps.opaque_zero(step), TILING)
            scores = steps.await_scores(steps.start_scores(rows, keys, stage_of(k_channel, step), TILING), 0, TILING)
            if TILING.values_apart:
                mark_empty(k_channel, step)
            if HEADS.sparse and start + TILING.block_n > received[ITEM_FIELDS]:
                at = start + gl.arange(0, TILING.block_n, gl.SliceLayout(0, sums_layout(TILING.block_n)))
                scores = gl.where(steps.chosen_keys(source, item, at)[None, :], scores, -float("inf"))
            weights, rescale, state = steps.softmax(scores, start, fixed, state, TILING)
            await_empty(channel, step + done)
            shared_weights.store(weights.to(shared_weights.dtype))
            shared_factor.store(rescale)
            hopper.fence_async_shared()
            mark_full(channel, step + done)
            left = steps.as_operand(weights, values[0])
            sums = steps.scaled(sums, rescale)
            if TILING.values_apart:
                await_full(v_channel, step)
            sums = steps.await_sums(steps.start_sums(left, values, stage_of(v_channel, step), sums, True), left)
            mark_empty(v_channel, step)
            step += 1
        mark_empty(q_channel, done)
        factor = steps.end_softmax(item, 0, state, results, HEADS, TILING)
        await_empty(channel, step + done)
        shared_factor.store(factor)
        mark_full(channel, step + done)
        steps.store_sums(item, 0, steps.scaled(sums, factor), 0, results, HEADS, TILING)
        done += 1
        received = receive_item(items, done, ITEM_FIELDS + 1)


@jit
def take_last_columns(
    rings: Rings, handed: gl.tuple, results: Results, HEADS: gl.constexpr, TILING: gl.constexpr
) -> None:
    items = rings.items
    channel, shared_weights, shared_factor = handed
    FIRST: gl.constexpr = len(HEADS.value_pieces) // 2
    v_channel, values = rings.v.channel, rings.v.tiles[FIRST : len(HEADS.value_pieces)]
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    item = Item(*receive_item(items, done, ITEM_FIELDS))
    while item.request >= 0:
        sums = steps.zero_sums(values)
        _origin, tiles = key_tiles(item, TILING)
        for _ in range(tiles):
            await_full(v_channel, step)
            await_full(channel, step + done)
            sums = steps.scaled(sums, shared_factor.load(steps.by_row(TILING.block_n)))
            started = steps.start_sums(shared_weights, values, stage_of(v_channel, step), sums, False)
            sums = steps.await_sums(started, shared_weights)
            mark_empty(channel, step + done)
            mark_empty(v_channel, step)
            step += 1
        await_full(channel, step + done)
        sums = steps.scaled(sums, shared_factor.load(steps.by_row(TILING.block_n)))
        mark_empty(channel, step + done)
        steps.store_sums(item, 0, sums, FIRST, results, HEADS, TILING)
        done += 1
        item = Item(*receive_item(items, done, ITEM_FIELDS))
