"""A grouped GEMM in Gluon, for large batches on Hopper. It stands for either of the two in `tiled.py`.

An item is 128 rows of one expert, by two sets of 128 weight rows.
Those sets are gate and up, or else neighbouring outputs. One warp group only loads, and runs ahead into the next item
while the other two finish theirs. Each of those multiplies 64 of the rows, and sits out an item that has none for it.
"""

from typing import NamedTuple

from torch import Tensor

from autotune.compat.channels import (
    GROUP_ROWS,
    ONE_EACH,
    PLAIN,
    THREADS,
    await_empty,
    await_full,
    copy_block,
    expect_bytes,
    mark_empty,
    mark_full_once_copied,
    open_channel,
    open_items,
    receive_item,
    send_item,
    stage_of,
)
from autotune.compat.gluon import (
    TensorDescriptor,
    async_load,
    buffer_layout,
    constexpr_function,
    gl,
    hopper,
    jit,
    pinned,
    sums_layout,
)
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.moe.config import HopperConfig
from autotune.moe.kernels.hopper_items import ITEM_FIELDS, Item, find_item, input_rows, item_count, take_number
from autotune.moe.kernels.steps import activate, gate_and_up, load_bias

_SIDE = gl.constexpr(HopperConfig.block_m)  # the rows of an item, and of each set of weights
_STEP_BYTES = gl.constexpr(HopperConfig.step_bytes)
_STAGES = gl.constexpr(HopperConfig.stages)


class Ring(NamedTuple):
    channel: gl.tuple
    rows: gl.shared_memory_descriptor
    sets: gl.shared_memory_descriptor
    scales: gl.tuple  # for fp8: of the rows, and then of each set


@constexpr_function
def _rows_layout(step_k: int) -> gl.BlockedLayout:
    """Eight threads take 128 bytes of a row."""
    return gl.BlockedLayout([1, step_k // 8], [4, 8], [4, 1], [1, 0])


def describe(w: Tensor) -> TensorDescriptor:
    """Describes the weights as one matrix, of all experts' rows."""
    (experts, rows, k), (by_expert, by_row, _), step_k = w.shape, w.stride(), _STEP_BYTES.value // w.itemsize
    shape = [(experts - 1) * (by_expert // by_row) + rows, k]
    return TensorDescriptor(w, shape, [by_row, 1], [_SIDE.value, step_k], buffer_layout(8 * w.itemsize))


@jit
def _first_output(block: gl.tensor, SET: gl.constexpr, GEMM: gl.constexpr) -> gl.tensor:
    return block * _SIDE if GEMM.is_up else (2 * block + SET) * _SIDE


@jit
def _load_scales(
    sources: gl.tuple,
    into: gl.tuple,
    stage: gl.tensor,
    item: Item,
    row: gl.tensor,
    nth: gl.tensor,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    """Each row gets its own scale, and a copy of each set's."""
    x_scale, w_scale = sources
    async_load(into[0].index(stage), x_scale + (row * (MATRIX.k // GEMM.step_k) + nth), row >= 0)
    w_scale += (
        item.expert.to(gl.int64) * MATRIX.scale_stride_e + nth * GEMM.step_k // MATRIX.scale_k * MATRIX.scale_stride_k
    )
    for SET in gl.static_range(2):
        scale_row = (
            _first_output(item.block, SET, GEMM) + (SET * MATRIX.scale_up if GEMM.is_up else 0)
        ) // MATRIX.scale_n
        async_load(into[1 + SET].index(stage), w_scale + scale_row * MATRIX.scale_stride_n + row * 0, None)


@jit
def _load_item(
    sources: gl.tuple, ring: Ring, step: gl.tensor, item: Item, MATRIX: gl.constexpr, GEMM: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = _rows_layout(GEMM.step_k)
    x, x_stride, w, order, scale_sources = sources
    channel, rows, sets, scales = ring
    row = input_rows(order, item, gl.arange(0, _SIDE, gl.SliceLayout(1, LAYOUT)), GEMM)
    scaled_row = input_rows(order, item, gl.arange(0, _SIDE, ONE_EACH), GEMM)
    column = gl.arange(0, GEMM.step_k, gl.SliceLayout(0, LAYOUT))[None, :]
    APART: gl.constexpr = GEMM.is_up and MATRIX.turn == 0  # Else the two sets' rows follow each other.
    first_weight = item.expert * (MATRIX.stride_e // MATRIX.stride_n) + item.block * (_SIDE if APART else 2 * _SIDE)
    for nth in range(MATRIX.k // GEMM.step_k):
        await_empty(channel, step + nth)
        stage, k = pinned(stage_of(channel, step + nth)), pinned(nth) * GEMM.step_k
        expect_bytes(channel, step + nth, 2 * _SIDE * _STEP_BYTES)
        for SET in gl.static_range(2):
            corner = first_weight + SET * (MATRIX.n if APART else _SIDE), k
            copy_block(channel, step + nth, w, corner, sets.index(stage).slice(SET * _SIDE, _SIDE))
        # Only here, or the compiler would keep an address for each row, for which there are too few registers.
        own = pinned(row)[:, None]
        async_load(rows.index(stage), x + k + column + own.to(gl.int64) * x_stride, own >= 0)
        if GEMM.largest > 0:
            _load_scales(scale_sources, scales, stage, item, scaled_row, nth, MATRIX, GEMM)
        mark_full_once_copied(channel, step + nth)


@jit
def _load_items(
    sources: gl.tuple,
    ring: Ring,
    items: gl.tuple,
    tiles: gl.tensor,
    group: gl.tensor,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    tile_count, number, done = gl.load(tiles), gl.program_id(0), gl.to_tensor(0)
    while number < item_count(tile_count, group, GEMM):
        item = find_item(tiles, tile_count, number, group, GEMM)
        if item.rows > 0:
            send_item(items, done, item)
            _load_item(sources, ring, done * (MATRIX.k // GEMM.step_k), item, MATRIX, GEMM)
            done += 1
        number = take_number(tiles, GEMM)
    send_item(items, done, (-1,))


@jit
def _operands(ring: Ring, step: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    await_full(ring.channel, step)
    stage = stage_of(ring.channel, step)
    rows = ring.rows.index(stage).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    return rows, ring.sets.index(stage)


@jit
def _zeros(WIDTH: gl.constexpr, GEMM: gl.constexpr) -> gl.tensor:
    return gl.zeros([GROUP_ROWS, WIDTH], gl.float32, sums_layout(WIDTH, 8 * _STEP_BYTES // GEMM.step_k))


@jit
def _sum_plainly(
    ring: Ring, step: gl.tensor, GROUP: gl.constexpr, MATRIX: gl.constexpr, GEMM: gl.constexpr
) -> gl.tuple:
    """One product serves both sets, so the rows are read once. It is started before the last step's is awaited."""
    rows, sets = _operands(ring, step, GROUP)
    sums = hopper.warpgroup_mma(rows, sets.permute((1, 0)), _zeros(2 * _SIDE, GEMM), use_acc=False, is_async=True)
    sums = hopper.warpgroup_mma_wait(1, deps=[sums])  # waits for nothing, but gives the loop's type
    for nth in range(1, MATRIX.k // GEMM.step_k):
        rows, sets = _operands(ring, step + nth, GROUP)
        sums = hopper.warpgroup_mma_wait(
            1, deps=[hopper.warpgroup_mma(rows, sets.permute((1, 0)), sums, is_async=True)]
        )
        mark_empty(ring.channel, step + nth - 1)
    sums = hopper.warpgroup_mma_wait(0, deps=[sums])
    mark_empty(ring.channel, step + MATRIX.k // GEMM.step_k - 1)
    if MATRIX.turn > 0:
        first, second = gate_and_up(sums, MATRIX.turn)
    else:
        first, second = gl.split(sums.reshape([GROUP_ROWS, 2, _SIDE]).permute((0, 2, 1)))
    HALF: gl.constexpr = sums_layout(_SIDE, 8 * _STEP_BYTES // GEMM.step_k)
    return gl.convert_layout(first, HALF, assert_trivial=True), gl.convert_layout(second, HALF, assert_trivial=True)


@jit
def _factor(ring: Ring, step: gl.tensor, SET: gl.constexpr, GROUP: gl.constexpr, GEMM: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(1, sums_layout(_SIDE, 8 * _STEP_BYTES // GEMM.step_k))
    stage, scales = stage_of(ring.channel, step), ring.scales
    of_rows = scales[0].index(stage).slice(GROUP * GROUP_ROWS, GROUP_ROWS).load(LAYOUT)
    return (of_rows * scales[1 + SET].index(stage).slice(0, GROUP_ROWS).load(LAYOUT))[:, None]


@jit
def _sum_scaled(ring: Ring, step: gl.tensor, GROUP: gl.constexpr, MATRIX: gl.constexpr, GEMM: gl.constexpr) -> gl.tuple:
    """Each product has a scale of its own, so it is awaited at once. The other warp group fills the gap."""
    first, second, product = _zeros(_SIDE, GEMM), _zeros(_SIDE, GEMM), _zeros(_SIDE, GEMM)
    for nth in range(MATRIX.k // GEMM.step_k):
        rows, sets = _operands(ring, step + nth, GROUP)
        firsts, seconds = sets.slice(0, _SIDE).permute((1, 0)), sets.slice(_SIDE, _SIDE).permute((1, 0))
        running = hopper.warpgroup_mma(rows, firsts, product, use_acc=False, is_async=True)
        first_factor = _factor(ring, step + nth, 0, GROUP, GEMM)
        second_factor = _factor(ring, step + nth, 1, GROUP, GEMM)
        product = hopper.warpgroup_mma_wait(0, deps=[running])
        # Without this wait, the compiler would put the sum off, and spill registers to hold both products.
        first = hopper.warpgroup_mma_wait(0, deps=[first + product * first_factor])
        running = hopper.warpgroup_mma(rows, seconds, product, use_acc=False, is_async=True)
        product = hopper.warpgroup_mma_wait(0, deps=[running])
        mark_empty(ring.channel, step + nth)
        second += product * second_factor
    return first, second


@jit
def _store(
    out: gl.tensor, values: gl.tensor, row: gl.tensor, live: gl.tensor, MATRIX: gl.constexpr, GEMM: gl.constexpr
) -> None:
    """`row` and `live` have the layout in which whole rows are written."""
    values = gl.convert_layout(values.to(out.dtype.element_ty), _rows_layout(GEMM.step_k if GEMM.is_up else 64))
    column = gl.arange(0, _SIDE, gl.SliceLayout(0, _rows_layout(GEMM.step_k if GEMM.is_up else 64)))
    gl.store(out + row.to(gl.int64)[:, None] * MATRIX.n + column[None, :], values, mask=live[:, None])


@jit
def _multiply(
    ring: Ring,
    step: gl.tensor,
    item: Item,
    tensors: gl.tuple,
    GROUP: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
    ACT: gl.constexpr,
) -> None:
    SUMS: gl.constexpr = sums_layout(_SIDE, 8 * _STEP_BYTES // GEMM.step_k)
    order, bias, out, out_scale = tensors
    expert, first_row, count, block = item
    first_n, second_n = _first_output(block, 0, GEMM), _first_output(block, 1, GEMM)
    at = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SUMS)) + GROUP * GROUP_ROWS
    place = (
        gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, _rows_layout(GEMM.step_k if GEMM.is_up else 64)))
        + GROUP * GROUP_ROWS
    )
    written = first_row + place if GEMM.is_up else gl.load(order + first_row + place, mask=place < count, other=0)
    if GEMM.largest > 0:
        first, second = _sum_scaled(ring, step, GROUP, MATRIX, GEMM)
    else:
        first, second = _sum_plainly(ring, step, GROUP, MATRIX, GEMM)
    if bias is not None:
        column = gl.arange(0, _SIDE, gl.SliceLayout(0, SUMS))
        first += load_bias(bias, expert, first_n + column, 0, 2 if GEMM.is_up else 1, MATRIX)[None, :]
        second += load_bias(bias, expert, second_n + column, 1 if GEMM.is_up else 0, 2 if GEMM.is_up else 1, MATRIX)[
            None, :
        ]
    if GEMM.is_up:
        first = activate(first, second, ACT)
        if GEMM.largest > 0:  # as `steps.scale_to_range` does it
            peak = gl.maximum(gl.max(gl.abs(first), 1), 1e-20)
            first *= gl.div_rn(gl.full([GROUP_ROWS], GEMM.largest, gl.float32, gl.SliceLayout(1, SUMS)), peak)[:, None]
            gl.store(out_scale + (first_row + at) * GEMM.blocks + block, peak * (1.0 / GEMM.largest), mask=at < count)
    else:
        _store(out + second_n, second, written, place < count, MATRIX, GEMM)
    _store(out + first_n, first, written, place < count, MATRIX, GEMM)


@jit
def _take_rows(
    ring: Ring,
    items: gl.tuple,
    tensors: gl.tuple,
    GROUP: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
    ACT: gl.constexpr,
) -> None:
    done = gl.to_tensor(0)
    item = Item(*receive_item(items, done, ITEM_FIELDS))
    while item.expert >= 0:
        step = done * (MATRIX.k // GEMM.step_k)
        if item.rows > GROUP * GROUP_ROWS:
            _multiply(ring, step, item, tensors, GROUP, MATRIX, GEMM, ACT)
        else:
            for nth in range(MATRIX.k // GEMM.step_k):
                await_full(ring.channel, step + nth)
                mark_empty(ring.channel, step + nth)
        done += 1
        item = Item(*receive_item(items, done, ITEM_FIELDS))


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
    GROUP: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
    ACT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = buffer_layout(8 * _STEP_BYTES // GEMM.step_k)
    rows = gl.allocate_shared_memory(x.dtype.element_ty, [_STAGES, _SIDE, GEMM.step_k], LAYOUT)
    sets = gl.allocate_shared_memory(x.dtype.element_ty, [_STAGES, 2 * _SIDE, GEMM.step_k], LAYOUT)
    scales = ()  # type: tuple
    for _ in gl.static_range(3 if GEMM.largest > 0 else 0):  # of the rows, and of the two sets
        scales = scales + (gl.allocate_shared_memory(gl.float32, [_STAGES, _SIDE], PLAIN),)
    ring = Ring(open_channel(_STAGES, THREADS + 1, 2), rows, sets, scales)
    items = open_items(_STAGES, 2)
    hopper.fence_async_shared()  # so that TMA finds the barriers set up
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tensors = order, bias, out, out_scale
    gl.warp_specialize(
        [
            (_take_rows, (ring, items, tensors, gl.constexpr(0), MATRIX, GEMM, ACT)),
            (_take_rows, (ring, items, tensors, gl.constexpr(1), MATRIX, GEMM, ACT)),
            (_load_items, ((x, x_stride, w, order, (x_scale, w_scale)), ring, items, tiles, GROUP, MATRIX, GEMM)),
        ],
        [4, 4],
        [232, 40],
    )
