"""What the warp groups share: the kernel's constants, its layouts, and the items of work that the loader hands out."""

from dataclasses import dataclass

from autotune.compat.constants import Constants
from autotune.compat.gluon import constexpr_function, gl, jit
from autotune.runtime.channels import await_empty, await_full, mark_empty, mark_full

ITEM_FIELDS = gl.constexpr(10)  # that `find_item` gives
ITEM_ROOM = gl.constexpr(16)
_ALIKE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@dataclass(frozen=True)
class Pipeline(Constants):
    block_m: int
    block_n: int
    stages: int
    groups: int  # that multiply
    rescale_late: bool
    holds_queries: bool  # in registers, where narrow heads leave room
    capped: bool
    align: int  # tiles of keys begin at a multiple of this
    run: int  # keys at fixed distances from one address; 0 if each needs its own
    k_stride_token: int  # those distances
    v_stride_token: int
    widens: bool  # the cache is fp8, so it goes through the loader's registers
    loader_registers: int
    registers: int


@constexpr_function
def sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@constexpr_function
def tile_layout(rows: int, columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], gl.bfloat16)


@jit
def send_item(items: gl.tuple, step: gl.tensor, item: gl.tuple) -> None:
    """A request of -1 ends the work."""
    channel, fields = items
    await_empty(channel, step)
    place, record = gl.arange(0, ITEM_ROOM, _ALIKE), gl.zeros([ITEM_ROOM], gl.int32, _ALIKE)
    for at in gl.static_range(len(item)):
        record = gl.where(place == at, item[at], record)
    fields.store(record)
    mark_full(channel, step)


@jit
def receive_item(items: gl.tuple, step: gl.tensor, FIELDS: gl.constexpr = ITEM_FIELDS) -> gl.tuple:
    channel, fields = items
    await_full(channel, step)
    item = ()  # type: tuple
    for at in gl.static_range(FIELDS):
        item = item + (gl.max(fields.slice(at, 1).load(_ALIKE), 0),)
    mark_empty(channel, step)
    return item


@jit
def key_tiles(item: gl.tuple, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Where the first begins, and their number. An item with no keys has one all the same, which is masked whole."""
    begin, end = item[6], item[7]
    origin = begin // T.align * T.align
    return origin, gl.maximum((end - origin + T.block_n - 1) // T.block_n, 1)
