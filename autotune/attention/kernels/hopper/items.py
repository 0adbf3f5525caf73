"""What the warp groups share: the kernel's constants, its layouts, and the items of work that the loader hands out."""

from dataclasses import dataclass

from autotune.compat.constants import Constants
from autotune.compat.gluon import constexpr_function, gl, jit

ITEM_FIELDS = gl.constexpr(10)  # that `find_item` gives; a request of -1 ends the work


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
def key_tiles(item: gl.tuple, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Where the first begins, and their number. An item with no keys has one all the same, which is masked whole."""
    begin, end = item[6], item[7]
    origin = begin // T.align * T.align
    return origin, gl.maximum((end - origin + T.block_n - 1) // T.block_n, 1)
