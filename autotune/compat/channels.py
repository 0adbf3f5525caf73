"""How the warp groups of a Gluon kernel hand buffers to each other.

A channel is a ring of buffers, each with a barrier that says it is full and one that says it is empty. Both sides count
the steps that have gone through it, which gives a step's buffer and its barriers' phase.

Every barrier that is opened must be used. Triton gives an unused one's memory to other data, which the GPU then
sometimes overwrites with the barrier's state.
"""

from typing import NamedTuple

from autotune.compat.gluon import async_copy, gl, jit, mbarrier, tma_load

GROUP_ROWS = gl.constexpr(64)  # of one matrix instruction
THREADS = gl.constexpr(128)  # of a warp group
_ITEM_ROOM = gl.constexpr(16)
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # the threads of a warp group take elements in turn
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Channel(NamedTuple):
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@jit
def open_channel(STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Channel:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), WRITERS)
        mbarrier.init(empty.index(stage), READERS)
    return Channel(full, empty)


@jit
def open_channel_for_one_step(WRITERS: gl.constexpr) -> Channel:
    """Its buffer is never emptied, so it has no barrier for that."""
    full = gl.allocate_shared_memory(gl.int64, [1, 1], mbarrier.MBarrierLayout())
    mbarrier.init(full.index(0), WRITERS)
    return Channel(full, ())


@jit
def stage_of(channel: Channel, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % channel.full.shape[0]).to(gl.int32)


@jit
def _phase(channel: Channel, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // channel.full.shape[0] & 1).to(gl.int32)


@jit
def await_empty(channel: Channel, step: gl.tensor) -> None:
    mbarrier.wait(channel.empty.index(stage_of(channel, step)), _phase(channel, step) ^ 1)


@jit
def await_full(channel: Channel, step: gl.tensor) -> None:
    mbarrier.wait(channel.full.index(stage_of(channel, step)), _phase(channel, step))


@jit
def mark_full(channel: Channel, step: gl.tensor) -> None:
    mbarrier.arrive(channel.full.index(stage_of(channel, step)))


@jit
def mark_empty(channel: Channel, step: gl.tensor) -> None:
    mbarrier.arrive(channel.empty.index(stage_of(channel, step)))


@jit
def mark_full_once_copied(channel: Channel, step: gl.tensor) -> None:
    async_copy.mbarrier_arrive(channel.full.index(stage_of(channel, step)), increment_count=False)


@jit
def expect_bytes(channel: Channel, step: gl.tensor, BYTES: gl.constexpr) -> None:
    """Counts as one writer, which is done when `copy_block` has brought so many."""
    mbarrier.expect(channel.full.index(stage_of(channel, step)), BYTES)


@jit
def copy_block(
    channel: Channel, step: gl.tensor, source: gl.tensor, corner: gl.tuple, into: gl.shared_memory_descriptor
) -> None:
    tma_load(source, corner, channel.full.index(stage_of(channel, step)), into)


@jit
def open_items(STAGES: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    """Returns a channel for items of work, each a few numbers."""
    return open_channel(STAGES, 1, READERS), gl.allocate_shared_memory(gl.int32, [STAGES, _ITEM_ROOM], PLAIN)


@jit
def send_item(items: gl.tuple, step: gl.tensor, item: gl.tuple) -> None:
    channel, fields = items
    await_empty(channel, step)
    place, record = gl.arange(0, _ITEM_ROOM, ONE_EACH), gl.zeros([_ITEM_ROOM], gl.int32, ONE_EACH)
    for at in gl.static_range(len(item)):
        record = gl.where(place == at, item[at], record)
    fields.index(stage_of(channel, step)).store(record)
    mark_full(channel, step)


@jit
def receive_item(items: gl.tuple, step: gl.tensor, FIELDS: gl.constexpr) -> gl.tuple:
    channel, fields = items
    await_full(channel, step)
    item, record = (), fields.index(stage_of(channel, step))  # type: tuple, gl.shared_memory_descriptor
    for at in gl.static_range(FIELDS):
        item = item + (gl.max(record.slice(at, 1).load(ONE_EACH), 0),)
    mark_empty(channel, step)
    return item
