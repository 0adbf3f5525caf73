"""Attention over a ragged batch. Sequence s owns the tiles from `first_row(s) // block_m + s` on.

That numbering needs no prefix sum and no longest length, and wastes at most one program a sequence. Tokens after
the last sequence count as one more, with no keys, so that they come out as zeros.
"""

import triton
import triton.language as tl

from autotune.attention.kernels.plan import within
from autotune.attention.kernels.softmax import LOG2_E, attend, head_scale, load_queries, load_sinks, store_rows

SEARCH_BLOCK = tl.constexpr(256)


@triton.jit
def _first_tile(first_token: tl.tensor, sequence: tl.tensor, H: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return (first_token.to(tl.int64) * H.group // T.block_m).to(tl.int32) + sequence


@triton.jit(
    do_not_specialize=[
        "table_stride",
        "pages",
        "sequences",
        "tokens",
        "capacity",
        "tiles",
        "head_group",
        "k_scale_stride",
        "v_scale_stride",
    ]
)
def attend_ragged(
    q: tl.tensor,  # [tokens, heads, key_dim]
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,  # None when the lengths are given
    lengths: tl.tensor,
    sinks: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    out: tl.tensor,  # [tokens, heads, value_dim]
    lse: tl.tensor,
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
    tokens: tl.tensor,
    capacity: tl.tensor,  # the keys that the table, or the packed tensor, holds
    tiles: tl.tensor,
    head_group: tl.tensor,
    H: tl.constexpr,
    T: tl.constexpr,
) -> None:
    # Last tiles first, since under a causal mask they have the most keys.
    tile = tiles - 1 - tl.program_id(0) // head_group % tiles
    kv_head = tl.program_id(0) // (head_group * tiles) * head_group + tl.program_id(0) % head_group
    sequence = tl.zeros((), tl.int32)
    for first in range(1, sequences + 1, SEARCH_BLOCK):
        other = first + tl.arange(0, SEARCH_BLOCK)
        offsets = within(tl.load(q_offsets + other, mask=other <= sequences, other=0), tokens)
        sequence += tl.sum(((other <= sequences) & (_first_tile(offsets, other, H, T) <= tile)).to(tl.int32))

    is_real = sequence < sequences
    first_token = within(tl.load(q_offsets + sequence), tokens)
    count = within(tl.load(q_offsets + sequence + 1, mask=is_real, other=tokens), tokens) - first_token
    first_row = (tile - _first_tile(first_token, sequence, H, T)) * T.block_m
    if (first_row >= 0) & (first_row < count * H.group):
        first_key = 0  # positions count from the start of the packed tensor, or of the sequence's pages
        if k_offsets is None:
            last_key = tl.load(lengths + sequence, mask=is_real, other=0)
        else:
            offset = tl.load(k_offsets + sequence)
            last_key = tl.load(k_offsets + sequence + 1, mask=is_real, other=0)
            if H.page_size > 0:
                last_key -= offset
            else:
                first_key = within(offset, capacity)
        last_key = within(last_key, capacity)

        row = first_row + tl.arange(0, T.block_m)
        query, head, live = row // H.group, kv_head * H.group + row % H.group, row < count * H.group
        # The last query stands at the last key. `low` and `high` are where the tile's first and last queries stand.
        stand = last_key - count
        low = stand + first_row // H.group
        high = stand + tl.minimum((first_row + T.block_m - 1) // H.group, count - 1)
        BACK: tl.constexpr = H.window - 1 if H.window > 0 else 1 << 29
        AHEAD: tl.constexpr = 1 if H.causal else BACK + 1
        end = tl.minimum(high + AHEAD, last_key)
        results, log_sum = attend(
            queries=load_queries(q, q_strides, 0, first_token + query, head, live, H, T),
            k=k,
            v=v,
            k_strides=k_strides,
            v_strides=v_strides,
            table=table + sequence.to(tl.int64) * table_stride if H.page_size > 0 else None,
            pages=pages,
            kv_head=kv_head,
            begin=tl.maximum(low - BACK, first_key),
            end=end,
            row_begin=stand + query - BACK,
            row_end=stand + query + AHEAD,
            clear_begin=high - BACK,
            clear_end=tl.minimum(low + AHEAD, end),
            sink=load_sinks(sinks, head, live & is_real),
            scale=head_scale(scale, k_scale, k_scale_stride, kv_head),
            cap=cap,
            H=H,
            T=T,
        )
        place = (first_token + query) * (H.kv_heads * H.group) + head
        store_rows(out, place, live, results, head_scale(out_scale, v_scale, v_scale_stride, kv_head), H)
        if lse is not None:
            tl.store(lse + place, log_sum / LOG2_E, mask=live)
