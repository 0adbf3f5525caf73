"""What the warp groups share: the kernel's constants, its layouts, and the items of work that the loader hands out."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.attention.kernels.schedule import Item
from autotune.attention.kernels.softmax import aligned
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
    lanes: int  # the threads that copy one row
    wide_stages: int  # of the buffers that an fp8 cache is widened into; 0 for another cache
    values_apart: bool  # from the keys, in buffers of their own
    registers: tuple[int, ...]  # of each warp group but the first, which gets what is left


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
def tile_layout(rows: int, columns: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], dtype)


@jit
def key_tiles(item: Item, TILING: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Returns where the first tile begins, and their number. An item with no keys has one, which is masked whole."""
    origin = item.begin // TILING.align * TILING.align
    return origin, gl.maximum((item.end - origin + TILING.block_n - 1) // TILING.block_n, 1)


@jit
def with_end(item: Item, end: gl.tensor) -> Item:
    request, kv_head, first_token, first_row, rows, first_position, begin, _, scratch, part = item
    return Item(request, kv_head, first_token, first_row, rows, first_position, begin, end, scratch, part)


@jit
def query_rows(source: gl.tuple, item: Item, row: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    """Returns where these rows of an item's request begin."""
    q, strides = source
    UNIT: gl.constexpr = 128 // q.dtype.element_ty.primitive_bitwidth
    token = item.first_token + row // HEADS.group
    offset = (item.kv_head * HEADS.group + row % HEADS.group) * aligned(strides[2], UNIT)
    if HEADS.queries > 0:
        offset += token // HEADS.queries * aligned(strides[0], UNIT)
        token %= HEADS.queries
    return q + (offset + token * aligned(strides[1], UNIT))
