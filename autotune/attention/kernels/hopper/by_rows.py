"""A warp group that takes 64 rows of a tile. Its softmax of one tile of keys runs under the sums of the one before."""

from autotune.attention.kernels.hopper import steps
from autotune.attention.kernels.hopper.items import ITEM_FIELDS, key_tiles
from autotune.compat.gluon import gl, hopper, jit, pack_pairs, unpack_pairs
from autotune.runtime.channels import GROUP_ROWS, await_full, mark_empty, receive_item, stage_of


@jit
def _attend(
    rings: gl.tuple,
    item: gl.tuple,
    done: gl.tensor,
    step: gl.tensor,
    scales: gl.tuple,
    results: gl.tuple,
    GROUP: gl.constexpr,
    H: gl.constexpr,
    T: gl.constexpr,
) -> None:
    q_channel, q_tiles = rings[1]
    k_channel, keys = rings[2]
    v_channel, values = rings[3]
    origin, tiles = key_tiles(item, T)
    fixed, state = steps.begin_softmax(item, GROUP, scales, H, T)
    await_full(q_channel, done)
    queries = steps.own_queries(q_tiles, GROUP, T)
    if T.holds_queries:
        mark_empty(q_channel, done)
    await_full(k_channel, step)
    scores = hopper.warpgroup_mma_wait(0, deps=[steps.start_scores(queries, keys, stage_of(k_channel, step), T)])
    mark_empty(k_channel, step)
    weights, rescale, state = steps.softmax(scores, origin, fixed, state, T)
    pairs, sums = pack_pairs(weights, values[0]), steps.zero_sums(values)
    for tile in range(1, tiles):
        left = steps.as_operand(unpack_pairs(pairs, values[0]), values[0])
        await_full(k_channel, step + 1)
        if not T.holds_queries:
            queries = steps.own_queries(q_tiles, GROUP + (step >> 31), T)
        coming = steps.start_scores(queries, keys, stage_of(k_channel, step + 1), T)
        if T.rescale_late:
            sums = steps.scaled(sums, rescale)
        await_full(v_channel, step)
        started = steps.start_sums(left, values, stage_of(v_channel, step), sums, True)
        scores = hopper.warpgroup_mma_wait(len(values), deps=[coming])
        mark_empty(k_channel, step + 1)
        weights, rescale, state = steps.softmax(scores, origin + tile * T.block_n, fixed, state, T)
        await_full(v_channel, step)  # it is full, but this keeps ptxas from moving the next wait above the softmax
        sums = steps.await_sums(started, left)
        mark_empty(v_channel, step)
        pairs = pack_pairs(weights, values[0])
        if not T.rescale_late:
            sums = steps.scaled(sums, rescale)
        step += 1
    if not T.holds_queries:
        mark_empty(q_channel, done)
    if T.rescale_late:
        sums = steps.scaled(sums, rescale)
    left = steps.as_operand(unpack_pairs(pairs, values[0]), values[0])
    await_full(v_channel, step)
    sums = steps.await_sums(steps.start_sums(left, values, stage_of(v_channel, step), sums, True), left)
    mark_empty(v_channel, step)
    factor = steps.end_softmax(item, GROUP, state, results, H, T)
    steps.store_sums(item, GROUP, steps.scaled(sums, factor), 0, results, H, T)


@jit
def _pass_on(channel: gl.tuple, step: gl.tensor) -> None:
    await_full(channel, step)
    mark_empty(channel, step)


@jit
def _sit_out(rings: gl.tuple, tiles: gl.tensor, done: gl.tensor, step: gl.tensor) -> None:
    """An item that has no rows for this group, such as a decode step."""
    _pass_on(rings[1][0], done)
    for tile in range(tiles):
        _pass_on(rings[2][0], step + tile)
        _pass_on(rings[3][0], step + tile)


@jit
def take_rows(
    rings: gl.tuple, scales: gl.tuple, results: gl.tuple, GROUP: gl.constexpr, H: gl.constexpr, T: gl.constexpr
) -> None:
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    item = receive_item(rings[0], done, ITEM_FIELDS)
    while item[0] >= 0:
        tiles = key_tiles(item, T)[1]
        if GROUP > 0 and item[3] + GROUP * GROUP_ROWS >= item[4]:
            _sit_out(rings, tiles, done, step)
        else:
            _attend(rings, item, done, step, scales, results, GROUP, H, T)
        done, step = done + 1, step + tiles
        item = receive_item(rings[0], done, ITEM_FIELDS)
