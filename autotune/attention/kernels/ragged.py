"""Attention over a ragged batch: a program for each item of the schedule."""

import triton
import triton.language as tl

from autotune.attention.kernels.schedule import SLOTS, find_item, visible_keys
from autotune.attention.kernels.softmax import (
    LOG2_E,
    SCALE_STRIDES,
    attend,
    head_scale,
    load_queries,
    load_sinks,
    query_rows,
    store_rows,
)
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait

UNSPECIALISED = ["table_stride", "pages", "sequences", "head_group", *SCALE_STRIDES]


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_ragged(
    q: tl.tensor,  # [tokens, heads, key_dim]
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    schedule: tl.tensor,
    sinks: tl.tensor,
    q_scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,  # [tokens, heads, value_dim]
    lse: tl.tensor,
    part_out: tl.tensor,  # [slots, block_m, kv_heads, value_dim], float32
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
    sequences: tl.tensor,
    head_group: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # only now, because the merge reads the schedule before it waits
    if tl.program_id(0) < tl.load(schedule + SLOTS) * HEADS.kv_heads:
        item = find_item(schedule, tl.program_id(0), head_group, TILING.block_n if TILING.in_page else 1, HEADS, TILING)
        row = item.first_row + tl.arange(0, TILING.block_m)
        token = item.first_token + row // HEADS.group
        head = item.kv_head * HEADS.group + row % HEADS.group
        live = row < item.rows
        row_begin, row_end, clear_begin, clear_end = visible_keys(item, row, HEADS, TILING)
        results, log_sum = attend(
            queries=load_queries(query_rows(q, q_strides, 0, token, head, TILING), None, live, HEADS),
            k=k,
            v=v,
            k_strides=k_strides,
            v_strides=v_strides,
            table=table + item.request.to(tl.int64) * table_stride if HEADS.page_size > 0 else None,
            pages=pages,
            kv_head=item.kv_head,
            begin=item.begin,
            end=item.end,
            row_begin=row_begin,
            row_end=row_end,
            clear_begin=clear_begin,
            clear_end=clear_end,
            sink=load_sinks(sinks, head, live & (item.request < sequences) & (item.part == 0)),
            scale=head_scale(
                head_scale(scale, k_scale, k_scale_stride, item.kv_head), q_scale, q_scale_stride, item.kv_head
            ),
            cap=cap,
            HEADS=HEADS,
            TILING=TILING,
        )
        value_scale = head_scale(out_scale, v_scale, v_scale_stride, item.kv_head)
        if item.scratch < 0:
            place = token * (HEADS.kv_heads * HEADS.group) + head
            store_rows(out, place, live, results, value_scale, HEADS)
            if lse is not None:
                tl.store(lse + place, log_sum / LOG2_E, mask=live)
        else:
            place = (item.scratch * TILING.block_m + row - item.first_row) * HEADS.kv_heads + item.kv_head
            store_rows(part_out, place, live, results, value_scale, HEADS)
            tl.store(part_lse + place, log_sum, mask=live)
