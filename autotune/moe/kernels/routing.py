"""Into and out of expert order: a counting sort of the pairs (with the input's quantisation), and the weighted sum.

The sort writes `order`, the pairs grouped by expert with no padding, and `tiles`, a table of int32 whose first row
holds the number of tiles and some zeroed counters, and whose other rows describe one tile each. Its integer atomics
leave the order within an expert to chance, which changes no result: a row's arithmetic does not depend on its place in
a tile.
A smaller last tile must keep that so, which is why `MoEProblem.obstacle` is strict about tails.
"""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait, prefetch
from autotune.moe.kernels.steps import local_expert, scale_statically, scale_to_range, store_result, token_choices
from autotune.moe.kernels.unpack import interlace

# The columns of `tiles`. DONE counts the gate/up programs that have finished the tile.
EXPERT, FIRST, ROWS, DONE, TILE_FIELDS = (tl.constexpr(column) for column in range(5))
TAKEN = tl.constexpr(1)  # in the first row: the items that `hopper` has handed out of gate/up, and next to it of down
SORT_BLOCK = tl.constexpr(1024)
QUANTISE_GROUPS = tl.constexpr(32)  # to a program
SUM_BLOCK = tl.constexpr(1024)
PREFETCH_BYTES = tl.constexpr(128 << 10)  # to a program


@triton.jit
def _my_pairs(pairs: tl.tensor, PROGRAMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    share = tl.cdiv(pairs, PROGRAMS)
    return tl.program_id(0) * share, tl.minimum(pairs, (tl.program_id(0) + 1) * share)


@triton.jit
def _count(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    ROUTING: tl.constexpr,
    BINS: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """Each program clears and fills its own row of `counts`, so no launch is needed to clear them."""
    counts += tl.program_id(0) * BINS
    tl.store(counts + tl.arange(0, BINS), 0)
    tl.debug_barrier()
    first, end = _my_pairs(pairs, PROGRAMS)
    for start in range(first, end, SORT_BLOCK):
        pair = start + tl.arange(0, SORT_BLOCK)
        expert = local_expert(ids, expert_map, pair, pair < end, ROUTING)
        tl.atomic_add(counts + expert, 1, mask=expert >= 0, sem="relaxed")


@triton.jit
def _place(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    ROUTING: tl.constexpr,
    BINS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    EVEN_UNIT: tl.constexpr,
) -> None:
    """With EVEN_UNIT, an expert's tiles share its rows evenly, in multiples of that. Else all but its last are full."""
    me = tl.program_id(0)
    bins = tl.arange(0, BINS)
    load = tl.zeros((BINS,), tl.int32)
    before_me = tl.zeros((BINS,), tl.int32)
    for program in tl.static_range(PROGRAMS):
        count = tl.load(counts + program * BINS + bins, cache_modifier=".cg")  # atomics bypass L1
        load += count
        before_me += tl.where(program < me, count, 0)
    first_row = tl.cumsum(load, 0) - load
    cursors = counts + (PROGRAMS + me) * BINS
    tl.store(cursors + bins, first_row + before_me)
    tl.debug_barrier()

    first, end = _my_pairs(pairs, PROGRAMS)
    for start in range(first, end, SORT_BLOCK):
        pair = start + tl.arange(0, SORT_BLOCK)
        expert = local_expert(ids, expert_map, pair, pair < end, ROUTING)
        row = tl.atomic_add(cursors + expert, 1, mask=expert >= 0, sem="relaxed")
        tl.store(order + row, pair, mask=expert >= 0)

    needed = tl.cdiv(load, BLOCK_M)
    after = tl.cumsum(needed, 0)
    field = BINS - 1 - bins
    tl.store(tiles + field, tl.where(field == 0, after, 0), mask=(field < TILE_FIELDS) & (me == 0))
    rows = BLOCK_M
    if EVEN_UNIT > 0:
        rows = tl.cdiv(load, tl.maximum(needed, 1) * EVEN_UNIT) * EVEN_UNIT
    for nth in range(me, tl.max(needed, 0), PROGRAMS):
        entry = tiles + (1 + after - needed + nth) * TILE_FIELDS
        tl.store(entry + EXPERT, bins, mask=nth < needed)
        tl.store(entry + FIRST, first_row + nth * rows, mask=nth < needed)
        tl.store(entry + ROWS, tl.minimum(load - nth * rows, rows), mask=nth < needed)
        tl.store(entry + DONE, 0, mask=nth < needed)


@triton.jit
def _quantise(
    x: tl.tensor,
    xq: tl.tensor,
    x_scale: tl.tensor,
    block: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    HIDDEN: tl.constexpr,
    QUANT: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (HIDDEN + QUANT.group - 1) // QUANT.group
    group = block * QUANTISE_GROUPS + tl.arange(0, QUANTISE_GROUPS)
    token = (group // GROUPS).to(tl.int64)
    k = (group % GROUPS * QUANT.group)[:, None] + tl.arange(0, QUANT.group)[None, :]
    inside = (token < tokens)[:, None] & (k < HIDDEN)
    values = tl.load(x + token[:, None] * x_stride + k, mask=inside, other=0.0).to(tl.float32)
    if QUANT.static:
        values = scale_statically(values, x_scale, QUANT)
    elif QUANT.largest > 0:
        values, scale = scale_to_range(values, QUANT)
        tl.store(x_scale + group, scale, mask=token < tokens)
    values = values.to(xq.dtype.element_ty)
    if QUANT.largest > 0:
        tl.store(xq + token[:, None] * HIDDEN + k, values, mask=inside)
    else:
        places = xq + token[:, None] * (GROUPS * QUANT.group) + k
        tl.store(places, interlace(values) if QUANT.interlaced else values, mask=(token < tokens)[:, None])


@triton.jit
def _prefetch_weights(
    w: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    pairs: tl.tensor,
    nth: tl.tensor,
    EXPERT_BYTES: tl.constexpr,
    ROUTING: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """Prefetches a piece of what the first tiles will read: the weights of the lowest experts that the first pairs
    chose.
    """
    PIECES: tl.constexpr = (EXPERT_BYTES + PREFETCH_BYTES - 1) // PREFETCH_BYTES
    pair = tl.arange(0, 256)
    chosen = local_expert(ids, expert_map, pair, pair < pairs, ROUTING)
    is_chosen = tl.histogram(tl.maximum(chosen, 0), BINS, chosen >= 0) > 0
    expert = tl.sum((tl.cumsum(is_chosen.to(tl.int32), 0) <= nth // PIECES).to(tl.int32))
    if expert < ROUTING.experts:
        start = nth % PIECES * PREFETCH_BYTES
        first = w.to(tl.pointer_type(tl.uint8)) + (expert.to(tl.int64) * EXPERT_BYTES + start)
        prefetch(first, tl.minimum(EXPERT_BYTES - start, PREFETCH_BYTES))


@triton.jit(do_not_specialize=["tokens"])
def count_and_quantise(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,  # [2 * PROGRAMS, BINS]: counts, then cursors
    order: tl.tensor,
    tiles: tl.tensor,
    x: tl.tensor,
    xq: tl.tensor,
    x_scale: tl.tensor,
    w: tl.tensor,  # of gate and up
    tokens: tl.tensor,
    x_stride: tl.tensor,
    EXPERT_BYTES: tl.constexpr,
    PREFETCHERS: tl.constexpr,
    ROUTING: tl.constexpr,
    QUANT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BINS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    EVEN_UNIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first PROGRAMS programs count; a lone one finishes the sort too.

    Memory would idle meanwhile, so the next PREFETCHERS call weights into L2. The others quantise.
    """
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    if tl.program_id(0) < PROGRAMS:
        _count(ids, expert_map, counts, tokens * ROUTING.topk, ROUTING, BINS, PROGRAMS)
        if PROGRAMS == 1:
            tl.debug_barrier()
            _place(
                ids,
                expert_map,
                counts,
                order,
                tiles,
                tokens * ROUTING.topk,
                ROUTING,
                BINS,
                PROGRAMS,
                BLOCK_M,
                EVEN_UNIT,
            )
    elif PREFETCHERS > 0 and tl.program_id(0) < PROGRAMS + PREFETCHERS:
        _prefetch_weights(
            w, ids, expert_map, tokens * ROUTING.topk, tl.program_id(0) - PROGRAMS, EXPERT_BYTES, ROUTING, BINS
        )
    elif QUANT.group > 0:
        _quantise(x, xq, x_scale, tl.program_id(0) - (PROGRAMS + PREFETCHERS), tokens, x_stride, HIDDEN, QUANT)


@triton.jit(do_not_specialize=["tokens"])
def place(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    ROUTING: tl.constexpr,
    BINS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    EVEN_UNIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    _place(ids, expert_map, counts, order, tiles, tokens * ROUTING.topk, ROUTING, BINS, PROGRAMS, BLOCK_M, EVEN_UNIT)


@triton.jit
def weighted_sum(
    y: tl.tensor,  # [pairs, HIDDEN]; rows of pairs with no expert here were never written
    ids: tl.tensor,
    expert_map: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    addend: tl.tensor,
    scale: tl.tensor,
    ROUTING: tl.constexpr,
    HIDDEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (HIDDEN + SUM_BLOCK - 1) // SUM_BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n = tl.program_id(0) % BLOCKS * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    pdl_launch_dependents(PDL)
    experts, shares = token_choices(ids, expert_map, topk_weights, token, ROUTING)
    pdl_wait(PDL)
    total = tl.zeros((SUM_BLOCK,), tl.float32)
    for slot in tl.static_range(tl.constexpr(ROUTING.topk)):
        row = tl.load(
            y + (token * ROUTING.topk + slot) * HIDDEN + n, mask=(experts[slot] >= 0) & (n < HIDDEN), other=0.0
        )
        total += row.to(tl.float32) * shares[slot]
    store_result(out, out_stride, addend, total * scale, token, n, HIDDEN)
