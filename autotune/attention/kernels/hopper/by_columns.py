"""Two warp groups that share 64 rows, since the sums of a whole latent would not fit the registers of one.

The first also makes the weights. It hands them to the second through shared memory, with the factor for the sums.
"""

from autotune.attention.kernels.hopper import steps
from autotune.attention.kernels.hopper.items import ITEM_FIELDS, key_tiles
from autotune.compat.gluon import gl, hopper, jit
from autotune.runtime.channels import await_empty, await_full, mark_empty, mark_full, receive_item, stage_of


@jit
def take_first_columns(
    rings: gl.tuple,
    handed: gl.tuple,
    source: gl.tuple,
    scales: gl.tuple,
    results: gl.tuple,
    H: gl.constexpr,
    T: gl.constexpr,
) -> None:
    items = rings[0]
    q_channel, queries = rings[1]
    k_channel, keys = rings[2]
    channel, shared_weights, shared_factor = handed
    values = keys[: len(H.value_pieces) // 2]
    done, step = gl.to_tensor(0), gl.to_tensor(0)  # an item has one more hand-over than tiles, hence their sum below
    received = receive_item(items, done, ITEM_FIELDS + 1)  # and the first hole in a sparse table
    while received[0] >= 0:
        item = received[:ITEM_FIELDS]
        origin, tiles = key_tiles(item, T)
        fixed, state = steps.begin_softmax(item, 0, scales, H, T)
        sums = steps.zero_sums(values)
        await_full(q_channel, done)
        for tile in range(tiles):
            start, stage = origin + tile * T.block_n, stage_of(k_channel, step)
            await_full(k_channel, step)
            scores = hopper.warpgroup_mma_wait(
                0, deps=[steps.start_scores(steps.own_queries(queries, step >> 31, T), keys, stage, T)]
            )
            if H.sparse and start + T.block_n > received[ITEM_FIELDS]:
                scores = gl.where(steps.chosen_keys(source, item, start, T)[None, :], scores, -float("inf"))
            weights, rescale, state = steps.softmax(scores, start, fixed, state, T)
            await_empty(channel, step + done)
            shared_weights.store(weights.to(shared_weights.dtype))
            shared_factor.store(rescale)
            hopper.fence_async_shared()
            mark_full(channel, step + done)
            left = steps.as_operand(weights, values[0])
            sums = steps.await_sums(steps.start_sums(left, values, stage, steps.scaled(sums, rescale), True), left)
            mark_empty(k_channel, step)
            step += 1
        mark_empty(q_channel, done)
        factor = steps.end_softmax(item, 0, state, results, H, T)
        await_empty(channel, step + done)
        shared_factor.store(factor)
        mark_full(channel, step + done)
        steps.store_sums(item, 0, steps.scaled(sums, factor), 0, results, H, T)
        done += 1
        received = receive_item(items, done, ITEM_FIELDS + 1)


@jit
def take_last_columns(rings: gl.tuple, handed: gl.tuple, results: gl.tuple, H: gl.constexpr, T: gl.constexpr) -> None:
    items = rings[0]
    k_channel, keys = rings[2]
    channel, shared_weights, shared_factor = handed
    FIRST: gl.constexpr = len(H.value_pieces) // 2
    values = keys[FIRST : len(H.value_pieces)]
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    item = receive_item(items, done, ITEM_FIELDS)
    while item[0] >= 0:
        sums = steps.zero_sums(values)
        for _ in range(key_tiles(item, T)[1]):
            await_full(k_channel, step)
            await_full(channel, step + done)
            sums = steps.scaled(sums, shared_factor.load(steps.by_row(T.block_n)))
            started = steps.start_sums(shared_weights, values, stage_of(k_channel, step), sums, False)
            sums = steps.await_sums(started, shared_weights)
            mark_empty(channel, step + done)
            mark_empty(k_channel, step)
            step += 1
        await_full(channel, step + done)
        sums = steps.scaled(sums, shared_factor.load(steps.by_row(T.block_n)))
        mark_empty(channel, step + done)
        steps.store_sums(item, 0, sums, FIRST, results, H, T)
        done += 1
        item = receive_item(items, done, ITEM_FIELDS)
