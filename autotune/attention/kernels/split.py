"""Decode attention: a program takes one part of one request's keys.

A request in one part is written at once. The others go to scratch, which depends only on the slots, and are merged
by a second launch.

At a few requests the time is a chain of latencies. So a program plans, and calls its first keys into L2, before it
waits for the launch before it.
"""

import triton
import triton.language as tl

from autotune.attention.kernels.plan import PLAN_ARGUMENTS, PLAN_BLOCK, differ, find, key_range, look, pick
from autotune.attention.kernels.softmax import (
    LOG2_E,
    SCALE_STRIDES,
    attend,
    head_scale,
    last_chosen,
    load_queries,
    load_sinks,
    prefetch_keys,
    query_rows,
    store_rows,
    tile_origin,
)
from autotune.attention.kernels.twins import load_twin_queries, own_columns
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait

_EARLY_BATCH = tl.constexpr(32)  # With more requests, most programs start after the launch before has ended.


@triton.jit
def _part_of(given: tl.tuple, plan: tl.tuple, slot: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Returns what `find` does, then where the slot's keys begin and end, and where those of its request end."""
    request, first_slot, parts = find(given, plan, slot, HEADS, TILING.block_n)
    lengths, starts, seen = given
    if HEADS.sparse or request >= PLAN_BLOCK:
        first, last = key_range(lengths, starts, request, True, plan[1], HEADS)
    else:
        first, last = pick(seen, request)
    origin = tile_origin(first, TILING)
    span = tl.cdiv(tl.cdiv(last - origin, TILING.block_n), tl.maximum(parts, 1)) * TILING.block_n
    begin = origin + (slot - first_slot) * span
    return request, first_slot, parts, tl.maximum(begin, first), tl.minimum(begin + span, last), last


@triton.jit(do_not_specialize=[*PLAN_ARGUMENTS, "table_stride", "pages", *SCALE_STRIDES])
def attend_parts(
    q: tl.tensor,  # [batch, queries, heads, key_dim]
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    sinks: tl.tensor,
    q_scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,  # [batch, queries, heads, value_dim]
    lse: tl.tensor,
    part_out: tl.tensor,  # [slots, queries, heads, value_dim], float32
    part_lse: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    q_scale_stride: tl.tensor,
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
    q_rope: tl.tensor,  # With it, q has only the latent's columns.
    q_rope_strides: tl.tuple,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = HEADS.queries * HEADS.group
    BLOCKS: tl.constexpr = (ROWS + TILING.block_m - 1) // TILING.block_m
    ALL_HEADS: tl.constexpr = HEADS.kv_heads * HEADS.group
    AT_ONCE: tl.constexpr = 1 + TILING.twins
    # Neighbouring programs take the heads of the same tokens, which lie side by side in memory.
    slot = tl.program_id(0) // (BLOCKS * HEADS.kv_heads // AT_ONCE)
    kv_head = tl.program_id(0) // BLOCKS * AT_ONCE % HEADS.kv_heads
    row = tl.program_id(0) % BLOCKS * TILING.block_m + tl.arange(0, TILING.block_m)
    live, own_head = row < AT_ONCE * ROWS, kv_head
    if TILING.twins:
        twin, row = row // ROWS % 2, row % ROWS
        own_head = kv_head + twin
    query, head = row // HEADS.group, own_head * HEADS.group + row % HEADS.group
    plan = batch, capacity, aim, least_tiles
    is_early = batch <= _EARLY_BATCH
    if TILING.keys_ahead > 0:
        seen = look(lengths, starts, (tl.where(is_early, batch, 0),) + plan[1:], HEADS, EARLY=True)
        request, first_slot, parts, begin, end, last = (0 * slot,) * 6
        if is_early:
            request, first_slot, parts, begin, end, last = _part_of((lengths, starts, seen), plan, slot, HEADS, TILING)
        if parts > 0:
            own_pages = table + request.to(tl.int64) * table_stride
            for nth in tl.static_range(AT_ONCE):
                prefetch_keys(k, v, k_strides, v_strides, own_pages, pages, kv_head + nth, begin, end, HEADS, TILING)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # only now, because the merge reads the lengths before it waits
    now = look(lengths, starts, plan, HEADS)
    if TILING.keys_ahead == 0 or ~is_early | differ(seen, now):
        request, first_slot, parts, begin, end, last = _part_of((lengths, starts, now), plan, slot, HEADS, TILING)
    if parts > 0:
        table += request.to(tl.int64) * table_stride
        if HEADS.sparse:
            end = last_chosen(table, begin, end)
        row_end = last - (HEADS.queries - 1) + query
        row_begin = row_end - HEADS.window if HEADS.window > 0 else row_end * 0
        rows = query_rows(q, q_strides, request, query, head, TILING)
        ropes = None if q_rope is None else query_rows(q_rope, q_rope_strides, request, query, head, TILING)
        results, log_sum = attend(
            queries=load_twin_queries(rows, live, twin, HEADS.key_dim)
            if TILING.twins
            else load_queries(rows, ropes, live, HEADS),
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
            clear_begin=last - HEADS.window if HEADS.window > 0 else 0,
            clear_end=tl.minimum(end, last - (HEADS.queries - 1)),
            sink=load_sinks(sinks, head, live & (slot == first_slot)),
            scale=head_scale(head_scale(scale, k_scale, k_scale_stride, own_head), q_scale, q_scale_stride, own_head),
            cap=cap,
            HEADS=HEADS,
            TILING=TILING,
        )
        value_scale = head_scale(out_scale, v_scale, v_scale_stride, own_head[:, None] if TILING.twins else own_head)
        if TILING.twins:
            results = (own_columns(results[0], twin),)
        if parts == 1:
            place = (request * HEADS.queries + query) * ALL_HEADS + head
            store_rows(out, place, live, results, value_scale, HEADS)
            if lse is not None:
                tl.store(lse + place, log_sum / LOG2_E, mask=live)
        else:
            place = (slot * HEADS.queries + query) * ALL_HEADS + head
            store_rows(part_out, place, live, results, value_scale, HEADS)
            tl.store(part_lse + place, log_sum, mask=live)
