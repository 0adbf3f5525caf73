"""A warp group that multiplies two sets of weights by an item's rows, and writes the results.

The rows are the right operand, whose width an instruction fixes. So there is code for each multiple of 32 rows, and an
item takes the narrowest that holds it. A width that is no power of two is made of two pieces.
"""

from autotune.compat.channels import GROUP_ROWS, await_full, mark_empty, receive_item, stage_of
from autotune.compat.gluon import constexpr_function, gl, hopper, jit, sums_layout
from autotune.moe.kernels.hopper_fp8.buffers import FIRST_ROWS, SETS, STEP_K, UNIT, Notes, Ring, first_output
from autotune.moe.kernels.hopper_items import ITEM_FIELDS, Item
from autotune.moe.kernels.lookup import to_fp8
from autotune.moe.kernels.steps import activate, load_bias
from autotune.moe.kernels.unpack import STRETCH

# A thread has a run of 16 bytes in each of the two rows that a product wants of it.
_CODES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],
        [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)
_WRITTEN = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@constexpr_function
def _first_piece(width: int) -> int:
    return 1 << width.bit_length() - 1


@jit
def _by_byte(table: gl.shared_memory_descriptor, codes: gl.tensor) -> gl.tensor:
    grouped = codes.reshape([GROUP_ROWS, table.shape[1], STEP_K // 2 // table.shape[1]])
    entries, _ = gl.broadcast(table.load(gl.SliceLayout(2, grouped.type.layout))[:, :, None], grouped)
    return gl.convert_layout(entries.reshape(codes.shape), _CODES, assert_trivial=True)


@jit
def _weights(ring: Ring, place: gl.tensor, MATRIX: gl.constexpr) -> gl.tensor:
    """Returns a set's weights for a step, in the order of `unpack.interlace_bytes`."""
    codes = ring.codes.index(place).load(_CODES)
    zeros = _by_byte(ring.tables[1].index(place), codes) if len(ring.tables) > 1 else None
    first, second = to_fp8(codes, _by_byte(ring.tables[0].index(place), codes), zeros, MATRIX)
    parts = gl.join(first, second).reshape([GROUP_ROWS, 4, 4, 4, 2])  # run, word, nibble, half
    return parts.permute((0, 2, 4, 1, 3)).reshape([GROUP_ROWS, STEP_K])


@jit
def _pieces(ring: Ring, stage: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    FIRST: gl.constexpr = _first_piece(WIDTH)
    rows = ring.rows[0].index(stage)
    if FIRST == WIDTH:
        return (rows.slice(0, FIRST),)
    else:
        return rows.slice(0, FIRST), ring.rows[1].index(stage) if FIRST == FIRST_ROWS else rows.slice(FIRST, UNIT)


@jit
def _zeros(pieces: gl.tuple) -> gl.tuple:
    sums = ()  # type: tuple
    for at in gl.static_range(len(pieces)):
        sums = sums + (gl.zeros([GROUP_ROWS, pieces[at].shape[0]], gl.float32, sums_layout(pieces[at].shape[0], 8)),)
    return sums


@jit
def _start(weights: gl.tensor, pieces: gl.tuple, sums: gl.tuple) -> gl.tuple:
    started = ()  # type: tuple
    for at in gl.static_range(len(pieces)):
        left = gl.convert_layout(
            weights, gl.DotOperandLayout(0, sums_layout(pieces[at].shape[0], 8), 4), assert_trivial=True
        )
        started = started + (hopper.warpgroup_mma(left, pieces[at].permute((1, 0)), sums[at], is_async=True),)
    return started


@jit
def _sum(ring: Ring, step: gl.tensor, GROUP: gl.constexpr, WIDTH: gl.constexpr, MATRIX: gl.constexpr) -> gl.tuple:
    """The second set is unpacked under the first one's product. The other warp group fills the gap that is left."""
    first, second = _zeros(_pieces(ring, 0, WIDTH)), _zeros(_pieces(ring, 0, WIDTH))
    for nth in range(MATRIX.k_padded // STEP_K):
        await_full(ring.channel, step + nth)
        stage = stage_of(ring.channel, step + nth)
        pieces, place = _pieces(ring, stage, WIDTH), stage * SETS + 2 * GROUP
        running = _start(_weights(ring, place, MATRIX), pieces, first)
        running = running + _start(_weights(ring, place + 1, MATRIX), pieces, second)
        sums = hopper.warpgroup_mma_wait(0, deps=running)
        first, second = sums[: len(pieces)], sums[len(pieces) :]
        mark_empty(ring.channel, step + nth)
    return first, second


@jit
def _terms(tensors: gl.tuple, item: Item, SET: gl.constexpr, PARTS: gl.constexpr, MATRIX: gl.constexpr) -> gl.tuple:
    """Returns what a set's sums are multiplied by, and what is added to them."""
    overall, bias, _ = tensors
    n = first_output(item.block, SET, PARTS) + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, sums_layout(UNIT, 8)))
    added = () if bias is None else (load_bias(bias, item.expert, n, SET % PARTS, PARTS, MATRIX),)
    return (gl.load(overall + item.expert * PARTS + SET % PARTS) * (1 / STRETCH),) + added


@jit
def _scaled(sums: gl.tensor, scales: gl.tensor, terms: gl.tuple) -> gl.tensor:
    sums *= scales[None, :] * terms[0]
    if len(terms) > 1:
        sums += gl.convert_layout(terms[1], gl.SliceLayout(1, sums_layout(sums.shape[1], 8)), assert_trivial=True)[
            :, None
        ]
    return sums


@jit
def _store(out: gl.tensor, values: gl.tensor, places: gl.tuple, first_n: gl.tensor, MATRIX: gl.constexpr) -> None:
    starts, live = places
    values = gl.convert_layout(values.to(out.dtype.element_ty).permute((1, 0)), _WRITTEN)
    n = first_n + gl.arange(0, GROUP_ROWS, gl.SliceLayout(0, _WRITTEN))[None, :]
    gl.store(out + starts[:, None] + n, values, mask=live[:, None] & (n < MATRIX.n))


@jit
def _multiply(
    buffers: gl.tuple,
    done: gl.tensor,
    item: Item,
    terms: gl.tuple,
    out: gl.tensor,
    GROUP: gl.constexpr,
    WIDTH: gl.constexpr,
    PARTS: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
    ACT: gl.constexpr,
) -> None:
    _, ring, notes = buffers
    firsts, seconds = _sum(ring, done * (MATRIX.k_padded // STEP_K), GROUP, WIDTH, MATRIX)
    await_full(notes.channel, done)
    for at in gl.static_range(len(firsts)):
        scales, places = _noted(notes, done, item, at * _first_piece(WIDTH), firsts[at].shape[1], MATRIX, GEMM)
        first, second = _scaled(firsts[at], scales, terms[0]), _scaled(seconds[at], scales, terms[1])
        if GEMM.is_up:
            first, second = activate(first, second, ACT), activate(second, first, ACT)
        _store(out, first, places, first_output(item.block, 2 * GROUP, PARTS), MATRIX)
        if PARTS == 1:
            _store(out, second, places, first_output(item.block, 2 * GROUP + 1, PARTS), MATRIX)


@jit
def _noted(
    notes: Notes,
    done: gl.tensor,
    item: Item,
    FIRST: gl.constexpr,
    ROWS: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tuple:
    """Returns the scales of a piece's rows. Also where their results begin, and which of them exist."""
    stage, at = stage_of(notes.channel, done), gl.arange(0, ROWS, gl.SliceLayout(1, _WRITTEN)) + FIRST
    scales = notes.scales.index(stage).slice(FIRST, ROWS).load(gl.SliceLayout(0, sums_layout(ROWS, 8)))
    if GEMM.is_up:
        starts = (item.first_row + at).to(gl.int64) * MATRIX.n_padded
    else:
        starts = notes.pairs.index(stage).slice(FIRST, ROWS).load(gl.SliceLayout(1, _WRITTEN)).to(gl.int64) * MATRIX.n
    return scales, (starts, at < item.rows)


@jit
def _sit_out(ring: Ring, notes: Notes, done: gl.tensor, MATRIX: gl.constexpr) -> None:
    """Passes over an item whose outputs end before this group's."""
    STEPS: gl.constexpr = MATRIX.k_padded // STEP_K
    for nth in range(STEPS):
        await_full(ring.channel, done * STEPS + nth)
        mark_empty(ring.channel, done * STEPS + nth)
    await_full(notes.channel, done)


@jit
def take_sets(
    buffers: gl.tuple,
    tensors: gl.tuple,
    GROUP: gl.constexpr,
    PARTS: gl.constexpr,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
    ACT: gl.constexpr,
) -> None:
    (items, ring, notes), done = buffers, gl.to_tensor(0)
    item = Item(*receive_item(items, done, ITEM_FIELDS))
    while item.expert >= 0:
        if first_output(item.block, 2 * GROUP, PARTS) >= MATRIX.n:
            _sit_out(ring, notes, done, MATRIX)
        else:
            terms = _terms(tensors, item, 2 * GROUP, PARTS, MATRIX), _terms(tensors, item, 2 * GROUP + 1, PARTS, MATRIX)
            for WIDTH in gl.static_range(UNIT, FIRST_ROWS + 2 * UNIT, UNIT):
                if (item.rows + UNIT - 1) // UNIT * UNIT == WIDTH:
                    _multiply(buffers, done, item, terms, tensors[2], GROUP, WIDTH, PARTS, MATRIX, GEMM, ACT)
        mark_empty(notes.channel, done)
        done += 1
        item = Item(*receive_item(items, done, ITEM_FIELDS))
