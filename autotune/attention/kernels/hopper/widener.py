"""The warp group that widens the tiles of an fp8 cache, from one buffer in shared memory to another.

The loader's copies thus stay asynchronous, and as many tiles are on their way as with a 16-bit cache.
"""

from autotune.attention.kernels.hopper.items import ITEM_FIELDS, Ring, key_tiles
from autotune.attention.kernels.schedule import Item
from autotune.attention.kernels.widening import widen
from autotune.compat.channels import await_empty, await_full, mark_empty, mark_full, receive_item, stage_of
from autotune.compat.gluon import constexpr_function, gl, hopper, jit, pinned

_AT_ONCE = gl.constexpr(8192)  # values, which take 16 registers of each thread


@constexpr_function
def _layout(columns: int) -> gl.BlockedLayout:
    """A thread reads 8 bytes and writes 16, so that neither side has bank conflicts."""
    across = min(columns, 128) // 8
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@jit
def _widen_piece(source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor) -> None:
    KEYS: gl.constexpr = source.shape[0]
    ROWS: gl.constexpr = min(KEYS, _AT_ONCE // source.shape[1])
    for first in gl.static_range(0, KEYS, ROWS):
        values = source.slice(first, ROWS).load(_layout(source.shape[1]))
        target.slice(first, ROWS).store(widen(values, target.dtype))


@jit
def _widen_tile(source: Ring, target: Ring, step: gl.tensor) -> None:
    """MLA's values are only the first pieces of the source."""
    await_full(source.channel, step)
    await_empty(target.channel, step)
    read, written = pinned(stage_of(source.channel, step)), pinned(stage_of(target.channel, step))
    for at in gl.static_range(len(target.tiles)):
        _widen_piece(source.tiles[at].index(read), target.tiles[at].index(written))
    hopper.fence_async_shared()
    mark_full(target.channel, step)
    mark_empty(source.channel, step)


@jit
def widen_items(items: gl.tuple, widened: gl.tuple, TILING: gl.constexpr) -> None:
    """`widened` holds pairs of rings: what is read, and what is written."""
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    item = Item(*receive_item(items, done, ITEM_FIELDS))
    while item.request >= 0:
        _origin, tiles = key_tiles(item, TILING)
        for tile in range(tiles):
            for at in gl.static_range(len(widened)):
                _widen_tile(widened[at][0], widened[at][1], step + tile)
        done, step = done + 1, step + tiles
        item = Item(*receive_item(items, done, ITEM_FIELDS))
