"""A grouped GEMM in Gluon, for large batches on Hopper. It stands for either of the two in `tiled.py`.

One program on each processor takes items in turn: 128 rows of one expert, by two sets of 128 weight rows. Those sets
are gate and up, or else neighbouring outputs. One warp group only loads, and runs ahead into the next item while the
other two finish theirs. Each of those multiplies 64 of the rows, and sits out an item that has none for it.
"""

from dataclasses import dataclass

from autotune.compat.constants import Constants
from autotune.compat.gluon import async_load, constexpr_function, gl, hopper, jit, pinned
from autotune.compat.kernel_steps import admit_next, await_previous
from autotune.moe.kernels.routing import EXPERT, FIRST, ROWS, TILE_FIELDS
from autotune.moe.kernels.steps import activate, load_bias
from autotune.runtime.channels import (
    GROUP_ROWS,
    THREADS,
    await_empty,
    await_full,
    mark_empty,
    mark_full_once_copied,
    open_channel,
    stage_of,
)

_SIDE = gl.constexpr(128)  # the rows of an item, and of each set of weights


@dataclass(frozen=True)
class Gemm(Constants):
    is_up: bool  # it gathers its rows by token and activates its sums; else it scatters its results by pair
    topk: int
    group: int  # tiles that run side by side
    blocks: int  # items of a tile
    step_k: int  # inputs in 128 bytes
    stages: int
    largest: float  # of the fp8 type; 0 for 16 bits


@constexpr_function
def _sums_layout(step_k: int, width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, step_k // 4])


@constexpr_function
def _rows_layout(step_k: int) -> gl.BlockedLayout:
    """Eight threads take 128 bytes of a row."""
    return gl.BlockedLayout([1, step_k // 8], [4, 8], [4, 1], [1, 0])


@constexpr_function
def _buffer_layout(step_k: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=1024 // step_k, rank=2)


@jit
def _find_item(plan: gl.tuple, number: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """Its expert, first row, count of rows, and block. The order is that of `tiled._find_tile`."""
    tiles, count = plan
    within = number % (G.group * G.blocks)
    tile = number // (G.group * G.blocks) * G.group + within % G.group
    entry, exists = tiles + (1 + tile) * TILE_FIELDS, tile < count
    expert, first = gl.load(entry + EXPERT, mask=exists, other=0), gl.load(entry + FIRST, mask=exists, other=0)
    return expert, first, gl.load(entry + ROWS, mask=exists, other=0), within // G.group


@jit
def _items(plan: gl.tuple, G: gl.constexpr) -> gl.tensor:
    return (plan[1] + G.group - 1) // G.group * G.group * G.blocks


@jit
def _first_output(block: gl.tensor, SET: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return block * _SIDE if G.is_up else (2 * block + SET) * _SIDE


@jit
def _load_items(sources: gl.tuple, ring: gl.tuple, plan: gl.tuple, W: gl.constexpr, G: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _rows_layout(G.step_k)
    x, x_stride, w, order = sources
    channel, rows, sets = ring
    at, column = (
        gl.arange(0, _SIDE, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, G.step_k, gl.SliceLayout(0, LAYOUT))[None, :],
    )
    step, item = gl.to_tensor(0), _find_item(plan, gl.program_id(0), G)
    for number in range(gl.program_id(0), _items(plan, G), gl.num_programs(0)):
        expert, first, count, block = item
        item = _find_item(plan, number + gl.num_programs(0), G)  # now, or it would queue behind the copies
        if count > 0:
            row = gl.load(order + first + at, mask=at < count, other=0) // G.topk if G.is_up else first + at
            row = gl.where(at < count, row, -1)
            matrix = w + expert.to(gl.int64) * W.stride_e + _first_output(block, 0, G).to(gl.int64) * W.stride_n
            for start in range(0, W.k, G.step_k):
                await_empty(channel, step)
                stage, k = pinned(stage_of(channel, step)), pinned(start // G.step_k) * G.step_k
                # Only here, or the compiler would keep an address for each row, for which there are too few registers.
                weights = matrix + k + column + at.to(gl.int64)[:, None] * W.stride_n
                async_load(sets.index(stage).slice(0, _SIDE), weights, None)
                async_load(
                    sets.index(stage).slice(_SIDE, _SIDE), weights + (W.n if G.is_up else _SIDE) * W.stride_n, None
                )
                own = pinned(row)[:, None]
                async_load(rows.index(stage), x + k + column + own.to(gl.int64) * x_stride, own >= 0)
                mark_full_once_copied(channel, step)
                step += 1


@jit
def _operands(ring: gl.tuple, step: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    await_full(ring[0], step)
    stage = stage_of(ring[0], step)
    rows = ring[1].index(stage).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    return rows, ring[2].index(stage)


@jit
def _zeros(WIDTH: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return gl.zeros([GROUP_ROWS, WIDTH], gl.float32, _sums_layout(G.step_k, WIDTH))


@jit
def _sum_plainly(ring: gl.tuple, step: gl.tensor, GROUP: gl.constexpr, W: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """One product serves both sets, so the rows are read once. It is started before the last step's is awaited."""
    rows, sets = _operands(ring, step, GROUP)
    sums = hopper.warpgroup_mma(rows, sets.permute((1, 0)), _zeros(2 * _SIDE, G), use_acc=False, is_async=True)
    sums = hopper.warpgroup_mma_wait(1, deps=[sums])  # waits for nothing, but gives the loop's type
    for nth in range(1, W.k // G.step_k):
        rows, sets = _operands(ring, step + nth, GROUP)
        sums = hopper.warpgroup_mma_wait(
            1, deps=[hopper.warpgroup_mma(rows, sets.permute((1, 0)), sums, is_async=True)]
        )
        mark_empty(ring[0], step + nth - 1)
    sums = hopper.warpgroup_mma_wait(0, deps=[sums])
    mark_empty(ring[0], step + W.k // G.step_k - 1)
    first, second = gl.split(sums.reshape([GROUP_ROWS, 2, _SIDE]).permute((0, 2, 1)))
    HALF: gl.constexpr = _sums_layout(G.step_k, _SIDE)
    return gl.convert_layout(first, HALF, assert_trivial=True), gl.convert_layout(second, HALF, assert_trivial=True)


@jit
def _sum_scaled(
    ring: gl.tuple, step: gl.tensor, scales: gl.tuple, GROUP: gl.constexpr, W: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """Each product has a scale of its own, so it is awaited at once. The other warp group fills the gap."""
    of_rows, of_firsts, of_seconds = scales
    first, second, product = _zeros(_SIDE, G), _zeros(_SIDE, G), _zeros(_SIDE, G)
    for nth in range(W.k // G.step_k):
        scale, place = gl.load(of_rows + nth), nth * G.step_k // W.scale_k * W.scale_stride_k
        factors = gl.load(of_firsts + place).to(gl.float32), gl.load(of_seconds + place).to(gl.float32)
        rows, sets = _operands(ring, step + nth, GROUP)
        firsts, seconds = sets.slice(0, _SIDE).permute((1, 0)), sets.slice(_SIDE, _SIDE).permute((1, 0))
        product = hopper.warpgroup_mma_wait(
            0, deps=[hopper.warpgroup_mma(rows, firsts, product, use_acc=False, is_async=True)]
        )
        first += product * (scale * factors[0])[:, None]
        product = hopper.warpgroup_mma_wait(
            0, deps=[hopper.warpgroup_mma(rows, seconds, product, use_acc=False, is_async=True)]
        )
        mark_empty(ring[0], step + nth)
        second += product * (scale * factors[1])[:, None]
    return first, second


@jit
def _store(
    out: gl.tensor, values: gl.tensor, row: gl.tensor, live: gl.tensor, W: gl.constexpr, G: gl.constexpr
) -> None:
    """`row` and `live` have the layout in which whole rows are written."""
    values = gl.convert_layout(values.to(out.dtype.element_ty), _rows_layout(G.step_k if G.is_up else 64))
    column = gl.arange(0, _SIDE, gl.SliceLayout(0, _rows_layout(G.step_k if G.is_up else 64)))
    gl.store(out + row.to(gl.int64)[:, None] * W.n + column[None, :], values, mask=live[:, None])


@jit
def _multiply(
    ring: gl.tuple,
    step: gl.tensor,
    item: gl.tuple,
    tensors: gl.tuple,
    GROUP: gl.constexpr,
    W: gl.constexpr,
    G: gl.constexpr,
    A: gl.constexpr,
) -> None:
    SUMS: gl.constexpr = _sums_layout(G.step_k, _SIDE)
    order, x_scale, w_scale, bias, out, out_scale = tensors
    expert, first_row, count, block = item
    n = _first_output(block, 0, G), _first_output(block, 1, G)
    at = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SUMS)) + GROUP * GROUP_ROWS
    place = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, _rows_layout(G.step_k if G.is_up else 64))) + GROUP * GROUP_ROWS
    written = first_row + place if G.is_up else gl.load(order + first_row + place, mask=place < count, other=0)
    if G.largest > 0:
        row = first_row + gl.minimum(at, count - 1)
        row = gl.load(order + row) // G.topk if G.is_up else row
        own = w_scale + expert.to(gl.int64) * W.scale_stride_e
        of_seconds = own + ((W.scale_up if G.is_up else 0) + n[1]) // W.scale_n * W.scale_stride_n
        scales = x_scale + row * (W.k // G.step_k), own + n[0] // W.scale_n * W.scale_stride_n, of_seconds
        first, second = _sum_scaled(ring, step, scales, GROUP, W, G)
    else:
        first, second = _sum_plainly(ring, step, GROUP, W, G)
    if bias is not None:
        column = gl.arange(0, _SIDE, gl.SliceLayout(0, SUMS))
        first += load_bias(bias, expert, n[0] + column, 0, 2 if G.is_up else 1, W)[None, :]
        second += load_bias(bias, expert, n[1] + column, 1 if G.is_up else 0, 2 if G.is_up else 1, W)[None, :]
    if G.is_up:
        first = activate(first, second, A)
        if G.largest > 0:  # as `steps.scale_to_range` does it
            peak = gl.maximum(gl.max(gl.abs(first), 1), 1e-20)
            first *= gl.div_rn(gl.full([GROUP_ROWS], G.largest, gl.float32, gl.SliceLayout(1, SUMS)), peak)[:, None]
            gl.store(out_scale + (first_row + at) * G.blocks + block, peak * (1.0 / G.largest), mask=at < count)
    else:
        _store(out + n[1], second, written, place < count, W, G)
    _store(out + n[0], first, written, place < count, W, G)


@jit
def _take_rows(
    ring: gl.tuple,
    plan: gl.tuple,
    tensors: gl.tuple,
    GROUP: gl.constexpr,
    W: gl.constexpr,
    G: gl.constexpr,
    A: gl.constexpr,
) -> None:
    step, coming = gl.to_tensor(0), _find_item(plan, gl.program_id(0), G)
    for number in range(gl.program_id(0), _items(plan, G), gl.num_programs(0)):
        item = coming
        coming = _find_item(plan, number + gl.num_programs(0), G)
        if item[2] > GROUP * GROUP_ROWS:
            _multiply(ring, step, item, tensors, GROUP, W, G, A)
        elif item[2] > 0:
            for nth in range(W.k // G.step_k):
                await_full(ring[0], step + nth)
                mark_empty(ring[0], step + nth)
        step += gl.where(item[2] > 0, W.k // G.step_k, 0)


@jit()
def gemm_on_hopper(
    x: gl.tensor,
    x_scale: gl.tensor,
    w: gl.tensor,
    w_scale: gl.tensor,
    bias: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    out: gl.tensor,
    out_scale: gl.tensor,
    x_stride: gl.tensor,
    W: gl.constexpr,
    G: gl.constexpr,
    A: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    rows = gl.allocate_shared_memory(w.dtype.element_ty, [G.stages, _SIDE, G.step_k], _buffer_layout(G.step_k))
    sets = gl.allocate_shared_memory(w.dtype.element_ty, [G.stages, 2 * _SIDE, G.step_k], _buffer_layout(G.step_k))
    ring = open_channel(G.stages, THREADS, 2), rows, sets
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    plan, tensors = (tiles, gl.load(tiles)), (order, x_scale, w_scale, bias, out, out_scale)
    gl.warp_specialize(
        [
            (_take_rows, (ring, plan, tensors, gl.constexpr(0), W, G, A)),
            (_take_rows, (ring, plan, tensors, gl.constexpr(1), W, G, A)),
            (_load_items, ((x, x_stride, w, order), ring, plan, W, G)),
        ],
        [4, 4],
        [232, 40],
    )
