"""A warp group that takes 64 rows of a tile. Its softmax of one tile of keys runs under the sums of the one before."""

from autotune.attention.kernels.hopper import steps
from autotune.attention.kernels.hopper.channels import await_full, key_tiles, mark_empty, receive_item, stage_of
from autotune.compat.gluon import constexpr_function, gl, hopper, jit

_FIRST_BARRIER = 9  # Triton's own have lower numbers


@constexpr_function
def _barrier(verb: str, group: int) -> str:
    return f"bar.{verb} {_FIRST_BARRIER + group}, 256; mov.u32 $0, 0;"


@jit
def _turn(VERB: gl.constexpr, GROUP: gl.constexpr, T: gl.constexpr) -> None:
    """With "sync" a group waits for its turn on the tensor cores, and with "arrive" another gives it that."""
    if T.turns:
        gl.inline_asm_elementwise(_barrier(VERB, GROUP % T.groups), "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@jit
def take_rows(
    rings: gl.tuple, scales: gl.tuple, results: gl.tuple, GROUP: gl.constexpr, H: gl.constexpr, T: gl.constexpr
) -> None:
    items = rings[0]
    q_channel, queries = rings[1]
    k_channel, keys = rings[2]
    v_channel, values = rings[3]
    if T.groups - 1 == GROUP:
        _turn("arrive", 0, T)
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    item = receive_item(items, done)
    while item[0] >= 0:
        origin, tiles = key_tiles(item, T)
        fixed, state = steps.begin_softmax(item, GROUP, scales, H, T)
        await_full(q_channel, done)
        await_full(k_channel, step)
        scores = hopper.warpgroup_mma_wait(
            0, deps=[steps.start_scores(queries, GROUP, keys, stage_of(k_channel, step), T)]
        )
        mark_empty(k_channel, step)
        weights, rescale, state = steps.softmax(scores, origin, fixed, state, T)
        left, sums = steps.as_operand(weights, values[0]), steps.zero_sums(values)
        for tile in range(1, tiles):
            await_full(k_channel, step + 1)
            _turn("sync", GROUP, T)
            coming = steps.start_scores(queries, GROUP, keys, stage_of(k_channel, step + 1), T)
            await_full(v_channel, step)
            started = steps.start_sums(left, values, stage_of(v_channel, step), sums, True)
            _turn("arrive", GROUP + 1, T)
            scores = hopper.warpgroup_mma_wait(len(values), deps=[coming])
            mark_empty(k_channel, step + 1)
            weights, rescale, state = steps.softmax(scores, origin + tile * T.block_n, fixed, state, T)
            await_full(v_channel, step)  # it is full, but this keeps ptxas from moving the next wait above the softmax
            sums = steps.await_sums(started, left)
            mark_empty(v_channel, step)
            left, sums = steps.as_operand(weights, values[0]), steps.scaled(sums, rescale)
            step += 1
        mark_empty(q_channel, done)
        factor = steps.end_softmax(item, GROUP, state, results, H, T)
        await_full(v_channel, step)
        sums = steps.await_sums(steps.start_sums(left, values, stage_of(v_channel, step), sums, True), left)
        mark_empty(v_channel, step)
        steps.store_sums(item, GROUP, steps.scaled(sums, factor), 0, results, H, T)
        done, step = done + 1, step + 1
        item = receive_item(items, done)
