"""The steps that the multiplying warp groups share: scores, the online softmax, and writing a result."""

from autotune.attention.kernels.hopper.items import Cache, Results
from autotune.attention.kernels.schedule import Item, visible_keys
from autotune.attention.kernels.softmax import LOG2_E, head_scale, is_in_pool
from autotune.compat.channels import GROUP_ROWS
from autotune.compat.gluon import constexpr_function, gl, hopper, jit, sums_layout
from autotune.compat.kernel_steps import tanh


@constexpr_function
def by_row(columns: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, sums_layout(columns))


@constexpr_function
def _store_layout(columns: int) -> gl.DistributedLinearLayout:
    """Neighbouring threads swap half of their sums, so that four of them write a whole sector of 16-bit values."""
    further = [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [8, 0], *further], lanes, [[16, 0], [32, 0]], [], [64, columns])


@jit
def zero_sums(tiles: gl.tuple) -> gl.tuple:
    sums = ()  # type: tuple
    for at in gl.static_range(len(tiles)):
        sums = sums + (gl.zeros([GROUP_ROWS, tiles[at].shape[2]], gl.float32, sums_layout(tiles[at].shape[2])),)
    return sums


@jit
def scaled(sums: gl.tuple, factor: gl.tensor) -> gl.tuple:
    results = ()  # type: tuple
    for at in gl.static_range(len(sums)):
        results = results + (
            sums[at] * gl.convert_layout(factor, by_row(sums[at].shape[1]), assert_trivial=True)[:, None],
        )
    return results


@jit
def opaque_zero(step: gl.tensor) -> gl.tensor:
    """Returns 0, though the compiler cannot tell. An address that adds it is not computed ahead of the loop, which
    would take more registers than there are.
    """
    return step >> 31


@jit
def own_queries(tiles: gl.tuple, group: gl.tensor, TILING: gl.constexpr) -> gl.tuple:
    """Returns a warp group's queries, in shared memory or held in registers."""
    BITS: gl.constexpr = tiles[0].dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(TILING.block_n, BITS), 32 // BITS)
    queries = ()  # type: tuple
    for at in gl.static_range(len(tiles)):
        queries = queries + (tiles[at].index(group).load(LAYOUT) if TILING.holds_queries else tiles[at].index(group),)
    return queries


@jit
def start_scores(queries: gl.tuple, keys: gl.tuple, stage: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = sums_layout(TILING.block_n, keys[0].dtype.primitive_bitwidth)
    scores = gl.zeros([GROUP_ROWS, TILING.block_n], gl.float32, LAYOUT)
    for at in gl.static_range(len(keys)):
        right = keys[at].index(stage).permute((1, 0))
        scores = hopper.warpgroup_mma(queries[at], right, scores, use_acc=at > 0, is_async=True)
    return scores


@jit
def await_scores(started: gl.tensor, LATER: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    """`LATER` products were started after this one, and run on."""
    scores = hopper.warpgroup_mma_wait(LATER, deps=[started])
    return gl.convert_layout(scores, sums_layout(TILING.block_n), assert_trivial=True)


@jit
def as_operand(weights: gl.tensor, tiles: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns the weights as the left operand of an MMA with these values. No thread's share changes."""
    layout: gl.constexpr = gl.DotOperandLayout(0, sums_layout(tiles.shape[2]), 2)
    return gl.convert_layout(weights.to(tiles.dtype), layout, assert_trivial=True)


@jit
def start_sums(
    weights: gl.tensor, values: gl.tuple, stage: gl.tensor, sums: gl.tuple, IN_REGISTERS: gl.constexpr
) -> gl.tuple:
    started = ()  # type: tuple
    for at in gl.static_range(len(values)):
        left = as_operand(weights, values[at]) if IN_REGISTERS else weights
        started = started + (hopper.warpgroup_mma(left, values[at].index(stage), sums[at], is_async=True),)
    return started


@jit
def await_sums(started: gl.tuple, weights: gl.tensor) -> gl.tuple:
    """The weights must stay as they are until then."""
    return hopper.warpgroup_mma_wait(0, deps=started + (weights,))[: len(started)]


@jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Returns [rows, the four threads that share a row]. They add theirs up only at an item's end."""
    return gl.sum(gl.sum(gl.reshape(weights, [GROUP_ROWS, weights.shape[1] // 8, 4, 2]), 1), 2)


@jit
def fixed_terms(item: Item, row: gl.tensor, given: gl.tuple, HEADS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Returns what stays the same through an item: the keys that its rows see, and the factors of their scores."""
    scale, q_scale, q_scale_stride, k_scale, k_scale_stride, cap = given
    scale = head_scale(head_scale(scale, k_scale, k_scale_stride, item.kv_head), q_scale, q_scale_stride, item.kv_head)
    factors = (cap if TILING.capped else scale) * LOG2_E, scale / cap
    return visible_keys(item, row, HEADS, TILING) + factors


@jit
def begin_softmax(
    item: Item, GROUP: gl.constexpr, given: gl.tuple, HEADS: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """Returns the fixed terms, and then the rows' maxima and sums."""
    row = item.first_row + GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, by_row(TILING.block_n))
    fixed = fixed_terms(item, row, given, HEADS, TILING)
    zeros = gl.zeros([GROUP_ROWS, TILING.block_n], gl.float32, sums_layout(TILING.block_n))
    return fixed, (gl.full([GROUP_ROWS], -float("inf"), gl.float32, by_row(TILING.block_n)), _thread_sums(zeros))


@jit
def chosen_keys(source: Cache, item: Item, at: gl.tensor) -> gl.tensor:
    """Tells which of these entries of a sparse table name a key."""
    inside = at < item.end
    entries = source.table + item.request.to(gl.int64) * source.table_stride + at
    return is_in_pool(gl.load(entries, mask=inside, other=-1), source.pages)


@jit
def softmax(scores: gl.tensor, start: gl.tensor, fixed: gl.tuple, state: gl.tuple, TILING: gl.constexpr) -> gl.tuple:
    """Returns a tile's weights, what the earlier sums must be multiplied by, and the new state."""
    row_begin, row_end, clear_begin, clear_end, to_base_2, to_tanh = fixed
    row_max, row_sum = state
    if TILING.capped:
        scores = tanh(scores * to_tanh)
    # A key's place is a constant and a part that is one for each thread. Kept apart, they take no registers.
    key = gl.arange(0, TILING.block_n, gl.SliceLayout(0, sums_layout(TILING.block_n)))[None, :]
    if start < clear_begin:
        scores = gl.where((key & ~6) >= (row_begin - start)[:, None] - (key & 6), scores, -float("inf"))
    if start + TILING.block_n > clear_end:
        scores = gl.where((key & ~6) < (row_end - start)[:, None] - (key & 6), scores, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * to_base_2)
    shift = gl.where(new_max == -float("inf"), 0.0, new_max)
    weights, rescale = gl.exp2(scores * to_base_2 - shift[:, None]), gl.exp2(row_max - shift)
    row_sum *= gl.convert_layout(rescale, gl.SliceLayout(1, row_sum.type.layout), assert_trivial=True)[:, None]
    return weights, rescale, (new_max, row_sum + _thread_sums(weights))


@jit
def _places(item: Item, row: gl.tensor, HEADS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Returns where these rows of an item's tile lie in the result and in scratch, and whether they exist."""
    own = item.first_row + row
    whole = ((item.first_token + own // HEADS.group) * HEADS.kv_heads + item.kv_head) * HEADS.group + own % HEADS.group
    return (
        whole.to(gl.int64),
        ((item.scratch * TILING.block_m + row) * HEADS.kv_heads + item.kv_head).to(gl.int64),
        own < item.rows,
    )


@jit
def end_softmax(
    item: Item, GROUP: gl.constexpr, state: gl.tuple, results: Results, HEADS: gl.constexpr, TILING: gl.constexpr
) -> gl.tensor:
    """Writes the log-sum-exp, and returns what the sums must be multiplied by."""
    row_max, row_sum = state
    total = gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout, assert_trivial=True)
    row = GROUP * GROUP_ROWS + gl.arange(0, row_max.shape[0], row_max.type.layout)
    whole, part, live = _places(item, row, HEADS, TILING)
    factor = head_scale(results.out_scale, results.v_scale, results.v_scale_stride, item.kv_head)
    if results.sinks is not None:
        has_sink = live & (item.request < results.sequences) & (item.part == 0)
        sink = gl.load(results.sinks + whole % (HEADS.kv_heads * HEADS.group), mask=has_sink, other=0.0).to(gl.float32)
        sink = gl.where(has_sink, sink * LOG2_E, -float("inf"))
        new_max = gl.maximum(row_max, sink)
        shift = gl.where(new_max == -float("inf"), 0.0, new_max)
        rescale = gl.exp2(row_max - shift)
        row_max, total, factor = new_max, total * rescale + gl.exp2(sink - shift), factor * rescale
    if item.scratch >= 0:
        gl.store(results.part_lse + part, row_max + gl.log2(total), mask=live)
    elif results.lse is not None:
        gl.store(results.lse + whole, (row_max + gl.log2(total)) / LOG2_E, mask=live)
    return gl.where(total == 0, 0.0, factor / total)


@jit
def store_piece(
    out: gl.tensor,
    values: gl.tensor,
    item: Item,
    GROUP: gl.constexpr,
    IS_PART: gl.constexpr,
    PIECE: gl.constexpr,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    row = GROUP * GROUP_ROWS + gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))
    whole, part, live = _places(item, row, HEADS, TILING)
    column = gl.arange(0, PIECE.block, gl.SliceLayout(0, values.type.layout))[None, :]
    inside = live[:, None] & (column < PIECE.width)
    gl.store(
        out + (part if IS_PART else whole)[:, None] * HEADS.value_dim + (PIECE.first + column), values, mask=inside
    )


@jit
def _for(out: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Returns the sums in the type of `out`, and in a layout in which whole sectors of that are written."""
    if out.dtype.element_ty == gl.float32:
        return sums
    else:
        return gl.convert_layout(sums.to(out.dtype.element_ty), _store_layout(sums.shape[1]))


@jit
def store_sums(
    item: Item,
    GROUP: gl.constexpr,
    sums: gl.tuple,
    FIRST: gl.constexpr,
    results: Results,
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """`sums` are the pieces of a value from `FIRST` on."""
    for at in gl.static_range(len(sums)):
        if item.scratch < 0:
            rounded = _for(results.out, sums[at])
            store_piece(results.out, rounded, item, GROUP, False, HEADS.value_pieces[FIRST + at], HEADS, TILING)
        else:
            values = _for(results.part_out, sums[at])
            store_piece(results.part_out, values, item, GROUP, True, HEADS.value_pieces[FIRST + at], HEADS, TILING)
