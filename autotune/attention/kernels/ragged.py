"""Attention over a ragged batch: a program for each item of the schedule."""

import triton
import triton.language as tl

from autotune.attention.kernels.schedule import SLOTS, find_item, sight
from autotune.attention.kernels.softmax import LOG2_E, attend, head_scale, load_queries, load_sinks, store_rows
from autotune.compat.kernel_steps import admit_next, await_previous

UNSPECIALISED = ["table_stride", "pages", "sequences", "head_group", "k_scale_stride", "v_scale_stride"]


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_ragged(
    q: tl.tensor,  # [tokens, heads, key_dim]
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    schedule: tl.tensor,
    sinks: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,  # [tokens, heads, value_dim]
    lse: tl.tensor,
    part_out: tl.tensor,  # [slots, block_m, kv_heads, value_dim], float32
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
    sequences: tl.tensor,
    head_group: tl.tensor,
    H: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous(OVERLAP)
    admit_next(OVERLAP)  # only now, because the merge reads the schedule before it waits
    if tl.program_id(0) < tl.load(schedule + SLOTS) * H.kv_heads:
        item = find_item(schedule, tl.program_id(0), head_group, T.block_n if T.in_page else 1, H, T)
        request, kv_head, first_token, first_row, rows, _, begin, end, scratch, part = item
        row = first_row + tl.arange(0, T.block_m)
        token, head, live = first_token + row // H.group, kv_head * H.group + row % H.group, row < rows
        row_begin, row_end, clear_begin, clear_end = sight(item, row, H, T)
        results, log_sum = attend(
            queries=load_queries(q, q_strides, 0, token, head, live, H, T),
            k=k,
            v=v,
            k_strides=k_strides,
            v_strides=v_strides,
            table=table + request.to(tl.int64) * table_stride if H.page_size > 0 else None,
            pages=pages,
            kv_head=kv_head,
            begin=begin,
            end=end,
            row_begin=row_begin,
            row_end=row_end,
            clear_begin=clear_begin,
            clear_end=clear_end,
            sink=load_sinks(sinks, head, live & (request < sequences) & (part == 0)),
            scale=head_scale(scale, k_scale, k_scale_stride, kv_head),
            cap=cap,
            H=H,
            T=T,
        )
        value_scale = head_scale(out_scale, v_scale, v_scale_stride, kv_head)
        if scratch < 0:
            place = token * (H.kv_heads * H.group) + head
            store_rows(out, place, live, results, value_scale, H)
            if lse is not None:
                tl.store(lse + place, log_sum / LOG2_E, mask=live)
        else:
            place = (scratch * T.block_m + row - first_row) * H.kv_heads + kv_head
            store_rows(part_out, place, live, results, value_scale, H)
            tl.store(part_lse + place, log_sum, mask=live)
