"""Decode attention: a program takes one part of one request's keys.

A request in one part is written at once. The others go to scratch, which depends only on the slots, and are merged
by a second launch.
"""

import triton
import triton.language as tl

from autotune.attention.kernels.plan import PLAN_ARGUMENTS, find, key_range
from autotune.attention.kernels.softmax import (
    LOG2_E,
    attend,
    head_scale,
    last_chosen,
    load_queries,
    load_sinks,
    store_rows,
    tile_origin,
)
from autotune.compat.kernel_steps import admit_next, await_previous


@triton.jit(do_not_specialize=[*PLAN_ARGUMENTS, "table_stride", "pages", "k_scale_stride", "v_scale_stride"])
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
    pages: tl.tensor,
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
    request, first_slot, parts = find(lengths, starts, (batch, capacity, aim, least_tiles), slot, H, T.block_n)
    if parts > 0:
        first, last = key_range(lengths, starts, request, True, capacity, H)
        origin = tile_origin(first, T)
        span = tl.cdiv(tl.cdiv(last - origin, T.block_n), parts) * T.block_n
        begin = origin + (slot - first_slot) * span
        end = tl.minimum(begin + span, last)
        if T.in_page:
            begin = tl.maximum(begin, first)
        table += request.to(tl.int64) * table_stride
        if H.sparse:
            end = last_chosen(table, begin, end)
        row_end = last - (H.queries - 1) + query
        row_begin = row_end - H.window if H.window > 0 else row_end * 0
        results, log_sum = attend(
            queries=load_queries(q, q_strides, request, query, head, live, H, T),
            k=k,
            v=v,
            k_strides=k_strides,
            v_strides=v_strides,
            table=table,
            pages=pages,
            kv_head=kv_head,
            begin=begin,
            end=end,
            row_begin=row_begin,
            row_end=row_end,
            clear_begin=last - H.window if H.window > 0 else 0,
            clear_end=tl.minimum(end, last - (H.queries - 1)),
            sink=load_sinks(sinks, head, live & (slot == first_slot)),
            scale=head_scale(scale, k_scale, k_scale_stride, kv_head),
            cap=cap,
            H=H,
            T=T,
        )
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
