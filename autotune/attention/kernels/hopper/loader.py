"""The warp group that fills shared memory.

It copies with `cp.async`, not TMA. That takes any page size, and writes zeros for the keys that no query sees, whose
slots may hold NaN.
"""

from autotune.attention.kernels.hopper.channels import (
    GROUP_ROWS,
    await_empty,
    key_tiles,
    mark_full,
    send_item,
    stage_of,
)
from autotune.attention.kernels.schedule import NEXT_ITEM, SLOTS, find_item
from autotune.attention.kernels.softmax import SCALED, aligned, is_in_pool
from autotune.compat.gluon import async_copy, async_load, gl, hopper, jit

_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_ROWS, _COLUMNS = gl.constexpr(gl.SliceLayout(1, _COPY.value)), gl.constexpr(gl.SliceLayout(0, _COPY.value))


@jit
def _piece(rows: gl.tensor, live: gl.tensor, PIECE: gl.constexpr, SKIPPED: gl.constexpr = 0) -> gl.tuple:
    """Its addresses, and which of them are read."""
    column = gl.arange(0, PIECE[2], _COLUMNS)[None, :]
    return rows[:, None] + (PIECE[0] - SKIPPED + column), live[:, None] & (column < PIECE[1])


@jit
def _runs(
    source: gl.tuple, item: gl.tuple, start: gl.tensor, TOKEN: gl.constexpr, H: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """For each run of the tile that begins at `start`: its keys' addresses, and which of them are read."""
    cache, strides, table, table_stride, pages = source
    request, kv_head, _, _, _, _, begin, end, _, _ = item
    UNIT: gl.constexpr = 16 if T.widens else 8
    RUN: gl.constexpr = T.run if T.run > 0 else T.block_n
    cache += kv_head * aligned(strides[2], UNIT)
    runs = ()  # type: tuple
    for at in gl.static_range(T.block_n // RUN):
        first, offset = start + at * RUN, gl.arange(0, RUN, _ROWS)
        live = (offset >= begin - first) & (offset < end - first)
        key = first if T.run > 0 else first + offset
        if H.page_size > 0:
            entry = key if H.sparse else key // H.page_size
            page = gl.load(table + request.to(gl.int64) * table_stride + entry, mask=key < end, other=-1)
            live &= is_in_pool(page, pages)
            if H.sparse:
                page, key = page // H.page_size, page
            rows = cache + (page * aligned(strides[0], UNIT) + (key % H.page_size).to(gl.int64) * TOKEN)
        else:
            rows = cache + key.to(gl.int64) * TOKEN
        runs = runs + ((rows + offset.to(gl.int64) * TOKEN if T.run > 0 else rows, live),)
    return runs


@jit
def _place(tiles: gl.tuple, stage: gl.tensor, RUN: gl.constexpr, RUNS: gl.constexpr) -> gl.shared_memory_descriptor:
    whole = tiles.index(stage)
    ROWS: gl.constexpr = whole.shape[0] // RUNS
    return whole.slice(RUN * ROWS, ROWS) if RUNS > 1 else whole


@jit
def _copy(ring: gl.tuple, step: gl.tensor, runs: gl.tuple, PIECES: gl.constexpr) -> None:
    channel, tiles = ring
    await_empty(channel, step)
    for run in gl.static_range(len(runs)):
        for at in gl.static_range(len(tiles)):
            addresses, inside = _piece(runs[run][0], runs[run][1], PIECES[at])
            async_load(_place(tiles[at], stage_of(channel, step), run, len(runs)), addresses, inside)
    async_copy.mbarrier_arrive(channel[0].index(stage_of(channel, step)), increment_count=False)


@jit
def _read(rows: gl.tensor, live: gl.tensor, AT: gl.constexpr, PIECES: gl.constexpr, H: gl.constexpr) -> gl.tuple:
    """A piece of an fp8 cache, and its scales if it has any."""
    scales = ()  # type: tuple
    if H.is_packed and len(H.value_pieces) <= AT:
        ropes = (rows + (H.value_dim + 4 * len(H.value_pieces))).to(gl.pointer_type(gl.bfloat16))
        addresses, inside = _piece(ropes, live, PIECES[AT], H.value_dim)
    else:
        addresses, inside = _piece(rows, live, PIECES[AT])
        if H.is_packed:
            gl.static_assert(PIECES[AT][1] == SCALED)
            addresses = addresses.to(gl.pointer_type(gl.float8e4nv))
            scales = (gl.load((rows + (H.value_dim + 4 * AT)).to(gl.pointer_type(gl.float32)), mask=live, other=0.0),)
    return (gl.load(addresses, mask=inside, other=0.0),) + scales


@jit
def _widen(ring: gl.tuple, step: gl.tensor, runs: gl.tuple, PIECES: gl.constexpr, H: gl.constexpr) -> None:
    """All loads are on their way before the buffer is free."""
    channel, tiles = ring
    loaded = ()  # type: tuple
    for run in gl.static_range(len(runs)):
        for at in gl.static_range(len(tiles)):
            loaded = loaded + (_read(runs[run][0], runs[run][1], at, PIECES, H),)
    await_empty(channel, step)
    for run in gl.static_range(len(runs)):
        for at in gl.static_range(len(tiles)):
            values = loaded[run * len(tiles) + at][0]
            if H.is_packed and at < len(H.value_pieces):
                values = values.to(gl.float32) * loaded[run * len(tiles) + at][1][:, None]
            _place(tiles[at], stage_of(channel, step), run, len(runs)).store(values.to(tiles[at].dtype))
    hopper.fence_async_shared()
    mark_full(channel, step)


@jit
def _load_tile(
    source: gl.tuple,
    ring: gl.tuple,
    item: gl.tuple,
    start: gl.tensor,
    step: gl.tensor,
    KEYS: gl.constexpr,
    H: gl.constexpr,
    T: gl.constexpr,
) -> None:
    runs = _runs(source, item, start, T.k_stride_token if KEYS else T.v_stride_token, H, T)
    if T.widens:
        _widen(ring, step, runs, H.key_pieces if KEYS else H.value_pieces, H)
    else:
        _copy(ring, step, runs, H.key_pieces if KEYS else H.value_pieces)


@jit
def _load_queries(
    source: gl.tuple, ring: gl.tuple, item: gl.tuple, step: gl.tensor, H: gl.constexpr, T: gl.constexpr
) -> None:
    (q, strides), (channel, tiles) = source, ring
    _, kv_head, first_token, first_row, rows, _, _, _, _, _ = item
    await_empty(channel, step)
    for group in range(T.block_m // GROUP_ROWS):
        row = first_row + group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, _ROWS)
        token, offset = first_token + row // H.group, (kv_head * H.group + row % H.group) * aligned(strides[2], 8)
        if H.queries > 0:
            offset += token // H.queries * aligned(strides[0], 8)
            token %= H.queries
        for at in gl.static_range(len(tiles)):
            addresses, inside = _piece(q + (offset + token * aligned(strides[1], 8)), row < rows, H.key_pieces[at])
            async_load(tiles[at].index(group), addresses, inside)
    async_copy.mbarrier_arrive(channel[0].index(0), increment_count=False)


@jit
def _trimmed(source: gl.tuple, item: gl.tuple) -> gl.tuple:
    """Without the padding at the end of its range of a sparse table."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    table, last = source[2] + item[0].to(gl.int64) * source[3], gl.zeros([1024], gl.int32, LAYOUT)
    for first in range(item[6], item[7], 1024):
        at = first + gl.arange(0, 1024, LAYOUT)
        last = gl.where(gl.load(table + at, mask=at < item[7], other=-1) >= 0, at + 1, last)
    return item[:7] + (gl.max(last, 0),) + item[8:]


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
        if H.sparse:
            item = _trimmed(k, item)
        send_item(items, done, item)
        origin, tiles = key_tiles(item, T)
        for tile in range(tiles + (0 if H.values_in_keys else 1)):
            if tile < tiles:
                _load_tile(k, keys, item, origin + tile * T.block_n, step + tile, True, H, T)
            if tile == 0:
                _load_queries(q, queries, item, done, H, T)
            elif not H.values_in_keys:
                _load_tile(v, values, item, origin + (tile - 1) * T.block_n, step + tile - 1, False, H, T)
        done, step = done + 1, step + tiles
        number = gl.num_programs(0) + gl.atomic_add(schedule + NEXT_ITEM, 1, sem="relaxed")
    send_item(items, done, (-1,))
