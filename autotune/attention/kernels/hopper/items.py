"""What the warp groups share: the kernel's constants, its layouts, and the items of work that the loader hands out."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.attention.kernels.schedule import Item
from autotune.compat.constants import Constants
from autotune.compat.gluon import constexpr_function, gl, jit

ITEM_FIELDS = gl.constexpr(len(Item._fields))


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


class Ring(NamedTuple):
    channel: gl.tuple
    tiles: gl.tuple  # for each piece of a head, its buffers in shared memory


class Rings(NamedTuple):
    items: gl.tuple
    q: Ring
    k: Ring
    v: Ring


class Cache(NamedTuple):
    """The keys or the values, in global memory."""

    base: gl.tensor
    strides: gl.tuple
    table: gl.tensor
    table_stride: gl.tensor
    pages: gl.tensor


class Results(NamedTuple):
    out: gl.tensor
    lse: gl.tensor
    part_out: gl.tensor
    part_lse: gl.tensor
    sinks: gl.tensor
    sequences: gl.tensor
    out_scale: gl.tensor
    v_scale: gl.tensor
    v_scale_stride: gl.tensor


@constexpr_function
def sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@constexpr_function
def tile_layout(rows: int, columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], gl.bfloat16)


@jit
def key_tiles(item: Item, TILING: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Returns where the first tile begins, and their number. An item with no keys has one, which is masked whole."""
    origin = item.begin // TILING.align * TILING.align
    return origin, gl.maximum((item.end - origin + TILING.block_n - 1) // TILING.block_n, 1)


@jit
def with_end(item: Item, end: gl.tensor) -> Item:
    request, kv_head, first_token, first_row, rows, first_position, begin, _, scratch, part = item
    return Item(request, kv_head, first_token, first_row, rows, first_position, begin, end, scratch, part)
