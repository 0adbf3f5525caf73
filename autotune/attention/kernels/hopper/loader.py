"""The warp group that fills shared memory.

It copies with `cp.async`, which takes any page size; TMA is no faster on pages of 64, and half as fast on those of 16.
What decides whether the copies keep up is the count of their instructions. So only a tile at the edge of an item's
keys, where slots that no query sees may hold NaN, is copied under a mask.
"""

from autotune.attention.kernels.hopper import copies
from autotune.attention.kernels.hopper.copies import rows_layout
from autotune.attention.kernels.hopper.items import Cache, Ring, Rings, key_tiles, query_rows, with_end
from autotune.attention.kernels.schedule import NEXT_ITEM, SLOTS, Item, find_item
from autotune.attention.kernels.softmax import aligned, is_in_pool
from autotune.compat.channels import GROUP_ROWS, ONE_EACH, await_empty, mark_full_once_copied, send_item
from autotune.compat.gluon import gl, jit, pinned

_SURVEYED = gl.constexpr(1024)  # entries of a sparse table in one step


@jit
def _look_up(source: Cache, item: Item, start: gl.tensor, HEADS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Returns the table's entries for the tile from `start`: one for each run, or else one tensor for all keys."""
    SPAN: gl.constexpr = 1 if HEADS.sparse else HEADS.page_size  # keys of an entry
    entries = ()  # type: tuple
    for at in gl.static_range(TILING.block_n // TILING.run if TILING.run > 0 else 1):
        offset = at * TILING.run if TILING.run > 0 else gl.arange(0, TILING.block_n, rows_layout(TILING.lanes))
        if HEADS.page_size > 0:
            table = source.table + item.request.to(gl.int64) * source.table_stride
            if TILING.align % SPAN == 0:  # then all addresses lie at fixed distances from one
                entry = table + start.to(gl.uint32) // SPAN + offset // SPAN
            else:
                entry = table + (start + offset).to(gl.uint32) // SPAN
            entries = entries + (gl.load(entry, mask=offset < item.end - start, other=-1),)
        else:
            entries = entries + (gl.to_tensor(0),)
    return entries


@jit
def _rows(
    source: Cache,
    item: Item,
    start: gl.tensor,
    entries: gl.tuple,
    TOKEN: gl.constexpr,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the addresses of a tile's keys, and which of them may be read."""
    cache, strides, pages = source.base, source.strides, source.pages
    SIZE: gl.constexpr = cache.dtype.element_ty.primitive_bitwidth // 8
    offset, entry = gl.arange(0, TILING.block_n, rows_layout(TILING.lanes)), entries[0]
    if TILING.run > 0:  # a thread's rows lie 16 or 32 apart, so the compiler mostly knows the run of each
        entry += gl.zeros([TILING.block_n], gl.int32, rows_layout(TILING.lanes))
        for at in gl.static_range(1, len(entries)):
            entry = gl.where(offset // TILING.run == at, entries[at], entry)
        key, further = start + offset // TILING.run * TILING.run, offset % TILING.run
    else:
        key, further = entry if HEADS.sparse else start + offset, offset * 0
    rows = cache + item.kv_head * aligned(strides[2], 16 // SIZE) + further.to(gl.int64) * TOKEN
    if TILING.run != HEADS.page_size:  # otherwise each run begins a page
        rows += (key.to(gl.uint32) % HEADS.page_size if HEADS.page_size > 0 else key).to(gl.int64) * TOKEN
    live = (offset >= item.begin - start) & (offset < item.end - start)
    if HEADS.page_size > 0:
        page = entry.to(gl.uint32) // (HEADS.page_size if HEADS.sparse else 1)
        page_bytes = gl.cast(strides[0] * SIZE, gl.uint32) // 16 * 16  # in 32 bits it takes one instruction
        rows = (rows.to(gl.pointer_type(gl.int8)) + page.to(gl.int64) * page_bytes.to(gl.int64)).to(cache.dtype)
        live = is_in_pool(entry, pages) if HEADS.sparse else live & is_in_pool(entry, pages)
    return rows, live


@jit
def _load_tile(
    source: Cache,
    ring: Ring,
    item: Item,
    tile: gl.tuple,
    step: gl.tensor,
    KEYS: gl.constexpr,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = HEADS.key_pieces if KEYS else HEADS.value_pieces
    TOKEN: gl.constexpr = TILING.k_stride_token if KEYS else TILING.v_stride_token
    start, entries, whole_until = tile
    is_whole = (start >= item.begin) & (start + TILING.block_n <= whole_until)
    for at in gl.static_range(len(entries) if TILING.run > 0 and HEADS.page_size > 0 else 0):
        is_whole &= is_in_pool(entries[at], source.pages)
    if HEADS.is_packed:
        rows, live = _rows(source, item, start, entries, TOKEN, HEADS, TILING)
        copies.unpack_rows(ring, step, rows, live, PIECES, HEADS)
    elif (TILING.run > 0 or HEADS.sparse) and is_whole:
        rows, live = _rows(source, item, start, entries, TOKEN, HEADS, TILING)
        copies.copy_rows(ring, step, rows, None, PIECES, TILING.lanes)
    else:
        rows, live = _rows(source, item, start, entries, TOKEN, HEADS, TILING)
        copies.copy_rows(ring, step, rows, live, PIECES, TILING.lanes)


@jit
def _load_queries(
    source: gl.tuple, ring: Ring, item: Item, step: gl.tensor, HEADS: gl.constexpr, TILING: gl.constexpr
) -> None:
    channel, tiles = ring
    await_empty(channel, step)
    for group in range(TILING.block_m // GROUP_ROWS):
        row = pinned(item.first_row) + group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, rows_layout(TILING.lanes))
        copies.start_rows(
            tiles, group, query_rows(source, item, row, HEADS), row < item.rows, HEADS.key_pieces, TILING.lanes
        )
    mark_full_once_copied(channel, step)


@jit
def _survey(source: Cache, item: Item) -> tuple[gl.tensor, gl.tensor]:
    """Returns where the first hole is in an item's range of a sparse table, and where its padding begins."""
    table = source.table + item.request.to(gl.int64) * source.table_stride
    end = gl.zeros([_SURVEYED], gl.int32, ONE_EACH)
    hole = end + item.end
    for first in range(item.begin, item.end, _SURVEYED):
        at = first + gl.arange(0, _SURVEYED, ONE_EACH)
        is_key = is_in_pool(gl.load(table + at, mask=at < item.end, other=-1), source.pages)
        hole, end = gl.where(is_key, hole, gl.minimum(hole, at)), gl.where(is_key, at + 1, end)
    return gl.min(hole, 0), gl.max(end, 0)


@jit
def load_items(
    sources: gl.tuple,
    rings: Rings,
    schedule: gl.tensor,
    head_group: gl.tensor,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """A tile's values come after the next tile's keys, which is the order in which they are multiplied."""
    q, k, v = sources
    items, queries, keys, values = rings
    number, total = gl.program_id(0), gl.load(schedule + SLOTS) * HEADS.kv_heads
    done, step = gl.to_tensor(0), gl.to_tensor(0)
    while number < total:
        item = find_item(schedule, number, head_group, TILING.align, HEADS, TILING)
        whole_until = item.end
        if HEADS.sparse:
            whole_until, end = _survey(k, item)
            item = with_end(item, end)
        send_item(items, done, item + (whole_until,))
        origin, tiles = key_tiles(item, TILING)
        # Not one value under two names: Triton would not see that the loop changes `earlier`.
        earlier, entries = _look_up(k, item, origin, HEADS, TILING), _look_up(k, item, origin, HEADS, TILING)
        for tile in range(tiles + (0 if HEADS.values_in_keys else 1)):
            start = origin + tile * TILING.block_n
            # The next tile's pages are looked up now, or that load would queue behind the copies.
            coming = _look_up(k, item, start + TILING.block_n, HEADS, TILING)
            if tile < tiles:
                _load_tile(k, keys, item, (start, entries, whole_until), step + tile, True, HEADS, TILING)
            if tile == 0:
                if TILING.groups > 1:  # A lone group fetches its own.
                    _load_queries(q, queries, item, done, HEADS, TILING)
            elif not HEADS.values_in_keys:
                before = start - TILING.block_n, earlier, whole_until
                _load_tile(v, values, item, before, step + tile - 1, False, HEADS, TILING)
            earlier, entries = entries, coming
        done, step = done + 1, step + tiles
        number = gl.num_programs(0) + gl.atomic_add(schedule + NEXT_ITEM, 1, sem="relaxed")
    send_item(items, done, (-1,))
