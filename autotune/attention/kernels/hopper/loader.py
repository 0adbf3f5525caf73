"""The warp group that fills shared memory.

It copies with `cp.async`, which takes any page size; TMA is no faster on pages of 64, and half as fast on those of 16.
What decides whether the copies keep up is the count of their instructions. So only a tile at the edge of an item's
keys, where slots that no query sees may hold NaN, is copied under a mask.
"""

from autotune.attention.kernels.hopper import copies
from autotune.attention.kernels.hopper.copies import ROWS
from autotune.attention.kernels.hopper.items import key_tiles
from autotune.attention.kernels.schedule import NEXT_ITEM, SLOTS, find_item
from autotune.attention.kernels.softmax import aligned, is_in_pool
from autotune.compat.gluon import gl, jit, pinned
from autotune.runtime.channels import GROUP_ROWS, ONE_EACH, await_empty, mark_full_once_copied, send_item

_SURVEYED = gl.constexpr(1024)  # entries of a sparse table in one step


@jit
def _look_up(source: gl.tuple, item: gl.tuple, start: gl.tensor, H: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """The table's entries for the tile that begins at `start`: one for each run, or else one tensor for all keys."""
    SPAN: gl.constexpr = 1 if H.sparse else H.page_size  # keys of an entry
    entries = ()  # type: tuple
    for at in gl.static_range(T.block_n // T.run if T.run > 0 else 1):
        offset = at * T.run if T.run > 0 else gl.arange(0, T.block_n, ROWS)
        if H.page_size > 0:
            table = source[2] + item[0].to(gl.int64) * source[3]
            if T.align % SPAN == 0:  # then all addresses lie at fixed distances from one
                entry = table + start.to(gl.uint32) // SPAN + offset // SPAN
            else:
                entry = table + (start + offset).to(gl.uint32) // SPAN
            entries = entries + (gl.load(entry, mask=offset < item[7] - start, other=-1),)
        else:
            entries = entries + (gl.to_tensor(0),)
    return entries


@jit
def _rows(
    source: gl.tuple,
    item: gl.tuple,
    start: gl.tensor,
    entries: gl.tuple,
    TOKEN: gl.constexpr,
    H: gl.constexpr,
    T: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The addresses of a tile's keys, and which of them may be read."""
    cache, strides, _, _, pages = source
    SIZE: gl.constexpr = cache.dtype.element_ty.primitive_bitwidth // 8
    offset, entry = gl.arange(0, T.block_n, ROWS), entries[0]
    if T.run > 0:  # a thread's rows lie 16 apart, so the compiler knows the run of each
        entry += gl.zeros([T.block_n], gl.int32, ROWS)
        for at in gl.static_range(1, len(entries)):
            entry = gl.where(offset // T.run == at, entries[at], entry)
        key, further = start + offset // T.run * T.run, offset % T.run
    else:
        key, further = entry if H.sparse else start + offset, offset * 0
    rows = cache + item[1] * aligned(strides[2], 16 // SIZE) + further.to(gl.int64) * TOKEN
    if T.run != H.page_size:  # otherwise each run begins a page
        rows += (key.to(gl.uint32) % H.page_size if H.page_size > 0 else key).to(gl.int64) * TOKEN
    live = (offset >= item[6] - start) & (offset < item[7] - start)
    if H.page_size > 0:
        page = entry.to(gl.uint32) // (H.page_size if H.sparse else 1)
        page_bytes = gl.cast(strides[0] * SIZE, gl.uint32) // 16 * 16  # in 32 bits it takes one instruction
        rows = (rows.to(gl.pointer_type(gl.int8)) + page.to(gl.int64) * page_bytes.to(gl.int64)).to(cache.dtype)
        live = is_in_pool(entry, pages) if H.sparse else live & is_in_pool(entry, pages)
    return rows, live


@jit
def _load_tile(
    source: gl.tuple,
    ring: gl.tuple,
    item: gl.tuple,
    tile: gl.tuple,
    step: gl.tensor,
    KEYS: gl.constexpr,
    H: gl.constexpr,
    T: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = H.key_pieces if KEYS else H.value_pieces
    TOKEN: gl.constexpr = T.k_stride_token if KEYS else T.v_stride_token
    start, entries, whole_until = tile
    is_whole = (start >= item[6]) & (start + T.block_n <= whole_until)
    for at in gl.static_range(len(entries) if T.run > 0 and H.page_size > 0 else 0):
        is_whole &= is_in_pool(entries[at], source[4])
    if T.widens:
        rows, live = _rows(source, item, start, entries, TOKEN, H, T)
        copies.widen_rows(ring, step, rows, live, PIECES, H)
    elif (T.run > 0 or H.sparse) and is_whole:
        copies.copy_rows(ring, step, _rows(source, item, start, entries, TOKEN, H, T)[0], None, PIECES)
    else:
        rows, live = _rows(source, item, start, entries, TOKEN, H, T)
        copies.copy_rows(ring, step, rows, live, PIECES)


@jit
def _load_queries(
    source: gl.tuple, ring: gl.tuple, item: gl.tuple, step: gl.tensor, H: gl.constexpr, T: gl.constexpr
) -> None:
    (q, strides), (channel, tiles) = source, ring
    _, kv_head, first_token, first_row, rows, _, _, _, _, _ = item
    await_empty(channel, step)
    for group in range(T.block_m // GROUP_ROWS):
        row = pinned(first_row) + group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, ROWS)
        token, offset = first_token + row // H.group, (kv_head * H.group + row % H.group) * aligned(strides[2], 8)
        if H.queries > 0:
            offset += token // H.queries * aligned(strides[0], 8)
            token %= H.queries
        copies.start_rows(tiles, group, q + (offset + token * aligned(strides[1], 8)), row < rows, H.key_pieces)
    mark_full_once_copied(channel, step)


@jit
def _survey(source: gl.tuple, item: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """In an item's range of a sparse table: where the first hole is, and where the padding at the end begins."""
    table, end = source[2] + item[0].to(gl.int64) * source[3], gl.zeros([_SURVEYED], gl.int32, ONE_EACH)
    hole = end + item[7]
    for first in range(item[6], item[7], _SURVEYED):
        at = first + gl.arange(0, _SURVEYED, ONE_EACH)
        is_key = is_in_pool(gl.load(table + at, mask=at < item[7], other=-1), source[4])
        hole, end = gl.where(is_key, hole, gl.minimum(hole, at)), gl.where(is_key, at + 1, end)
    return gl.min(hole, 0), gl.max(end, 0)


@jit
def load_items(
    sources: gl.tuple, rings: gl.tuple, schedule: gl.tensor, head_group: gl.tensor, H: gl.constexpr, T: gl.constexpr
) -> None:
    """A tile's values come after the next tile's keys, which is the order in which they are multiplied."""
    q, k, v = sources
    items, queries, keys, values = rings
    number, total = gl.program_id(0), gl.load(schedule + SLOTS) * H.kv_heads
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    while number < total:
        item = find_item(schedule, number, head_group, T.align, H, T)
        whole_until = item[7]
        if H.sparse:
            whole_until, end = _survey(k, item)
            item = item[:7] + (end,) + item[8:]
        send_item(items, done, item + (whole_until,))
        origin, tiles = key_tiles(item, T)
        # Not one value under two names: Triton would not see that the loop changes `earlier`.
        earlier, entries = _look_up(k, item, origin, H, T), _look_up(k, item, origin, H, T)
        for tile in range(tiles + (0 if H.values_in_keys else 1)):
            start = origin + tile * T.block_n
            coming = _look_up(k, item, start + T.block_n, H, T)  # now, or it would queue behind the copies
            if tile < tiles:
                _load_tile(k, keys, item, (start, entries, whole_until), step + tile, True, H, T)
            if tile == 0:
                _load_queries(q, queries, item, done, H, T)
            elif not H.values_in_keys:
                _load_tile(v, values, item, (start - T.block_n, earlier, whole_until), step + tile - 1, False, H, T)
            earlier, entries = entries, coming
        done, step = done + 1, step + tiles
        number = gl.num_programs(0) + gl.atomic_add(schedule + NEXT_ITEM, 1, sem="relaxed")
    send_item(items, done, (-1,))
