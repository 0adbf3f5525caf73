"""The online softmax that the portable attention kernels run: a tile of query rows against a range of keys.

The rows of a tile are (query, head) pairs of one KV head, so that a group of heads reads its keys once. A head's
columns come in pieces (see `problem.pieces`), so queries and sums are tuples of tiles. Scores are in base 2.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from autotune.attention.kernels.twins import load_twins
from autotune.attention.kernels.widening import even_and_odd, rejoined, widen, widen_pairs
from autotune.attention.problem import SCALED_COLUMNS
from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import glance, prefetch, prefetch_lines, tanh, wait_for_mma

SCALED = tl.constexpr(SCALED_COLUMNS)
LOG2_E = tl.constexpr(1.4426950408889634)
SCALE_STRIDES = "q_scale_stride", "k_scale_stride", "v_scale_stride"


@dataclass(frozen=True)
class Tiling(Constants):
    block_m: int
    block_n: int
    swap_ab: bool  # Tiles are [keys or columns, rows], since Hopper's MMA wants 64 only on the left.
    capped: bool  # scores have a soft cap
    q_unit: int  # all strides of the queries are multiples of this; Triton itself only knows of 16
    kv_unit: int
    k_stride_d: int
    v_stride_d: int
    in_page: bool = False  # a tile never crosses a page, so its rows lie at fixed distances from one address
    k_stride_token: int = 0  # those distances
    v_stride_token: int = 0
    prefetch: bool = False  # the next tile of keys is called into L2 while this one is worked on
    keys_ahead: int = 0  # that a decoding program calls into L2 before it waits for the launch before it
    key_pairs: bool = False  # an fp8 cache is read two columns at a time, as `widening.py` explains
    value_pairs: bool = False
    widens_queries: bool = False  # fp8 queries meet keys that are widened
    twins: bool = False  # a tile holds the columns of two KV heads, as `twins.py` explains
    k_stride_head: int = 0  # the distances between those
    v_stride_head: int = 0


@triton.jit
def aligned(stride: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return tl.cast(stride, tl.int64) // UNIT * UNIT


@triton.jit
def _by_row(values: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return values[None, :] if TILING.swap_ab else values[:, None]


@triton.jit
def _load_piece(
    rows: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr = False,
) -> tl.tensor:
    """What is not live is never read, so NaN in unused slots cannot reach a sum."""
    EACH: tl.constexpr = 1 + PAIRS
    if PAIRS:
        rows = rows.to(tl.pointer_type(tl.uint16))
    column = tl.arange(0, BLOCK // EACH)[None, :]
    inside = live[:, None] if WIDTH == BLOCK else live[:, None] & (column < WIDTH // EACH)
    return tl.load(rows[:, None] + (FIRST // EACH + column) * STRIDE, mask=inside, other=0.0)


@triton.jit
def _load_pieces(
    rows: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
    OF_KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr = False,
) -> tl.tuple:
    """The pieces are no argument, since Triton 3.6 cannot pass a tuple of constants."""
    tiles = ()  # type: tuple
    for at in tl.static_range(len(HEADS.key_pieces) if OF_KEYS else len(HEADS.value_pieces)):
        tiles = tiles + (
            _load_piece(
                rows,
                live,
                STRIDE,
                HEADS.key_pieces[at].first if OF_KEYS else HEADS.value_pieces[at].first,
                HEADS.key_pieces[at].width if OF_KEYS else HEADS.value_pieces[at].width,
                HEADS.key_pieces[at].block if OF_KEYS else HEADS.value_pieces[at].block,
                PAIRS,
            ),
        )
    return tiles


@triton.jit
def _load_ropes(ropes: tl.tensor, live: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Loads the pieces of MLA's rotary part, from rows that begin with it."""
    tiles = ()  # type: tuple
    for at in tl.static_range(len(HEADS.value_pieces), len(HEADS.key_pieces)):
        tiles = tiles + (
            _load_piece(
                ropes,
                live,
                1,
                HEADS.key_pieces[at].first - HEADS.value_dim,
                HEADS.key_pieces[at].width,
                HEADS.key_pieces[at].block,
            ),
        )
    return tiles


@triton.jit
def _load_packed(rows: tl.tensor, live: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """A row's bytes are its latent in fp8, a float32 scale for each piece of that, and its rotary part in bf16."""
    tiles = ()  # type: tuple
    for at in tl.static_range(len(HEADS.value_pieces)):
        codes = _load_piece(rows, live, 1, at * SCALED, SCALED, SCALED).to(tl.float8e4nv, bitcast=True)
        scale = tl.load((rows + (HEADS.value_dim + 4 * at)).to(tl.pointer_type(tl.float32)), mask=live, other=0.0)
        tiles = tiles + ((codes.to(tl.float32) * scale[:, None]).to(tl.bfloat16),)
    ropes = (rows + (HEADS.value_dim + 4 * len(HEADS.value_pieces))).to(tl.pointer_type(tl.bfloat16))
    return tiles + _load_ropes(ropes, live, HEADS)


@triton.jit
def query_rows(
    q: tl.tensor, strides: tl.tuple, request: tl.tensor, query: tl.tensor, head: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    q += request * aligned(strides[0], TILING.q_unit)
    return q + query * aligned(strides[1], TILING.q_unit) + head * aligned(strides[2], TILING.q_unit)


@triton.jit
def load_queries(rows: tl.tensor, ropes: tl.tensor, live: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """`ropes` are the rows of MLA's rotary queries, if those lie apart from the latent ones."""
    if ropes is None:
        return _load_pieces(rows, live, 1, True, HEADS)
    else:
        return _load_pieces(rows, live, 1, False, HEADS) + _load_ropes(ropes, live, HEADS)


@triton.jit
def head_scale(scale: tl.tensor, per_head: tl.tensor, stride: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """Returns a number from the host, times the cache's own scale if that is on the device."""
    if per_head is not None:
        scale *= tl.load(per_head + kv_head * stride).to(tl.float32)
    return scale


@triton.jit
def tile_origin(begin: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Returns where the first tile of a range of keys begins."""
    return begin // TILING.block_n * TILING.block_n if TILING.in_page else begin


@triton.jit
def _pages(
    table: tl.tensor, start: tl.tensor, position: tl.tensor, end: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Returns the pages of the tile from `start`: one for each key, or one for all. A sparse table names keys."""
    key = start if TILING.in_page else position
    return tl.load(table + (key if HEADS.sparse else key // HEADS.page_size), mask=key < end, other=-1)


@triton.jit
def is_in_pool(page: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """Compares as unsigned, so that one instruction refuses both -1 and an id beyond the cache."""
    UNSIGNED: tl.constexpr = tl.uint64 if page.dtype == tl.int64 else tl.uint32
    return page.to(UNSIGNED, bitcast=True) < pages.to(UNSIGNED)


@triton.jit
def last_chosen(table: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Returns the end of this range of a sparse table, less the padding that a short context leaves there."""
    last = tl.zeros((512,), tl.int32)
    for first in range(begin, end, 512):
        at = first + tl.arange(0, 512)
        last = tl.where(tl.load(table + at, mask=at < end, other=-1) >= 0, at + 1, last)
    return tl.max(last)


@triton.jit
def _first_row(
    cache: tl.tensor,
    strides: tl.tuple,
    page: tl.tensor,
    start: tl.tensor,
    TOKEN: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns the first row of a tile that lies within one page."""
    return cache + (page * aligned(strides[0], TILING.kv_unit) + tl.cast(start % HEADS.page_size, tl.int64) * TOKEN)


@triton.jit
def _locate(
    cache: tl.tensor,
    strides: tl.tuple,
    page: tl.tensor,
    start: tl.tensor,
    position: tl.tensor,
    TOKEN: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns the rows' addresses, in 64 bits: a cache that interleaves its layers has offsets past 2^32."""
    if TILING.in_page:
        rows = _first_row(cache, strides, page, start, TOKEN, HEADS, TILING)
        rows += tl.arange(0, TILING.block_n).to(tl.int64) * TOKEN
    elif HEADS.page_size > 0:
        if HEADS.sparse:
            page, position = page // HEADS.page_size, page
        rows = cache + (
            page * aligned(strides[0], TILING.kv_unit)
            + position % HEADS.page_size * aligned(strides[1], TILING.kv_unit)
        )
    else:
        rows = cache + position * aligned(strides[1], TILING.kv_unit)
    return rows


@triton.jit
def _prefetch(
    k: tl.tensor,
    strides: tl.tuple,
    page: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    first = _first_row(k, strides, page, start, TILING.k_stride_token, HEADS, TILING)
    size = tl.where(
        is_in_pool(page, pages), TILING.block_n * TILING.k_stride_token * k.dtype.element_ty.primitive_bitwidth // 8, 0
    )
    prefetch(first, size)


@triton.jit
def _prefetch_rows(
    cache: tl.tensor, strides: tl.tuple, page: tl.tensor, key: tl.tensor, kv_head: tl.tensor, WIDTH: tl.constexpr
) -> None:
    LINE: tl.constexpr = 1024 // cache.dtype.element_ty.primitive_bitwidth
    rows = cache + page.to(tl.int64) * strides[0] + key.to(tl.int64) * strides[1] + kv_head.to(tl.int64) * strides[2]
    for column in tl.static_range(0, WIDTH, LINE):
        prefetch_lines(rows + column, True)


@triton.jit
def prefetch_keys(
    k: tl.tensor,
    v: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    table: tl.tensor,
    pages: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Calls the first keys of a range into L2, with their values. A table that is not yet written does no harm."""
    if begin < end:
        key = tl.minimum(begin + tl.arange(0, TILING.keys_ahead), end - 1)
        page = glance(table + key // HEADS.page_size, True, 0, EARLY=True)
        page = tl.where(is_in_pool(page, pages), page, 0)
        _prefetch_rows(k, k_strides, page, key % HEADS.page_size, kv_head, HEADS.key_dim)
        if not HEADS.values_in_keys:
            _prefetch_rows(v, v_strides, page, key % HEADS.page_size, kv_head, HEADS.value_dim)


@triton.jit
def _operands(tiles: tl.tuple, DTYPE: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """Returns a cache's tiles as a product takes them. A tile of pairs becomes two."""
    operands = ()  # type: tuple
    for at in tl.static_range(len(tiles)):
        tile = tl.trans(tiles[at]) if TRANSPOSED else tiles[at]
        operands = operands + (widen_pairs(tile, DTYPE) if tile.dtype == tl.uint16 else (widen(tile, DTYPE),))
    return operands


@triton.jit
def _prepared(queries: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    if TILING.widens_queries:
        queries = _operands(queries, tl.float16, False)
    return even_and_odd(queries) if TILING.key_pairs else queries


@triton.jit
def _scores(queries: tl.tuple, keys: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    operands = _operands(keys, queries[0].dtype, not TILING.swap_ab)
    scores = None
    for at in tl.static_range(len(queries)):
        if TILING.swap_ab:
            scores = tl.dot(operands[at], tl.trans(queries[at]), scores)
        else:
            scores = tl.dot(queries[at], operands[at], scores)
    return scores


@triton.jit
def _add_values(
    sums: tl.tuple, rescale: tl.tensor, weights: tl.tensor, values: tl.tuple, TILING: tl.constexpr
) -> tl.tuple:
    operands = _operands(values, weights.dtype, TILING.swap_ab)
    added = ()  # type: tuple
    for at in tl.static_range(len(sums)):
        if TILING.swap_ab:
            added = added + (tl.dot(operands[at], weights, sums[at] * rescale),)
        else:
            added = added + (tl.dot(weights, operands[at], sums[at] * rescale),)
    if TILING.swap_ab and values[0].dtype != weights.dtype:
        wait_for_mma()
    return added


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return tl.zeros((COLUMNS, ROWS) if TILING.swap_ab else (ROWS, COLUMNS), tl.float32)


@triton.jit
def attend(
    queries: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
    k_strides: tl.tuple,  # page, token, head
    v_strides: tl.tuple,
    table: tl.tensor,  # this request's pages; None for packed keys
    pages: tl.tensor,  # in the cache, or with a sparse table its keys; one outside it is not read
    kv_head: tl.tensor,
    begin: tl.tensor,  # keys from begin up to end are read
    end: tl.tensor,
    row_begin: tl.tensor,  # [rows]: and each row sees its own range of them
    row_end: tl.tensor,
    clear_begin: tl.tensor,  # a range that all rows see, and in which no mask is needed
    clear_end: tl.tensor,
    sink: tl.tensor,  # [rows]: a score with no value, or -inf
    scale: tl.tensor,
    cap: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Returns the rows' results, in pieces of [rows, columns], and their log-sum-exp. A row that sees nothing is 0."""
    KEY_AXIS: tl.constexpr = 0 if TILING.swap_ab else 1
    k += kv_head * aligned(k_strides[2], TILING.kv_unit)
    v += kv_head * aligned(v_strides[2], TILING.kv_unit)
    sums = ()  # type: tuple
    HALVES: tl.constexpr = 1 + TILING.value_pairs
    AT_ONCE: tl.constexpr = 1 + TILING.twins
    for at in tl.static_range(HALVES * len(HEADS.value_pieces)):
        sums = sums + (_zeros(TILING.block_m, AT_ONCE * HEADS.value_pieces[at // HALVES].block // HALVES, TILING),)
    WEIGHTS: tl.constexpr = tl.float16 if TILING.value_pairs or queries[0].dtype.is_fp8() else queries[0].dtype
    prepared = _prepared(queries, TILING)
    row_max = sink * LOG2_E
    # Swapped, keys lie across warps, so the weights are added up in place, and across the tile only at the end.
    row_sum = _zeros(TILING.block_m, TILING.block_n, TILING) if TILING.swap_ab else tl.zeros_like(row_max)
    to_base_2 = (cap if TILING.capped else scale) * LOG2_E
    factor, to_tanh = to_base_2, scale / cap
    if TILING.twins:  # Each has its own scale.
        factor, to_tanh = _by_row(factor + 0 * row_end, TILING), _by_row(to_tanh + 0 * row_end, TILING)
    row_end = tl.minimum(row_end, end)

    origin = tile_origin(begin, TILING)
    if TILING.in_page:
        row_begin, clear_begin = tl.maximum(row_begin, begin), tl.maximum(clear_begin, begin)

    # Pages are read a tile ahead, by hand: Triton would spend half of the pipeline's stages on them.
    page = (
        _pages(table, origin, origin + tl.arange(0, TILING.block_n), end, HEADS, TILING) if HEADS.page_size > 0 else 0
    )
    if TILING.prefetch:
        next_page = _pages(table, origin + TILING.block_n, None, end, HEADS, TILING)
    for start in tl.range(origin, end, TILING.block_n):
        if TILING.prefetch:
            _prefetch(k, k_strides, next_page, pages, start + TILING.block_n, HEADS, TILING)
            next_page = _pages(table, start + 2 * TILING.block_n, None, end, HEADS, TILING)
        position = start + tl.arange(0, TILING.block_n)
        if TILING.in_page:
            live = is_in_pool(page, pages) & ((position >= begin) & (position < end))
        elif HEADS.sparse:
            live = is_in_pool(page, pages)
        else:  # with `is_in_pool`, the compiler awaits the second tile's pages before it has asked for all of the first
            live = (page >= 0) & (page < pages) if HEADS.page_size > 0 else position < end
        rows = _locate(k, k_strides, page, start, position, TILING.k_stride_token, HEADS, TILING)
        if HEADS.is_packed:
            keys = _load_packed(rows, live, HEADS)
        elif TILING.twins:
            keys = load_twins(rows, live, HEADS.key_dim, TILING.k_stride_d, TILING.k_stride_head, TILING.key_pairs)
        else:
            keys = _load_pieces(rows, live, TILING.k_stride_d, True, HEADS, TILING.key_pairs)
        if HEADS.values_in_keys:
            values = keys
        else:
            rows = _locate(v, v_strides, page, start, position, TILING.v_stride_token, HEADS, TILING)
            if TILING.twins:
                values = load_twins(
                    rows, live, HEADS.value_dim, TILING.v_stride_d, TILING.v_stride_head, TILING.value_pairs
                )
            else:
                values = _load_pieces(rows, live, TILING.v_stride_d, False, HEADS, TILING.value_pairs)
        if HEADS.page_size > 0:
            page = _pages(table, start + TILING.block_n, position + TILING.block_n, end, HEADS, TILING)

        scores = _scores(prepared, keys, TILING)
        if TILING.capped:
            scores = tanh(scores * to_tanh)
        if HEADS.sparse:
            scores = tl.where(tl.expand_dims(live, 1 - KEY_AXIS), scores, -float("inf"))
        elif (start < clear_begin) | (start + TILING.block_n > clear_end):
            key = tl.expand_dims(position, 1 - KEY_AXIS)
            scores = tl.where(
                (key >= _by_row(row_begin, TILING)) & (key < _by_row(row_end, TILING)), scores, -float("inf")
            )
        new_max = tl.maximum(row_max, tl.max(scores, KEY_AXIS) * to_base_2)
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)
        weights = tl.exp2(scores * factor - _by_row(shift, TILING))
        rescale = tl.exp2(row_max - shift)
        row_sum = row_sum * rescale[None, :] + weights if TILING.swap_ab else row_sum * rescale + tl.sum(weights, 1)
        sums = _add_values(sums, _by_row(rescale, TILING), weights.to(WEIGHTS), values, TILING)
        row_max = new_max

    total = tl.sum(row_sum, 0) if TILING.swap_ab else row_sum
    total += tl.where(sink == -float("inf"), 0.0, tl.exp2(sink * LOG2_E - row_max))
    share = _by_row(tl.where(total == 0, 0.0, 1 / total), TILING)
    results = ()  # type: tuple
    for at in tl.static_range(len(sums)):
        results = results + (tl.trans(sums[at] * share) if TILING.swap_ab else sums[at] * share,)
    return rejoined(results) if TILING.value_pairs else results, row_max + tl.log2(total)


@triton.jit
def load_sinks(sinks: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    if sinks is None:
        sink = tl.full(head.shape, -float("inf"), tl.float32)
    else:
        sink = tl.where(live, tl.load(sinks + head, mask=live, other=0.0).to(tl.float32), -float("inf"))
    return sink


@triton.jit
def store_rows(
    out: tl.tensor, row: tl.tensor, live: tl.tensor, results: tl.tuple, scale: tl.tensor, HEADS: tl.constexpr
) -> None:
    """Stores into a contiguous [rows, value_dim]."""
    for at in tl.static_range(len(results)):
        column = tl.arange(0, HEADS.value_pieces[at].block)[None, :]
        place = out + row.to(tl.int64)[:, None] * HEADS.value_dim + (HEADS.value_pieces[at].first + column)
        tl.store(
            place,
            (results[at] * scale).to(out.dtype.element_ty),
            mask=live[:, None] & (column < HEADS.value_pieces[at].width),
        )
