"""How the GEMMs in Gluon share their work out. One program on each SM takes the next item that is left."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.compat.constants import Constants
from autotune.compat.gluon import gl, jit
from autotune.moe.kernels.routing import EXPERT, FIRST, ROWS, TAKEN, TILE_FIELDS


class Item(NamedTuple):
    expert: gl.tensor  # -1 ends the work
    first_row: gl.tensor
    rows: gl.tensor
    block: gl.tensor  # of the outputs


ITEM_FIELDS = gl.constexpr(len(Item._fields))


@dataclass(frozen=True)
class Gemm(Constants):
    is_up: bool  # it gathers its rows by token and activates its sums; else it scatters its results by pair
    topk: int
    blocks: int  # items of a tile
    step_k: int  # inputs in a step
    largest: float  # of the fp8 type; 0 for 16 bits


@jit
def item_count(tile_count: gl.tensor, group: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """Those that fill the last group up have no rows."""
    return (tile_count + group - 1) // group * group * GEMM.blocks


@jit
def find_item(tiles: gl.tensor, tile_count: gl.tensor, number: gl.tensor, group: gl.tensor, GEMM: gl.constexpr) -> Item:
    """`group` tiles run side by side, as in `tiled._find_tile`."""
    within = number % (group * GEMM.blocks)
    tile = number // (group * GEMM.blocks) * group + within % group
    entry, exists = tiles + (1 + tile) * TILE_FIELDS, tile < tile_count
    expert, first = gl.load(entry + EXPERT, mask=exists, other=0), gl.load(entry + FIRST, mask=exists, other=0)
    return Item(expert, first, gl.load(entry + ROWS, mask=exists, other=0), within // group)


@jit
def take_number(tiles: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """Items differ in cost, so each program takes its next from a counter."""
    return gl.num_programs(0) + gl.atomic_add(tiles + TAKEN + (0 if GEMM.is_up else 1), 1, sem="relaxed")


@jit
def input_rows(order: gl.tensor, item: Item, at: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """Returns the row of x for these rows of the tile, or -1 where the item has none."""
    first, count = item.first_row, item.rows
    row = gl.load(order + first + at, mask=at < count, other=0) // GEMM.topk if GEMM.is_up else first + at
    return gl.where(at < count, row, -1)
