"""How the warp groups of a Gluon kernel hand buffers to each other.

A channel is a ring of buffers, each with a barrier that says it is full and one that says it is empty. Both sides count
the steps that have gone through it, which gives a step's buffer and its barriers' phase.
"""

from autotune.compat.gluon import async_copy, gl, jit, mbarrier

GROUP_ROWS = gl.constexpr(64)  # of one matrix instruction
THREADS = gl.constexpr(128)  # of a warp group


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
def mark_full_once_copied(channel: gl.tuple, step: gl.tensor) -> None:
    async_copy.mbarrier_arrive(channel[0].index(stage_of(channel, step)), increment_count=False)
