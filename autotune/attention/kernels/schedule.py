"""How a batch with any mix of prompts and decodes is divided, on the device.

A request's (query, head) rows are cut into tiles. If a tile would take longer than a processor's share of the batch,
the request's keys are cut into parts. Each part of each tile is a slot, and a slot has an item for each KV head.
Requests with longer items come first, so that short ones fill the end.

The schedule is a table of records: a header, one for each slot, and one for each slot of the split requests alone, in
the order of their scratch. The slots of a request all hold its record.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from autotune.attention.kernels.plan import within
from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import admit_next, await_previous

RECORD = tl.constexpr(8)  # integers
NEXT_ITEM, SLOTS, SPLIT_SLOTS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # of the header
_BLOCK = tl.constexpr(128)  # requests in one step
_FAR = tl.constexpr(1 << 29)


@dataclass(frozen=True)
class Tile(Constants):
    """All that the schedule knows of a config, so that many configs share its compiled kernel."""

    block_m: int
    block_n: int


@triton.jit
def _extent(batch: tl.tuple, request: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """Its first token, its queries, and where its keys begin and end: in the packed tensor, or in its own pages.

    Tokens after the last sequence count as one more, with no keys, so that they come out as zeros.
    """
    q_offsets, k_offsets, lengths, starts, sequences, tokens, capacity = batch
    is_real = request < sequences
    if q_offsets is None:
        first_token, count = request * H.queries, tl.where(is_real, H.queries, 0)
    else:
        first_token = within(tl.load(q_offsets + request, mask=request <= sequences, other=tokens), tokens)
        count = tl.maximum(
            within(tl.load(q_offsets + request + 1, mask=is_real, other=tokens), tokens) - first_token, 0
        )
    first_key = request * 0
    if H.sparse:
        last_key = first_key + capacity
    elif k_offsets is None:
        last_key = tl.load(lengths + request, mask=is_real, other=0)
    else:
        offset = tl.load(k_offsets + request, mask=is_real, other=0)
        last_key = tl.load(k_offsets + request + 1, mask=is_real, other=0)
        if H.page_size > 0:
            last_key -= offset
        else:
            first_key = within(offset, capacity)
    last_key = within(last_key, capacity)
    if starts is not None:
        first_key = within(tl.load(starts + request, mask=is_real, other=0), last_key)
    return first_token, count, first_key, last_key


@triton.jit
def _work(batch: tl.tuple, request: tl.tensor, H: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its tiles of rows, and the tiles of keys that the mean one of them sees."""
    _, count, first_key, last_key = _extent(batch, request, H)
    keys = last_key - first_key - (count // 2 if H.causal else 0)
    if H.window > 0:
        keys = tl.minimum(keys, H.window * (1 if H.causal else 2) + T.block_m // H.group)
    return tl.cdiv(count * H.group, T.block_m), tl.cdiv(tl.maximum(keys, 0), T.block_n)


@triton.jit
def _parts(length: tl.tensor, rate: tl.tensor, rounds_up: tl.tensor, least_tiles: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum((length * rate).to(tl.int32) + rounds_up, length // least_tiles), 1)


@triton.jit
def _place(batch: tl.tuple, aim: tl.tensor, least_tiles: tl.tensor, H: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """This program's request: its parts, its first slot and first slot of scratch. Then the batch's counts of both.

    Only the parts of long requests take scratch, and there are no more of them than the aim.
    """
    me, requests = tl.program_id(0), tl.num_programs(0)
    work = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, requests, _BLOCK):
        tiles, length = _work(batch, first + tl.arange(0, _BLOCK), H, T)
        work += tiles * (length + 1.0)  # to begin and end an item costs about a tile
    rate = aim / tl.maximum(tl.sum(work), 1.0)

    # Rounding up shortens the longest items, but helps only if all long ones still run at once.
    long = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, requests, _BLOCK):
        tiles, length = _work(batch, first + tl.arange(0, _BLOCK), H, T)
        long += tl.where(length * rate > 0.5, 1.0 * tiles * _parts(length, rate, 1, least_tiles), 0.0)
    rounds_up = (tl.sum(long) <= aim).to(tl.int32)

    my_length = _work(batch, me, H, T)[1]
    my_parts = _parts(my_length, rate, rounds_up, least_tiles)
    counts = tl.zeros((4, _BLOCK), tl.int64)
    which = tl.arange(0, 4)[:, None]
    for first in range(0, requests, _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        tiles, length = _work(batch, request, H, T)
        parts = _parts(length, rate, rounds_up, least_tiles)
        lead = length // parts - my_length // my_parts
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
    q_offsets: tl.tensor,  # None when all requests have `H.queries`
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
    H: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program for each request."""
    admit_next(OVERLAP)
    await_previous(OVERLAP)
    batch, request = (q_offsets, k_offsets, lengths, starts, sequences, tokens, capacity), tl.program_id(0)
    extent = _extent(batch, request, H)
    tiles, length = _work(batch, request, H, T)
    if H.sparse:  # all requests are alike
        parts = tl.maximum(tl.minimum(tl.cast(aim, tl.int32) // (tiles * sequences), length // least_tiles), 1)
        first_slot, slots = request * tiles * parts, sequences * tiles * parts
        first_split, split_slots = first_slot, tl.where(parts > 1, slots, 0)
    else:
        parts, first_slot, first_split, slots, split_slots = _place(batch, aim, least_tiles, H, T)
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
def _reach(H: tl.constexpr) -> tuple[tl.constexpr, tl.constexpr]:
    """From a query's own place: how far back its first key is, and how far ahead the end of its keys."""
    BACK: tl.constexpr = H.window - 1 if H.window > 0 else _FAR
    return BACK, 1 if H.causal else BACK + 1


@triton.jit
def find_item(
    schedule: tl.tensor, item: tl.tensor, head_group: tl.tensor, ALIGN: tl.constexpr, H: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """What an item is. This and the next use no layouts, so Gluon kernels call them too.

    Within a request, `head_group` KV heads run side by side, and last tiles first, which a causal mask makes longest.
    Tiles of keys begin at a multiple of `ALIGN`. The slot of scratch is -1 where the request is not split.
    """
    first_token, count, first_key, last_key, request, first_slot, parts, first_split = read_record(
        schedule, item // H.kv_heads
    )
    tiles, own = (count * H.group + T.block_m - 1) // T.block_m, item - first_slot * H.kv_heads
    slot = own // head_group % (tiles * parts)
    kv_head = own // (head_group * tiles * parts) * head_group + own % head_group
    tile, part = tiles - 1 - slot % tiles, slot // tiles
    first_row, stand = tile * T.block_m, last_key - count  # the last query stands at the last key
    back, ahead = _reach(H)
    begin = tl.maximum(stand + first_row // H.group - back, first_key)
    end = tl.minimum(stand + tl.minimum((first_row + T.block_m - 1) // H.group, count - 1) + ahead, last_key)
    origin = begin // ALIGN * ALIGN
    span = (tl.maximum(end - origin, 0) + parts * T.block_n - 1) // (parts * T.block_n) * T.block_n
    begin, end = tl.maximum(origin + part * span, begin), tl.minimum(origin + (part + 1) * span, end)
    scratch = tl.where(parts > 1, first_split + tile * parts + part, -1)
    return request, kv_head, first_token, first_row, count * H.group, stand, begin, end, scratch, part


@triton.jit
def sight(item: tl.tuple, row: tl.tensor, H: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """Where the keys of these rows of an item begin and end, and then those that all its rows see."""
    _, _, _, first_row, rows, stand, begin, end, _, _ = item
    back, ahead = _reach(H)
    low, high = stand + first_row // H.group, stand + (tl.minimum(first_row + T.block_m, rows) - 1) // H.group
    place = stand + row // H.group
    return (
        tl.maximum(place - back, begin),
        tl.minimum(place + ahead, end),
        tl.maximum(high - back, begin),
        tl.minimum(low + ahead, end),
    )
