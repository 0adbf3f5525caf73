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

from autotune.attention.kernels.plan import pick, within
from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait

RECORD = tl.constexpr(8)  # integers
NEXT_ITEM, SLOTS, SPLIT_SLOTS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # of the header
_WARP, _BLOCK = tl.constexpr(32), tl.constexpr(128)  # requests in one step, of a few and of many
_FAR = tl.constexpr(1 << 29)
_VERY_LONG = tl.constexpr(32)  # tiles of keys in an item, beside which a second start costs little
_LATE = tl.constexpr(1.08)  # of an SM's share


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
def _extents(given: tl.tuple, first: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Returns those of the block of requests from `first`. `given` holds the batch, and its first block's."""
    batch, extents = given
    if first > 0:
        extents = _extent(batch, first + tl.arange(0, extents[0].shape[0]), HEADS)
    return extents


@triton.jit
def _work(extent: tl.tuple, HEADS: tl.constexpr, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a request's tiles of rows, and the tiles of keys that the mean one of them sees."""
    _, count, first_key, last_key = extent
    keys = last_key - first_key - (count // 2 if HEADS.causal else 0)
    if HEADS.window > 0:
        keys = tl.minimum(keys, HEADS.window * (1 if HEADS.causal else 2) + TILING.block_m // HEADS.group)
    return tl.cdiv(count * HEADS.group, TILING.block_m), tl.cdiv(tl.maximum(keys, 0), TILING.block_n)


@triton.jit
def _is_thin(extent: tl.tuple, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Tells whether a request has so few rows that memory sets its time."""
    return 2 * extent[1] * HEADS.group <= TILING.block_m


@triton.jit
def _parts(length: tl.tensor, rate: tl.tensor, rounds_up: tl.tensor, least_tiles: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum((length * rate).to(tl.int32) + rounds_up, length // least_tiles), 1)


@triton.jit
def _share(extent: tl.tuple, cut: tl.tuple, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Returns a request's slots, its parts, and the length by which it takes its turn.

    A prompt's last tile sees more keys than its mean one. Where it takes half a share, it would end the batch late.
    """
    rate, rounds_up, thin_round_up, least_tiles = cut
    tiles, length = _work(extent, HEADS, TILING)
    parts = _parts(length, rate, tl.where(_is_thin(extent, HEADS, TILING), thin_round_up, rounds_up), least_tiles)
    if HEADS.causal and HEADS.queries == 0 and HEADS.window == 0:
        longest = length + tl.cdiv(extent[1] // 2, TILING.block_n) + 1
        length = tl.where((extent[1] > TILING.block_n) & (longest * rate > 0.5 * parts), longest, length)
    return tiles * parts, parts, length // parts


@triton.jit
def _needs_halving(
    given: tl.tuple, limits: tl.tuple, rate: tl.tensor, rounds_up: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tells whether items of half the length would end sooner, and whether thin requests can then be rounded up too.

    They do where long items of like length fill one wave and a bit, which takes as long as two. They also do where one
    wave of very long items leaves many SMs idle, and two waves would not.
    """
    BLOCK: tl.constexpr = given[1][0].shape[0]
    aim, _saturating, least_tiles, most_split = limits
    alike, halved = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    is_late, of_thin = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, tl.num_programs(0), BLOCK):
        extent = _extents(given, first, HEADS)
        tiles, length = _work(extent, HEADS, TILING)
        whole, parts = _parts(length, rate, rounds_up, least_tiles), _parts(length, 2 * rate, 1, least_tiles)
        is_alike = length * TILING.block_n >= 2 * extent[1] if HEADS.causal else length > 0
        alike += tl.where((length * rate > 0.5) & (parts > 1) & is_alike, tiles, 0)
        halved += tl.where(parts > 1, 1.0 * tiles * parts, 0.0)
        is_thin, fewer = _is_thin(extent, HEADS, TILING), _parts(length, 2 * rate, 0, least_tiles)
        of_thin += tl.where(is_thin & (parts > 1), 1.0 * tiles * (parts - tl.where(fewer > 1, fewer, 0)), 0.0)
        is_long = is_alike & (length >= whole * _VERY_LONG) & ~is_thin
        is_late |= (is_long & (length * rate > whole * _LATE)).to(tl.int32)
    slots, has_late = tl.sum(halved), tl.max(is_late) > 0
    for_all = ((tl.sum(alike) > aim) & (slots <= most_split)) | (has_late & (slots <= 2 * aim))
    return for_all | (has_late & (slots - tl.sum(of_thin) <= 2 * aim)), for_all


@triton.jit
def _cut(given: tl.tuple, limits: tl.tuple, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Returns the parts for each tile of keys, and whether they are rounded up, for most requests and for thin ones."""
    BLOCK: tl.constexpr = given[1][0].shape[0]
    aim, saturating, least_tiles, most_split = limits
    work = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, tl.num_programs(0), BLOCK):
        tiles, length = _work(_extents(given, first, HEADS), HEADS, TILING)
        work += tiles * (length + 1.0)  # to begin and end an item costs about a tile
    rate = aim / tl.maximum(tl.sum(work), 1.0)

    # Rounding up shortens the longest items, but helps only if all long ones still run at once.
    # Thin ones that keep memory busy as they are would end no sooner, and would take the SMs of a prompt.
    long, thin = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, tl.num_programs(0), BLOCK):
        extent = _extents(given, first, HEADS)
        tiles, length = _work(extent, HEADS, TILING)
        own = tl.where(length * rate > 0.5, 1.0 * tiles, 0.0)
        long += own * _parts(length, rate, 1, least_tiles)
        thin += tl.where(_is_thin(extent, HEADS, TILING), own * _parts(length, rate, 0, least_tiles), 0.0)
    rounds_up = (tl.sum(long) <= aim).to(tl.int32)
    thin_round_up = rounds_up & (tl.sum(thin) < saturating).to(tl.int32)

    if most_split > aim + 1:
        halves, thin_too = _needs_halving(given, limits, rate, rounds_up, HEADS, TILING)
        if halves:
            rate, rounds_up, thin_round_up = 2 * rate, 1, thin_too.to(tl.int32)
    return rate, rounds_up, thin_round_up, least_tiles


@triton.jit
def _place(
    batch: tl.tuple, limits: tl.tuple, BLOCK: tl.constexpr, HEADS: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """Returns this program's request's extent, parts, first slot and first slot of scratch, and the counts of both.

    Only the parts of long requests take scratch, and there are no more of them than `most_split`.
    """
    me, first_block = tl.program_id(0), _extent(batch, tl.arange(0, BLOCK), HEADS)
    given, mine = (batch, first_block), pick(first_block, me)
    if me >= BLOCK:
        mine = _extent(batch, me, HEADS)
    cut = _cut(given, limits, HEADS, TILING)
    _my_slots, my_parts, my_urgency = _share(mine, cut, HEADS, TILING)
    counts = tl.zeros((4, BLOCK), tl.int64)
    which = tl.arange(0, 4)[:, None]
    for first in range(0, tl.num_programs(0), BLOCK):
        slots, parts, urgency = _share(_extents(given, first, HEADS), cut, HEADS, TILING)
        is_before = (urgency > my_urgency) | ((urgency == my_urgency) & (first + tl.arange(0, BLOCK) < me))
        counts += tl.where((is_before[None, :] | (which >= 2)) & ((parts > 1)[None, :] | (which % 2 == 0)), slots, 0)
    ahead, totals = tl.split(tl.trans(tl.reshape(tl.minimum(tl.sum(counts, 1), _FAR).to(tl.int32), (2, 2))))
    return mine + (my_parts,) + tl.split(ahead) + tl.split(totals)


@triton.jit
def _place_alike(batch: tl.tuple, limits: tl.tuple, HEADS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Returns what `_place` does, where all requests are alike."""
    aim, _saturating, least_tiles, _most_split = limits
    me, requests = tl.program_id(0), tl.num_programs(0)
    mine = _extent(batch, me, HEADS)
    tiles, length = _work(mine, HEADS, TILING)
    parts = tl.maximum(tl.minimum(tl.cast(aim, tl.int32) // (tiles * requests), length // least_tiles), 1)
    slots = requests * tiles * parts
    return mine + (parts, me * tiles * parts, me * tiles * parts, slots, tl.where(parts > 1, slots, 0))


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
    saturating: tl.tensor,  # the slots of thin requests that keep memory busy
    least_tiles: tl.tensor,
    most_slots: tl.tensor,  # that there is room for. Only offsets that go backwards ask for more.
    most_split: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program schedules one request. To plan before the wait, as `plan.py` does, was slower here."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    batch, request = (q_offsets, k_offsets, lengths, starts, sequences, tokens, capacity), tl.program_id(0)
    limits = aim, saturating, least_tiles, most_split
    if HEADS.sparse:
        placed = _place_alike(batch, limits, HEADS, TILING)
    elif tl.num_programs(0) <= _WARP:  # One warp does all the work, so a shorter block is quicker.
        placed = _place(batch, limits, _WARP, HEADS, TILING)
    else:
        placed = _place(batch, limits, _BLOCK, HEADS, TILING)
    extent = placed[:4]
    parts, first_slot, first_split, slots, split_slots = placed[4:]
    tiles, _ = _work(extent, HEADS, TILING)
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
