"""How decode's work is divided, on the device.

Under a CUDA graph the host does not know the lengths, so it launches a fixed number of slots, and each program
works out the same plan from the real lengths: cut the requests into parts of about equal size, one to a slot.

A plan can be made while earlier launches still run. It then rests on one look at the lengths alone, and holds if a
second look, after the wait, finds the same.
"""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import glance

PLAN_BLOCK = tl.constexpr(128)  # requests in one step of the plan
PLAN_ARGUMENTS = ["batch", "capacity", "aim", "least_tiles"]


@triton.jit
def within(index: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Offsets and lengths are on the device, where nobody has checked them."""
    return tl.minimum(tl.maximum(index, 0), most).to(tl.int32)


@triton.jit
def key_range(
    lengths: tl.tensor,
    starts: tl.tensor,
    request: tl.tensor,
    live: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the keys that any of a request's queries sees."""
    end = capacity if HEADS.sparse else within(glance(lengths + request, live, 0, EARLY), capacity)
    begin = end * 0
    if starts is not None:
        begin = within(glance(starts + request, live, 0, EARLY), end)
    if HEADS.window > 0:
        begin = tl.maximum(begin, end - (HEADS.queries - 1) - HEADS.window)
    return begin, end


@triton.jit
def look(
    lengths: tl.tensor, starts: tl.tensor, plan: tl.tuple, HEADS: tl.constexpr, EARLY: tl.constexpr = False
) -> tl.tuple:
    """Returns the ranges of keys of the first block of requests."""
    batch, capacity, _, _ = plan
    request = tl.arange(0, PLAN_BLOCK)
    return () if HEADS.sparse else key_range(lengths, starts, request, request < batch, capacity, HEADS, EARLY)


@triton.jit
def pick(seen: tl.tuple, request: tl.tensor) -> tl.tuple:
    """Returns one request's values, of those of the first block."""
    own = ()  # type: tuple
    for at in tl.static_range(len(seen)):
        own = own + (tl.max(tl.where(tl.arange(0, seen[at].shape[0]) == request, seen[at], 0)),)
    return own


@triton.jit
def differ(seen: tl.tuple, now: tl.tuple) -> tl.tensor:
    changes = tl.zeros_like(seen[0])
    for at in tl.static_range(len(seen)):
        changes |= seen[at] ^ now[at]
    return tl.max(changes) > 0


@triton.jit
def _tiles(
    given: tl.tuple, first: tl.tensor, plan: tl.tuple, HEADS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    lengths, starts, seen = given
    batch, capacity, _, _ = plan
    request = first + tl.arange(0, PLAN_BLOCK)
    begin, end = seen
    if first > 0:
        begin, end = key_range(lengths, starts, request, request < batch, capacity, HEADS)
    return request, tl.cdiv(end - begin, BLOCK_N)


@triton.jit
def _parts_a_tile(slots: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Adds a hair, so that a share of exactly two is not rounded down to one. It never adds up to a slot."""
    return slots * 1.00001 / tl.maximum(tiles, 1)


@triton.jit
def find(
    given: tl.tuple, plan: tl.tuple, wanted: tl.tensor, HEADS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the request that has the wanted slot, its first slot, and its parts: 0 if the slot is spare.

    `given` holds the lengths, the starts, and what `look` returned.
    """
    if HEADS.sparse:  # all requests are alike
        batch, capacity, aim, least_tiles = plan
        parts = tl.maximum(tl.minimum(aim // batch, tl.cdiv(capacity, BLOCK_N * least_tiles)), 1)
        found = wanted // parts, wanted // parts * parts, tl.where(wanted // parts < batch, parts, 0)
    else:
        found = _find_by_length(given, plan, wanted, HEADS, BLOCK_N)
    return found


@triton.jit
def _find_by_length(
    given: tl.tuple, plan: tl.tuple, wanted: tl.tensor, HEADS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A request has no more parts than its share of the aim, or else one, so `aim + batch` slots always suffice."""
    batch, _, aim, least_tiles = plan
    total = 0
    for first in range(0, batch, PLAN_BLOCK):
        total += tl.sum(_tiles(given, first, plan, HEADS, BLOCK_N)[1])
    rate = _parts_a_tile(aim, total)

    # A short request takes a whole slot. While they are few the others make room, or a few would start a second wave.
    short = tl.zeros((), tl.int64)  # their number, and in the lower half their tiles
    for first in range(0, batch, PLAN_BLOCK):
        tiles = _tiles(given, first, plan, HEADS, BLOCK_N)[1]
        short += tl.sum(tl.where((tiles > 0) & (tiles * rate < 1), tiles.to(tl.int64) + (1 << 32), 0))
    taken = (short >> 32).to(tl.int32)
    if 2 * taken <= aim:
        rate = tl.minimum(rate, _parts_a_tile(aim - taken, total - short.to(tl.int32)))

    found = tl.zeros((), tl.int64)  # the three answers in 21 bits each, so that one sum brings them all
    used = 0
    for first in range(0, batch, PLAN_BLOCK):
        request, tiles = _tiles(given, first, plan, HEADS, BLOCK_N)
        span = tl.maximum(tl.cdiv(tiles, tl.maximum((tiles * rate).to(tl.int32), 1)), least_tiles)
        parts = tl.where(request < batch, tl.maximum(tl.cdiv(tiles, span), 1), 0)
        slot = used + tl.cumsum(parts, 0) - parts
        hit = (slot <= wanted) & (wanted < slot + parts)
        found += tl.sum(tl.where(hit, request.to(tl.int64) << 42 | slot.to(tl.int64) << 21 | parts, 0))
        if first + PLAN_BLOCK < batch:
            used += tl.sum(parts)
    return (found >> 42).to(tl.int32), (found >> 21 & 0x1FFFFF).to(tl.int32), (found & 0x1FFFFF).to(tl.int32)
