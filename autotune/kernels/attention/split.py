"""Decode attention, with the work divided on the device.

Under a CUDA graph the host does not know the lengths, so it launches a fixed number of slots, and each program
works out the same plan from the real lengths: cut the requests into parts of about equal size, one to a slot. A
request in one part is written at once; the others are merged by a second launch. Scratch depends only on the slots.
"""

import triton
import triton.language as tl

from autotune.kernels.attention.softmax import (
    LOG2_E,
    attend,
    head_scale,
    load_queries,
    load_sinks,
    store_rows,
    tile_origin,
)
from autotune.kernels.common import admit_next, await_previous

PLAN_BLOCK = tl.constexpr(128)  # requests in one step of the plan


@triton.jit
def _key_range(
    lengths: tl.tensor, starts: tl.tensor, request: tl.tensor, live: tl.tensor, capacity: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that any of a request's queries sees."""
    end = tl.minimum(tl.maximum(tl.load(lengths + request, mask=live, other=0), 0), capacity).to(tl.int32)
    begin = end * 0
    if starts is not None:
        begin = tl.minimum(tl.maximum(tl.load(starts + request, mask=live, other=0), 0), end).to(tl.int32)
    if H.window > 0:
        begin = tl.maximum(begin, end - (H.queries - 1) - H.window)
    return begin, end


@triton.jit
def _tiles(
    lengths: tl.tensor, starts: tl.tensor, first: tl.tensor, plan: tl.tuple, H: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    batch, capacity, _, _ = plan
    request = first + tl.arange(0, PLAN_BLOCK)
    begin, end = _key_range(lengths, starts, request, request < batch, capacity, H)
    return request, tl.cdiv(end - begin, BLOCK_N)


@triton.jit
def _find(
    lengths: tl.tensor,
    starts: tl.tensor,
    plan: tl.tuple,
    wanted: tl.tensor,
    BY_SLOT: tl.constexpr,
    H: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request that has the wanted slot, or is the wanted one; its first slot; and its parts, 0 if there is none.

    A request has at most one part more than its share of the aim, so `aim + batch` slots always suffice.
    """
    batch, _, aim, least_tiles = plan
    total = 0
    for first in range(0, batch, PLAN_BLOCK):
        total += tl.sum(_tiles(lengths, starts, first, plan, H, BLOCK_N)[1])
    size = tl.maximum(tl.cdiv(total, aim), least_tiles)

    found = tl.zeros((), tl.int64)  # the three answers in 21 bits each, so that one sum brings them all
    used = 0
    for first in range(0, batch, PLAN_BLOCK):
        request, tiles = _tiles(lengths, starts, first, plan, H, BLOCK_N)
        parts = tl.where(request < batch, tl.maximum((tiles + size // 4) // size, 1), 0)
        slot = used + tl.cumsum(parts, 0) - parts
        hit = (slot <= wanted) & (wanted < slot + parts) if BY_SLOT else request == wanted
        found += tl.sum(tl.where(hit, request.to(tl.int64) << 42 | slot.to(tl.int64) << 21 | parts, 0))
        if first + PLAN_BLOCK < batch:
            used += tl.sum(parts)
    return (found >> 42).to(tl.int32), (found >> 21 & 0x1FFFFF).to(tl.int32), (found & 0x1FFFFF).to(tl.int32)


_UNSPECIALISED = ["batch", "capacity", "aim", "least_tiles", "table_stride", "k_scale_stride", "v_scale_stride"]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def attend_parts(
    q: tl.tensor,  # [batch, queries, heads, key_dim]
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    sinks: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,  # [batch, queries, heads, value_dim]
    lse: tl.tensor,
    part_out: tl.tensor,  # [slots, queries, heads, value_dim], float32
    part_lse: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_scale_stride: tl.tensor,
    v_scale_stride: tl.tensor,
    scale: tl.tensor,
    out_scale: tl.tensor,
    cap: tl.tensor,
    table_stride: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    aim: tl.tensor,  # the parts that would fill the GPU
    least_tiles: tl.tensor,
    H: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = H.queries * H.group
    BLOCKS: tl.constexpr = (ROWS + T.block_m - 1) // T.block_m
    HEADS: tl.constexpr = H.kv_heads * H.group
    # Neighbouring programs take the heads of the same tokens, which lie side by side in memory.
    slot = tl.program_id(0) // (BLOCKS * H.kv_heads)
    kv_head = tl.program_id(0) // BLOCKS % H.kv_heads
    row = tl.program_id(0) % BLOCKS * T.block_m + tl.arange(0, T.block_m)
    query, head, live = row // H.group, kv_head * H.group + row % H.group, row < ROWS
    await_previous(OVERLAP)
    admit_next(OVERLAP)  # only now, because the merge reads the lengths before it waits
    request, first_slot, parts = _find(lengths, starts, (batch, capacity, aim, least_tiles), slot, True, H, T.block_n)
    if parts > 0:
        first, last = _key_range(lengths, starts, request, True, capacity, H)
        origin = tile_origin(first, T)
        span = tl.cdiv(tl.cdiv(last - origin, T.block_n), parts) * T.block_n
        begin = origin + (slot - first_slot) * span
        end = tl.minimum(begin + span, last)
        if T.in_page:
            begin = tl.maximum(begin, first)
        row_end = last - (H.queries - 1) + query
        row_begin = row_end - H.window if H.window > 0 else row_end * 0
        results, log_sum = attend(
            load_queries(q, q_strides, request, query, head, live, H, T), k, v, k_strides, v_strides,
            table + request.to(tl.int64) * table_stride, kv_head, begin, end, row_begin, row_end,
            last - H.window if H.window > 0 else 0, tl.minimum(end, last - (H.queries - 1)),
            load_sinks(sinks, head, live & (slot == first_slot)), head_scale(scale, k_scale, k_scale_stride, kv_head),
            cap, H, T,
        )  # fmt: skip
        value_scale = head_scale(out_scale, v_scale, v_scale_stride, kv_head)
        if parts == 1:
            place = (request * H.queries + query) * HEADS + head
            store_rows(out, place, live, results, value_scale, H)
            if lse is not None:
                tl.store(lse + place, log_sum / LOG2_E, mask=live)
        else:
            place = (slot * H.queries + query) * HEADS + head
            store_rows(part_out, place, live, results, value_scale, H)
            tl.store(part_lse + place, log_sum, mask=live)


@triton.jit(do_not_specialize=_UNSPECIALISED)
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
    H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = H.queries * H.kv_heads * H.group
    request = tl.program_id(0)
    row = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    inside = (row < ROWS)[:, None] & (column < H.value_dim)[None, :]
    admit_next(OVERLAP)
    _, first_slot, parts = _find(lengths, starts, (batch, capacity, aim, least_tiles), request, False, H, BLOCK_N)
    if parts > 1:
        await_previous(OVERLAP)
        # Each of the BLOCK_PARTS lanes keeps its own running sum, so that the loop has no reduction to wait for.
        top = tl.full((BLOCK_PARTS, BLOCK_ROWS, 1), -float("inf"), tl.float32)
        mass = tl.zeros((BLOCK_PARTS, BLOCK_ROWS, 1), tl.float32)
        sums = tl.zeros((BLOCK_PARTS, BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for first in range(0, parts, BLOCK_PARTS):
            part = first + tl.arange(0, BLOCK_PARTS)[:, None, None]
            place = (first_slot + part).to(tl.int64) * ROWS + row[None, :, None]
            log_sum = tl.load(part_lse + place, mask=(part < parts) & (row < ROWS)[None, :, None], other=-float("inf"))
            values = tl.load(
                part_out + place * H.value_dim + column[None, None, :],
                mask=(part < parts) & inside[None, :, :],
                other=0.0,
            )
            new_top = tl.maximum(top, log_sum)
            fade, weight = _relative(top, new_top), _relative(log_sum, new_top)
            top, mass, sums = new_top, mass * fade + weight, sums * fade + values * weight
        best = tl.max(top, 0)
        fade = _relative(top, best[None, :, :])
        total = tl.sum(mass * fade, 0)
        result = tl.sum(sums * fade, 0) * tl.where(total == 0, 0.0, 1 / total)
        target = request.to(tl.int64) * ROWS + row[:, None]
        tl.store(out + target * H.value_dim + column[None, :], result.to(out.dtype.element_ty), mask=inside)
        if lse is not None:
            tl.store(
                lse + target, (best + tl.log2(total)) / LOG2_E, mask=(row < ROWS)[:, None] & (tl.program_id(2) == 0)
            )
    elif request == batch - 1:
        await_previous(OVERLAP)  # whoever waits for this kernel takes the one before it for finished too


@triton.jit
def _relative(score: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.exp2(score - tl.where(top == -float("inf"), 0.0, top))
