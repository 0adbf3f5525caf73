"""How a batch with any mix of prompts and decodes is divided, on the device.

A request's (query, head) rows are cut into tiles. If a tile would take longer than an SM's share of the batch,
the request's keys are cut into parts. Each part of each tile is a slot, and a slot has an item for each KV head.
Requests with longer items come first, so that short ones fill the end.

The schedule is a table of records: a header, one for each slot, and one for each slot of the split requests alone, in
the order of their scratch. The slots of a request all hold its record.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from autotune.attention.kernels.plan import within
from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait

RECORD = tl.constexpr(8)  # integers
NEXT_ITEM, SLOTS, SPLIT_SLOTS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # of the header
_BLOCK = tl.constexpr(128)  # requests in one step
_FAR = tl.constexpr(1 << 29)


@dataclass(frozen=True)
class Tile(Constants):
    """All that the schedule knows of a config, so that many configs share its compiled kernel."""

    block_m: int
    block_n: int


class Item(NamedTuple):
    """One program's work: a tile of one request's (query, head) rows for one KV head, over a range of its keys."""

    request: tl.tensor  # -1 ends the work of a persistent program
    kv_head: tl.tensor
    first_token: tl.tensor  # of the request
    first_row: tl.tensor  # of the tile, within the request
    rows: tl.tensor  # of the request
    first_position: tl.tensor  # of the request's first query, among its keys
    begin: tl.tensor  # of the keys
    end: tl.tensor
    scratch: tl.tensor  # the slot for a partial result, or -1 where the request is not split
    part: tl.tensor


@triton.jit
def _extent(batch: tl.tuple, request: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Returns a request's first token, its queries, and the range of its keys in the packed tensor or its pages.

    Tokens after the last sequence count as one more, with no keys, so that they come out as zeros.
    """
    q_offsets, k_offsets, lengths, starts, sequences, tokens, capacity = batch
    is_real = request < sequences
    if q_offsets is None:
        first_token, count = request * HEADS.queries, tl.where(is_real, HEADS.queries, 0)
    else:
        first_token = within(tl.load(q_offsets + request, mask=request <= sequences, other=tokens), tokens)
        count = tl.maximum(
            within(tl.load(q_offsets + request + 1, mask=is_real, other=tokens), tokens) - first_token, 0
        )
    first_key = request * 0
    if HEADS.sparse:
        last_key = first_key + capacity
    elif k_offsets is None:
        last_key = tl.load(lengths + request, mask=is_real, other=0)
    else:
        offset = tl.load(k_offsets + request, mask=is_real, other=0)
        last_key = tl.load(k_offsets + request + 1, mask=is_real, other=0)
        if HEADS.page_size > 0:
            last_key -= offset
        else:
            first_key = within(offset, capacity)
    last_key = within(last_key, capacity)
    if starts is not None:
        first_key = within(tl.load(starts + request, mask=is_real, other=0), last_key)
    return first_token, count, first_key, last_key


@triton.jit
def _work(
    batch: tl.tuple, request: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a request's tiles of rows, and the tiles of keys that the mean one of them sees."""
    _, count, first_key, last_key = _extent(batch, request, HEADS)
    keys = last_key - first_key - (count // 2 if HEADS.causal else 0)
    if HEADS.window > 0:
        keys = tl.minimum(keys, HEADS.window * (1 if HEADS.causal else 2) + TILING.block_m // HEADS.group)
    return tl.cdiv(count * HEADS.group, TILING.block_m), tl.cdiv(tl.maximum(keys, 0), TILING.block_n)


@triton.jit
def _parts(length: tl.tensor, rate: tl.tensor, rounds_up: tl.tensor, least_tiles: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum((length * rate).to(tl.int32) + rounds_up, length // least_tiles), 1)


@triton.jit
def _urgency(
    batch: tl.tuple,
    request: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    rate: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns the length by which a request takes its turn.

    A prompt's last tile sees more keys than its mean one. Where it takes half a share, it would end the batch late.
    """
    if HEADS.causal and HEADS.queries == 0 and HEADS.window == 0:
        _, count, _, _ = _extent(batch, request, HEADS)
        longest = length + tl.cdiv(count // 2, TILING.block_n) + 1
        length = tl.where((count > TILING.block_n) & (longest * rate > 0.5 * parts), longest, length)
    return length // parts


@triton.jit
def _needs_halving(
    batch: tl.tuple,
    aim: tl.tensor,
    rate: tl.tensor,
    least_tiles: tl.tensor,
    most_split: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Tells whether long items of like length would fill one wave and a bit, which takes as long as two."""
    alike, halved = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, tl.num_programs(0), _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        (tiles, length), (_, count, _, _) = _work(batch, request, HEADS, TILING), _extent(batch, request, HEADS)
        parts = _parts(length, 2 * rate, 1, least_tiles)
        is_alike = length * TILING.block_n >= 2 * count if HEADS.causal else True
        alike += tl.where((length * rate > 0.5) & (parts > 1) & is_alike, tiles, 0)
        halved += tl.where(parts > 1, 1.0 * tiles * parts, 0.0)
    return (tl.sum(alike) > aim) & (tl.sum(halved) <= most_split)


@triton.jit
def _place(
    batch: tl.tuple,
    aim: tl.tensor,
    least_tiles: tl.tensor,
    most_split: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Returns this program's request's parts, first slot and first slot of scratch, and the batch's counts of both.

    Only the parts of long requests take scratch, and there are no more of them than `most_split`.
    """
    me, requests = tl.program_id(0), tl.num_programs(0)
    work = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, requests, _BLOCK):
        tiles, length = _work(batch, first + tl.arange(0, _BLOCK), HEADS, TILING)
        work += tiles * (length + 1.0)  # to begin and end an item costs about a tile
    rate = aim / tl.maximum(tl.sum(work), 1.0)

    # Rounding up shortens the longest items, but helps only if all long ones still run at once.
    long = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, requests, _BLOCK):
        tiles, length = _work(batch, first + tl.arange(0, _BLOCK), HEADS, TILING)
        long += tl.where(length * rate > 0.5, 1.0 * tiles * _parts(length, rate, 1, least_tiles), 0.0)
    rounds_up = (tl.sum(long) <= aim).to(tl.int32)

    if most_split > aim + 1 and _needs_halving(batch, aim, rate, least_tiles, most_split, HEADS, TILING):
        rate, rounds_up = 2 * rate, 1

    _, my_length = _work(batch, me, HEADS, TILING)
    my_parts = _parts(my_length, rate, rounds_up, least_tiles)
    my_urgency = _urgency(batch, me, my_length, my_parts, rate, HEADS, TILING)
    counts = tl.zeros((4, _BLOCK), tl.int64)
    which = tl.arange(0, 4)[:, None]
    for first in range(0, requests, _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        tiles, length = _work(batch, request, HEADS, TILING)
        parts = _parts(length, rate, rounds_up, least_tiles)
        lead = _urgency(batch, request, length, parts, rate, HEADS, TILING) - my_urgency
        is_before = (lead > 0) | ((lead == 0) & (request < me))
        counts += tl.where(
            (is_before[None, :] | (which >= 2)) & ((parts > 1)[None, :] | (which % 2 == 0)), tiles * parts, 0
        )
    ahead, totals = tl.split(tl.trans(tl.reshape(tl.minimum(tl.sum(counts, 1), _FAR).to(tl.int32), (2, 2))))
    return (my_parts,) + tl.split(ahead) + tl.split(totals)


@triton.jit
def _fill(records: tl.tensor, first: tl.tensor, end: tl.tensor, fields: tl.tuple) -> None:
    field = tl.arange(0, RECORD)[None, :]
    record = tl.zeros((1, RECORD), tl.int32)
    for at in tl.static_range(RECORD):
        record = tl.where(field == at, fields[at], record)
    for step in range(first, end, 16):
        slot = step + tl.arange(0, 16)[:, None]
        tl.store(records + slot * RECORD + field, record, mask=slot < end)


@triton.jit(do_not_specialize=["sequences", "tokens", "capacity", "least_tiles", "most_slots", "most_split"])
def make_schedule(
    schedule: tl.tensor,
    q_offsets: tl.tensor,  # None when all requests have `HEADS.queries`
    k_offsets: tl.tensor,  # None when the lengths are given
    lengths: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,  # the keys that the table, or the packed tensor, holds
    aim: tl.tensor,  # the slots that would fill the GPU; no whole number
    least_tiles: tl.tensor,
    most_slots: tl.tensor,  # that there is room for. Only offsets that go backwards ask for more.
    most_split: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program schedules one request."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    batch, request = (q_offsets, k_offsets, lengths, starts, sequences, tokens, capacity), tl.program_id(0)
    extent = _extent(batch, request, HEADS)
    tiles, length = _work(batch, request, HEADS, TILING)
    if HEADS.sparse:  # all requests are alike
        parts = tl.maximum(tl.minimum(tl.cast(aim, tl.int32) // (tiles * sequences), length // least_tiles), 1)
        first_slot, slots = request * tiles * parts, sequences * tiles * parts
        first_split, split_slots = first_slot, tl.where(parts > 1, slots, 0)
    else:
        parts, first_slot, first_split, slots, split_slots = _place(batch, aim, least_tiles, most_split, HEADS, TILING)
    record = extent + (request, first_slot, parts, first_split)
    _fill(schedule + RECORD, first_slot, tl.minimum(first_slot + tiles * parts, most_slots), record)
    if parts > 1:
        _fill(
            schedule + RECORD * (1 + most_slots),
            first_split,
            tl.minimum(first_split + tiles * parts, most_split),
            record,
        )
    if request == 0:
        tl.store(schedule + NEXT_ITEM, 0)
        tl.store(schedule + SLOTS, tl.minimum(slots, most_slots))
        tl.store(schedule + SPLIT_SLOTS, tl.minimum(split_slots, most_split))


@triton.jit
def read_record(schedule: tl.tensor, slot: tl.tensor) -> tl.tuple:
    fields = ()  # type: tuple
    for at in tl.static_range(RECORD):
        fields = fields + (tl.load(schedule + (1 + slot) * RECORD + at),)
    return fields


@triton.jit
def _reach(HEADS: tl.constexpr) -> tuple[tl.constexpr, tl.constexpr]:
    """Returns how far behind a query its first key is, and how far ahead of it its keys end."""
    BACK: tl.constexpr = HEADS.window - 1 if HEADS.window > 0 else _FAR
    return BACK, 1 if HEADS.causal else BACK + 1


@triton.jit
def find_item(
    schedule: tl.tensor,
    item: tl.tensor,
    head_group: tl.tensor,
    ALIGN: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> Item:
    """Returns the item of this number. This and `visible_keys` use no layouts, so Gluon kernels call them too.

    Within a request, `head_group` KV heads run side by side, and last tiles first, which a causal mask makes longest.
    Tiles of keys begin at a multiple of `ALIGN`.
    """
    first_token, count, first_key, last_key, request, first_slot, parts, first_split = read_record(
        schedule, item // HEADS.kv_heads
    )
    tiles, own = (count * HEADS.group + TILING.block_m - 1) // TILING.block_m, item - first_slot * HEADS.kv_heads
    slot = own // head_group % (tiles * parts)
    kv_head = own // (head_group * tiles * parts) * head_group + own % head_group
    tile, part = tiles - 1 - slot % tiles, slot // tiles
    first_row, first_position = tile * TILING.block_m, last_key - count  # the last query stands at the last key
    back, ahead = _reach(HEADS)
    begin = tl.maximum(first_position + first_row // HEADS.group - back, first_key)
    end = tl.minimum(
        first_position + tl.minimum((first_row + TILING.block_m - 1) // HEADS.group, count - 1) + ahead, last_key
    )
    origin = begin // ALIGN * ALIGN
    span = (tl.maximum(end - origin, 0) + parts * TILING.block_n - 1) // (parts * TILING.block_n) * TILING.block_n
    begin, end = tl.maximum(origin + part * span, begin), tl.minimum(origin + (part + 1) * span, end)
    scratch = tl.where(parts > 1, first_split + tile * parts + part, -1)
    return Item(
        request, kv_head, first_token, first_row, count * HEADS.group, first_position, begin, end, scratch, part
    )


@triton.jit
def visible_keys(item: Item, row: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Returns where the keys of these rows of an item begin and end, and then the range that all its rows see."""
    back, ahead = _reach(HEADS)
    low = item.first_position + item.first_row // HEADS.group
    high = item.first_position + (tl.minimum(item.first_row + TILING.block_m, item.rows) - 1) // HEADS.group
    position = item.first_position + row // HEADS.group
    return (
        tl.maximum(position - back, item.begin),
        tl.minimum(position + ahead, item.end),
        tl.maximum(high - back, item.begin),
        tl.minimum(low + ahead, item.end),
    )
