"""How the warp groups hand buffers to each other.

A channel is a ring of buffers, each with a barrier that says it is full and one that says it is empty. Both sides count
the steps that have gone through it, which gives a step's buffer and its barriers' phase.
"""

from dataclasses import dataclass

from autotune.compat.constants import Constants
from autotune.compat.gluon import constexpr_function, gl, jit, mbarrier

GROUP_ROWS = gl.constexpr(64)  # of one matrix instruction
THREADS = gl.constexpr(128)  # of a warp group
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
def open_channel(STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), WRITERS)
        mbarrier.init(empty.index(stage), READERS)
    return full, empty


@jit
def stage_of(channel: gl.tuple, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % channel[0].shape[0]).to(gl.int32)


@jit
def _phase(channel: gl.tuple, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // channel[0].shape[0] & 1).to(gl.int32)


@jit
def await_empty(channel: gl.tuple, step: gl.tensor) -> None:
    mbarrier.wait(channel[1].index(stage_of(channel, step)), _phase(channel, step) ^ 1)


@jit
def await_full(channel: gl.tuple, step: gl.tensor) -> None:
    mbarrier.wait(channel[0].index(stage_of(channel, step)), _phase(channel, step))


@jit
def mark_full(channel: gl.tuple, step: gl.tensor) -> None:
    mbarrier.arrive(channel[0].index(stage_of(channel, step)))


@jit
def mark_empty(channel: gl.tuple, step: gl.tensor) -> None:
    mbarrier.arrive(channel[1].index(stage_of(channel, step)))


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
