"""Merges the parts of the requests that were split.

A request's result is cut into chunks, which the programs of all its slots share. So each program reads about one
slot's worth of scratch, whether one request has hundreds of parts or hundreds have two.
"""

import triton
import triton.language as tl

from autotune.attention.kernels.plan import PLAN_ARGUMENTS, find, look
from autotune.attention.kernels.schedule import SPLIT_SLOTS, read_record
from autotune.attention.kernels.softmax import LOG2_E
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait

DEPTH = tl.constexpr(4)  # parts that one thread asks for at once


@triton.jit
def _relative(score: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    return tl.exp2(score - tl.where(row_max == -float("inf"), 0.0, row_max))


@triton.jit
def _merge_chunks(
    tensors: tl.tuple,
    share: tl.tuple,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Merges in tiles of [lanes, rows, columns]. A lane keeps its own running sum, so only the end needs a reduction.

    A slot holds a whole request, or with `BLOCK_M` that many of its rows for each KV head.
    """
    ROWS: tl.constexpr = (BLOCK_M if BLOCK_M > 0 else HEADS.queries * HEADS.group) * HEADS.kv_heads
    COLUMNS: tl.constexpr = SPAN if SPAN < TILE // LANES else TILE // LANES
    BLOCK_ROWS: tl.constexpr = TILE // LANES // COLUMNS
    ACROSS: tl.constexpr = (HEADS.value_dim + COLUMNS - 1) // COLUMNS
    out, lse, part_out, part_lse = tensors
    first_token, first_row, live_rows, first_slot, parts, me, sharers = share
    rows = live_rows * HEADS.kv_heads if BLOCK_M > 0 else ROWS
    for chunk in range(me, (rows + BLOCK_ROWS - 1) // BLOCK_ROWS * ACROSS, sharers):
        row = chunk // ACROSS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :, None]
        column = chunk % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
        inside = (row < rows) & (column < HEADS.value_dim)
        row_max = tl.full((LANES, BLOCK_ROWS, 1), -float("inf"), tl.float32)
        row_sum = tl.zeros((LANES, BLOCK_ROWS, 1), tl.float32)
        sums = tl.zeros((LANES, BLOCK_ROWS, COLUMNS), tl.float32)
        for first in range(0, parts, LANES * DEPTH):
            log_sums = ()  # type: tuple
            values = ()  # type: tuple
            for step in tl.static_range(DEPTH):
                part = first + step * LANES + tl.arange(0, LANES)[:, None, None]
                place = (first_slot + part).to(tl.int64) * ROWS + row
                log_sum = tl.load(part_lse + place, mask=(part < parts) & (row < rows), other=-float("inf"))
                value = tl.load(part_out + place * HEADS.value_dim + column, mask=(part < parts) & inside, other=0.0)
                log_sums, values = log_sums + (log_sum,), values + (value,)
            new_max = row_max
            for step in tl.static_range(DEPTH):
                new_max = tl.maximum(new_max, log_sums[step])
            rescale = _relative(row_max, new_max)
            row_max, row_sum, sums = new_max, row_sum * rescale, sums * rescale
            for step in tl.static_range(DEPTH):
                weight = _relative(log_sums[step], row_max)
                row_sum, sums = row_sum + weight, sums + values[step] * weight
        best = tl.max(row_max, 0, keep_dims=True)
        shares = _relative(row_max, best)
        total = tl.sum(row_sum * shares, 0, keep_dims=True)
        result = tl.sum(sums * shares, 0, keep_dims=True) * tl.where(total == 0, 0.0, 1 / total)
        own = row
        if BLOCK_M > 0:
            own = first_row + row // HEADS.kv_heads
            own = (own // HEADS.group * HEADS.kv_heads + row % HEADS.kv_heads) * HEADS.group + own % HEADS.group
        target = first_token.to(tl.int64) * (HEADS.kv_heads * HEADS.group) + own
        tl.store(out + target * HEADS.value_dim + column, result.to(out.dtype.element_ty), mask=inside)
        if lse is not None:
            tl.store(lse + target, (best + tl.log2(total)) / LOG2_E, mask=(row < rows) & (chunk % ACROSS == 0))


@triton.jit
def _merge(
    tensors: tl.tuple,
    share: tl.tuple,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    _, _, _, _, parts, _, _ = share
    if parts <= DEPTH:
        _merge_chunks(tensors, share, 1, TILE, SPAN, BLOCK_M, HEADS)
    elif parts <= 4 * DEPTH:
        _merge_chunks(tensors, share, 4, TILE, SPAN, BLOCK_M, HEADS)
    elif parts <= 16 * DEPTH:
        _merge_chunks(tensors, share, 16, TILE, SPAN, BLOCK_M, HEADS)
    else:
        _merge_chunks(tensors, share, 64, TILE, SPAN, BLOCK_M, HEADS)


@triton.jit(do_not_specialize=[*PLAN_ARGUMENTS, "mergers"])
def merge_parts(
    lengths: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    aim: tl.tensor,
    least_tiles: tl.tensor,
    mergers: tl.tensor,  # programs for each slot
    HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TILE: tl.constexpr,  # elements
    SPAN: tl.constexpr,  # the widest that a chunk may be
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    plan = (batch, capacity, aim, least_tiles)
    given = lengths, starts, look(lengths, starts, plan, HEADS)
    request, first_slot, parts = find(given, plan, tl.program_id(0) // mergers, HEADS, BLOCK_N)
    if parts > 1:
        pdl_wait(PDL)
        me = tl.program_id(0) - first_slot * mergers
        share = (request * HEADS.queries, 0, 0, first_slot, parts, me, parts * mergers)
        _merge((out, lse, part_out, part_lse), share, TILE, SPAN, 0, HEADS)
    elif tl.program_id(0) == tl.num_programs(0) - 1:
        pdl_wait(PDL)  # whoever waits for this kernel takes the one before it for finished too


@triton.jit(do_not_specialize=["most_slots"])
def merge_scheduled(
    schedule: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    most_slots: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges the parts of a schedule. The slots that it has split share all programs."""
    pdl_launch_dependents(PDL)
    slots = tl.load(schedule + SPLIT_SLOTS)
    mergers = tl.num_programs(0) // tl.maximum(slots, 1)
    slot = tl.program_id(0) // mergers
    if slot < slots:
        first_token, count, _, _, _, _, parts, first_split = read_record(schedule, most_slots + slot)
        tile = (slot - first_split) // parts
        first_slot, rows = first_split + tile * parts, tl.minimum(count * HEADS.group - tile * BLOCK_M, BLOCK_M)
        me = tl.program_id(0) - first_slot * mergers
        pdl_wait(PDL)
        share = (first_token, tile * BLOCK_M, rows, first_slot, parts, me, parts * mergers)
        _merge((out, lse, part_out, part_lse), share, TILE, SPAN, BLOCK_M, HEADS)
    elif tl.program_id(0) == tl.num_programs(0) - 1:
        pdl_wait(PDL)
