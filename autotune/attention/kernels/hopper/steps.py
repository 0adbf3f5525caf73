"""The steps that the multiplying warp groups share: scores, the online softmax, and writing a result."""

from autotune.attention.kernels.hopper.items import sums_layout
from autotune.attention.kernels.schedule import sight
from autotune.attention.kernels.softmax import LOG2_E, head_scale, is_in_pool
from autotune.compat.gluon import constexpr_function, gl, hopper, jit
from autotune.runtime.channels import GROUP_ROWS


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
def own_queries(tiles: gl.tuple, group: gl.tensor, T: gl.constexpr) -> gl.tuple:
    """In shared memory, or held in registers.

    In a loop, callers add `step >> 31`, which is 0, to the group. The compiler cannot tell, so it does not work out
    each product's address ahead of the loop, for which there are too few registers.
    """
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(T.block_n), 2)
    queries = ()  # type: tuple
    for at in gl.static_range(len(tiles)):
        queries = queries + (tiles[at].index(group).load(LAYOUT) if T.holds_queries else tiles[at].index(group),)
    return queries


@jit
def start_scores(queries: gl.tuple, keys: gl.tuple, stage: gl.tensor, T: gl.constexpr) -> gl.tensor:
    scores = gl.zeros([GROUP_ROWS, T.block_n], gl.float32, sums_layout(T.block_n))
    for at in gl.static_range(len(keys)):
        right = keys[at].index(stage).permute((1, 0))
        scores = hopper.warpgroup_mma(queries[at], right, scores, use_acc=at > 0, is_async=True)
    return scores


@jit
def as_operand(weights: gl.tensor, tiles: gl.shared_memory_descriptor) -> gl.tensor:
    """The left one, for a product with these values. No thread's share changes."""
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
    """[rows, the four threads that share a row]. They add theirs up only at an item's end."""
    return gl.sum(gl.sum(gl.reshape(weights, [GROUP_ROWS, weights.shape[1] // 8, 4, 2]), 1), 2)


@jit
def begin_softmax(item: gl.tuple, GROUP: gl.constexpr, given: gl.tuple, H: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """What stays the same through an item, and then its rows' maxima and sums."""
    scale, k_scale, k_scale_stride, cap = given
    scale = head_scale(scale, k_scale, k_scale_stride, item[1])
    row = item[3] + GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, by_row(T.block_n))
    fixed = sight(item, row, H, T) + ((cap if T.capped else scale) * LOG2_E, -2 * LOG2_E * scale / cap)
    zeros = gl.zeros([GROUP_ROWS, T.block_n], gl.float32, sums_layout(T.block_n))
    return fixed, (gl.full([GROUP_ROWS], -float("inf"), gl.float32, by_row(T.block_n)), _thread_sums(zeros))


@jit
def chosen_keys(source: gl.tuple, item: gl.tuple, start: gl.tensor, T: gl.constexpr) -> gl.tensor:
    """Which entries of a sparse table name a key."""
    _, _, table, table_stride, pages = source
    at = start + gl.arange(0, T.block_n, gl.SliceLayout(0, sums_layout(T.block_n)))
    return is_in_pool(gl.load(table + item[0].to(gl.int64) * table_stride + at, mask=at < item[7], other=-1), pages)


@jit
def softmax(scores: gl.tensor, start: gl.tensor, fixed: gl.tuple, state: gl.tuple, T: gl.constexpr) -> gl.tuple:
    """A tile's weights, what the earlier sums must be multiplied by, and the new state."""
    row_begin, row_end, clear_begin, clear_end, to_base_2, to_tanh = fixed
    row_max, row_sum = state
    if T.capped:
        scores = 2 / (1 + gl.exp2(scores * to_tanh)) - 1
    # A key's place is a constant and a part that is one for each thread. Kept apart, they take no registers.
    key = gl.arange(0, T.block_n, gl.SliceLayout(0, sums_layout(T.block_n)))[None, :]
    if start < clear_begin:
        scores = gl.where((key & ~6) >= (row_begin - start)[:, None] - (key & 6), scores, -float("inf"))
    if start + T.block_n > clear_end:
        scores = gl.where((key & ~6) < (row_end - start)[:, None] - (key & 6), scores, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * to_base_2)
    shift = gl.where(new_max == -float("inf"), 0.0, new_max)
    weights, rescale = gl.exp2(scores * to_base_2 - shift[:, None]), gl.exp2(row_max - shift)
    row_sum *= gl.convert_layout(rescale, gl.SliceLayout(1, row_sum.type.layout), assert_trivial=True)[:, None]
    return weights, rescale, (new_max, row_sum + _thread_sums(weights))


@jit
def _places(item: gl.tuple, row: gl.tensor, H: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Of these rows of an item's tile: in the result, in scratch, and whether they exist."""
    _, kv_head, first_token, first_row, rows, _, _, _, scratch, _ = item
    own = first_row + row
    whole = ((first_token + own // H.group) * H.kv_heads + kv_head) * H.group + own % H.group
    return whole.to(gl.int64), ((scratch * T.block_m + row) * H.kv_heads + kv_head).to(gl.int64), own < rows


@jit
def end_softmax(
    item: gl.tuple, GROUP: gl.constexpr, state: gl.tuple, results: gl.tuple, H: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """Writes the log-sum-exp, and returns what the sums must be multiplied by."""
    _, lse, _, part_lse, sinks, sequences, out_scale, v_scale, v_scale_stride = results
    row_max, total = state[0], gl.convert_layout(gl.sum(state[1], 1), by_row(T.block_n), assert_trivial=True)
    row = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, by_row(T.block_n))
    whole, part, live = _places(item, row, H, T)
    factor = head_scale(out_scale, v_scale, v_scale_stride, item[1])
    if sinks is not None:
        has_sink = live & (item[0] < sequences) & (item[9] == 0)
        sink = gl.load(sinks + whole % (H.kv_heads * H.group), mask=has_sink, other=0.0).to(gl.float32)
        sink = gl.where(has_sink, sink * LOG2_E, -float("inf"))
        new_max = gl.maximum(row_max, sink)
        shift = gl.where(new_max == -float("inf"), 0.0, new_max)
        rescale = gl.exp2(row_max - shift)
        row_max, total, factor = new_max, total * rescale + gl.exp2(sink - shift), factor * rescale
    if item[8] >= 0:
        gl.store(part_lse + part, row_max + gl.log2(total), mask=live)
    elif lse is not None:
        gl.store(lse + whole, (row_max + gl.log2(total)) / LOG2_E, mask=live)
    return gl.where(total == 0, 0.0, factor / total)


@jit
def _store(
    out: gl.tensor,
    values: gl.tensor,
    item: gl.tuple,
    GROUP: gl.constexpr,
    WHICH: gl.constexpr,
    PIECE: gl.constexpr,
    H: gl.constexpr,
    T: gl.constexpr,
) -> None:
    places = _places(item, GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, values.type.layout)), H, T)
    column = gl.arange(0, PIECE[2], gl.SliceLayout(0, values.type.layout))[None, :]
    inside = places[2][:, None] & (column < PIECE[1])
    gl.store(out + places[WHICH][:, None] * H.value_dim + (PIECE[0] + column), values, mask=inside)


@jit
def store_sums(
    item: gl.tuple,
    GROUP: gl.constexpr,
    sums: gl.tuple,
    FIRST: gl.constexpr,
    results: gl.tuple,
    H: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """`sums` are the pieces of a value from `FIRST` on."""
    out, part_out = results[0], results[2]
    for at in gl.static_range(len(sums)):
        if item[8] < 0:
            values = gl.convert_layout(sums[at].to(out.dtype.element_ty), _store_layout(sums[at].shape[1]))
            _store(out, values, item, GROUP, 0, H.value_pieces[FIRST + at], H, T)
        else:
            _store(part_out, sums[at], item, GROUP, 1, H.value_pieces[FIRST + at], H, T)
