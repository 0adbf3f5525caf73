"""The structure `direct` for 4-bit weights. It computes in float32, and no value moves between threads until the end.

Tiles are [rows, lanes, 4 words]. A lane is a thread's run of 32 weights, and it has the same run of a few rows. Every
load has two dimensions, which leaves the compiler no choice in how it spreads them over threads.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from autotune.compat.constants import Constants
from autotune.compat.kernel_steps import READ_ONCE, pdl_launch_dependents, pdl_wait
from autotune.moe.kernels.steps import activate, load_bias, local_expert, row_and_block, store_result, token_choices
from autotune.moe.kernels.unpack import RUN, load_words, multiplier, nibbles, pick, step_offset

_RAISED = tl.constexpr(2.0**64)  # rows are multiplied by this, or their products with tiny e2m1 codes would underflow


@dataclass(frozen=True)
class Lanes(Constants):
    runs: int  # of one step along the inputs
    teams: int  # of that many lanes, each with rows of its own
    rows: int  # of a team


@triton.jit
def _inputs(start: tl.tensor, TEAMS: tl.constexpr) -> tl.tensor:
    """Returns where each lane's run begins."""
    return start + tl.arange(0, TEAMS.teams * TEAMS.runs) % TEAMS.runs * RUN


@triton.jit
def _zeros(TEAMS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = TEAMS.rows
    LANES: tl.constexpr = TEAMS.teams * TEAMS.runs
    return tl.zeros((ROWS, LANES), tl.float32)


@triton.jit
def _load_block(
    matrix: tl.tuple,
    expert: tl.tensor,
    first_n: tl.tensor,
    start: tl.tensor,
    UP: tl.constexpr,
    MATRIX: tl.constexpr,
    TEAMS: tl.constexpr,
) -> tl.tuple:
    """Words, the scales of a run's two halves, and zero points. Without an expert, all words are 0."""
    LANES: tl.constexpr = TEAMS.teams * TEAMS.runs
    w, scale, zero = matrix
    at = tl.arange(0, TEAMS.rows * LANES)
    n, k = first_n + at % LANES // TEAMS.runs * TEAMS.rows + at // LANES, start + at % TEAMS.runs * RUN
    inside = (expert >= 0) & (k < MATRIX.k) & ((n < MATRIX.n) | (MATRIX.n % (TEAMS.teams * TEAMS.rows) == 0))
    run = w + expert.to(tl.int64) * MATRIX.stride_e + step_offset(UP, n, k // 128 * 128, MATRIX) + k % 128 // RUN * 16
    words = tl.load(
        run.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, 4),
        mask=inside[:, None],
        other=0,
        eviction_policy=READ_ONCE,
    )

    n = first_n + tl.arange(0, LANES)[None, :] // TEAMS.runs * TEAMS.rows + tl.arange(0, TEAMS.rows)[:, None]
    k = _inputs(start, TEAMS)[None, :]
    inside = (expert >= 0) & (k < MATRIX.k) & ((n < MATRIX.n) | (MATRIX.n % (TEAMS.teams * TEAMS.rows) == 0))
    scales = load_words(scale, expert, UP * MATRIX.n + n, k, inside, MATRIX)
    zeros = 8.0
    if zero is not None:
        zeros = pick(load_words(zero, expert, UP * MATRIX.n + n, k, inside, MATRIX), zero, k, MATRIX).to(tl.float32)[
            :, :, None
        ]
    first, second = pick(scales, scale, k, MATRIX), pick(scales, scale, k + RUN // 2, MATRIX)
    return words.reshape(TEAMS.rows, LANES, 4), first, second, zeros


@triton.jit
def _eight(values: tl.tensor) -> tl.tuple:
    """Takes [lanes, 4 words, 8 nibbles] apart by nibble."""
    even, odd = tl.split(values.reshape(values.shape[0], 4, 2, 2, 2))
    zero_four, two_six = tl.split(even)
    one_five, three_seven = tl.split(odd)
    zero, four = tl.split(zero_four)
    one, five = tl.split(one_five)
    two, six = tl.split(two_six)
    three, seven = tl.split(three_seven)
    return zero, one, two, three, four, five, six, seven


@triton.jit
def _by_nibble(x: tl.tensor, k: tl.tensor, MATRIX: tl.constexpr) -> tl.tuple:
    """Returns, for each of a word's eight nibbles, the inputs that meet it: [lanes, 4 words]."""
    words = ()  # type: tuple
    for word in tl.static_range(4):
        words = words + (
            tl.load(x + (k + 8 * word)[:, None] + tl.arange(0, 8), mask=(k < MATRIX.k)[:, None], other=0.0),
        )
    values = _raised(tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3])).to(tl.float32), MATRIX)
    return _eight(values.reshape(k.shape[0], 8, 4).permute(0, 2, 1))


@triton.jit
def _sum_run(block: tl.tuple, row: tl.tuple, MATRIX: tl.constexpr) -> tl.tensor:
    words, first, second, zeros = block
    for at in tl.static_range(4):
        low, high = nibbles(words, zeros, at, MATRIX)
        if at == 0:
            total = low * row[0][None]
        else:
            total += low * row[at][None]
        total += high * row[4 + at][None]
    if MATRIX.scale_k >= RUN:
        result = tl.sum(total, 2) * multiplier(first, MATRIX)
    else:
        first_half, second_half = tl.split(tl.sum(total.reshape(words.shape[0], words.shape[1], 2, 2), 3))
        result = first_half * multiplier(first, MATRIX) + second_half * multiplier(second, MATRIX)
    return result


@triton.jit
def _sum_lanes(total: tl.tensor, TEAMS: tl.constexpr) -> tl.tensor:
    return tl.trans(tl.sum(total.reshape(TEAMS.rows, TEAMS.teams, TEAMS.runs), 2)).reshape(TEAMS.teams * TEAMS.rows)


@triton.jit
def _raised(values: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    return values if MATRIX.code == "int4" else values * _RAISED


@triton.jit
def _overall(scales: tl.tensor, expert: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    return 1.0 if scales is None else tl.load(scales + expert * PARTS + PART, mask=expert >= 0, other=0.0)


@triton.jit
def _lowered(values: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    return values if MATRIX.code == "int4" else values * (1 / _RAISED)


@triton.jit
def packed_gate_up(
    x: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_zero: tl.tensor,
    w_overall: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    h: tl.tensor,  # float32 [pairs, 8 nibbles, words], so that neighbouring lanes read neighbouring values
    x_stride: tl.tensor,
    ROUTING: tl.constexpr,
    MATRIX: tl.constexpr,
    ACT: tl.constexpr,
    TEAMS: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = TEAMS.teams * TEAMS.rows
    BLOCKS: tl.constexpr = (MATRIX.n + BLOCK_N - 1) // BLOCK_N
    PARTS: tl.constexpr = 1 + ACT.is_gated
    pair, block = row_and_block(BLOCKS, TOGETHER)
    first_n, matrix = block * BLOCK_N, (w, w_scale, w_zero)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # only now, because the next kernel reads the ids before it waits
    expert = local_expert(ids, expert_map, pair, True, ROUTING)
    x += (pair // ROUTING.topk).to(tl.int64) * x_stride
    gate_overall, up_overall = _overall(w_overall, expert, 0, PARTS), _overall(w_overall, expert, PARTS - 1, PARTS)

    gate, up = _zeros(TEAMS), _zeros(TEAMS)
    for start in range(0, MATRIX.k, TEAMS.runs * RUN):
        gates = _load_block(matrix, expert, first_n, start, 0, MATRIX, TEAMS)
        if ACT.is_gated:
            ups = _load_block(matrix, expert, first_n, start, 1, MATRIX, TEAMS)
        row = _by_nibble(x, _inputs(start, TEAMS), MATRIX)
        gate += _sum_run(gates, row, MATRIX)
        if ACT.is_gated:
            up += _sum_run(ups, row, MATRIX)

    n = first_n + tl.arange(0, BLOCK_N)
    gate = _lowered(_sum_lanes(gate, TEAMS), MATRIX) * gate_overall
    up = _lowered(_sum_lanes(up, TEAMS), MATRIX) * up_overall
    if bias is not None:
        gate += load_bias(bias, expert, n, 0, PARTS, MATRIX)
        if ACT.is_gated:
            up += load_bias(bias, expert, n, 1, 2, MATRIX)
    h += pair.to(tl.int64) * MATRIX.n + n % 8 * (MATRIX.n // 8) + n // 8
    tl.store(h, tl.where(expert >= 0, _raised(activate(gate, up, ACT), MATRIX), 0.0), mask=n < MATRIX.n)


@triton.jit
def _down_step(
    h: tl.tensor,
    matrix: tl.tuple,
    experts: tl.tuple,
    factors: tl.tuple,
    first_n: tl.tensor,
    start: tl.tensor,
    MATRIX: tl.constexpr,
    TEAMS: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """One step of inputs, for all of a token's experts. Their weights are asked for at once, before any wait."""
    blocks = ()  # type: tuple
    for slot in tl.static_range(len(experts)):
        blocks = blocks + (_load_block(matrix, experts[slot], first_n, start, 0, MATRIX, TEAMS),)
    pdl_wait(WAIT)
    LANES: tl.constexpr = TEAMS.teams * TEAMS.runs
    at = tl.arange(0, 8 * LANES)[:, None]  # One load serves all nibbles, since Triton compiles many loads slowly.
    k = start + at % TEAMS.runs * RUN
    h += at // LANES * (MATRIX.k // 8) + k // RUN * 4 + tl.arange(0, 4)
    total = _zeros(TEAMS)
    for slot in tl.static_range(len(experts)):
        values = tl.load(h + slot * MATRIX.k, mask=k < MATRIX.k, other=0.0)
        row = _eight(values.reshape(8, LANES, 4).permute(1, 2, 0))
        total += _lowered(_sum_run(blocks[slot], row, MATRIX), MATRIX) * factors[slot]
    return total


@triton.jit
def packed_down(
    h: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    w_zero: tl.tensor,
    w_overall: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    addend: tl.tensor,
    scale: tl.tensor,
    ROUTING: tl.constexpr,
    MATRIX: tl.constexpr,
    TEAMS: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = TEAMS.teams * TEAMS.rows
    BLOCKS: tl.constexpr = (MATRIX.n + BLOCK_N - 1) // BLOCK_N
    token, block = row_and_block(BLOCKS, TOGETHER)
    token, first_n = token.to(tl.int64), block * BLOCK_N
    pdl_launch_dependents(PDL)
    experts, shares = token_choices(ids, expert_map, topk_weights, token, ROUTING)
    matrix = w, w_scale, w_zero
    factors = ()  # type: tuple
    for slot in tl.static_range(len(experts)):
        factors = factors + (shares[slot] * _overall(w_overall, experts[slot], 0, 1),)

    h += token * ROUTING.topk * MATRIX.k
    total = _down_step(h, matrix, experts, factors, first_n, 0, MATRIX, TEAMS, PDL)
    if MATRIX.k > TEAMS.runs * RUN:
        for start in range(TEAMS.runs * RUN, MATRIX.k, TEAMS.runs * RUN):
            total += _down_step(h, matrix, experts, factors, first_n, start, MATRIX, TEAMS, False)
    n, result = first_n + tl.arange(0, BLOCK_N), _sum_lanes(total, TEAMS)
    if bias is not None:
        for slot in tl.static_range(len(experts)):
            result += load_bias(bias, experts[slot], n, 0, 1, MATRIX) * shares[slot]
    store_result(out, out_stride, addend, result * scale, token, n, MATRIX.n)
