"""The layer for a few tokens: every pair streams its expert's weights past one row, in float32.

With so few rows the time is the weights' bytes plus each launch's latency, so there are only two launches.
For one token, they can also run a shared expert of the others' shape. Its activated row follows theirs in `h`.
"""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import READ_ONCE, pdl_launch_dependents, pdl_wait, prefetch_lines
from autotune.machine import triton_series
from autotune.moe.kernels.steps import (
    activate,
    gate_share,
    load_bias,
    local_expert,
    row_and_block,
    scale_statically,
    store_result,
    token_choices,
    weight_row,
)

# Tiles are [outputs, runs, RUN], and threads go along the runs. A thread then holds the same run of the row, of the
# weights and of the scales, so no value moves between threads until the last sum. Of two axes that are not contiguous,
# Triton 3.6 spreads threads along the first and later versions along the second, so for 3.6 the two are swapped.
RUN = tl.constexpr(8)
_RUNS = tl.constexpr(0 if triton_series() == "3.6" else 1)
_OUTPUTS = tl.constexpr(1 - _RUNS.value)


@triton.jit
def _runs(start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(start + tl.arange(0, BLOCK_K // RUN) * RUN, _OUTPUTS)


@triton.jit
def _inputs(start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return _runs(start, BLOCK_K)[:, :, None] + tl.arange(0, RUN)[None, None, :]


@triton.jit
def _zeros(BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    return tl.zeros((BLOCK_K // RUN, BLOCK_N) if _RUNS == 0 else (BLOCK_N, BLOCK_K // RUN), tl.float32)


@triton.jit
def _load_block(
    w: tl.tensor,
    scale: tl.tensor,
    expert: tl.tensor,
    first_n: tl.tensor,
    start: tl.tensor,
    UP: tl.constexpr,
    MATRIX: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Weights, and the scale of each run; zeros without an expert."""
    n = tl.expand_dims(tl.minimum(first_n + tl.arange(0, BLOCK_N), MATRIX.n - 1), _RUNS)
    k = _inputs(start, BLOCK_K)
    w += expert.to(tl.int64) * MATRIX.stride_e + weight_row(n, UP, MATRIX).to(tl.int64)[:, :, None] * MATRIX.stride_n
    weights = tl.load(
        w + k * MATRIX.stride_k, mask=(expert >= 0) & (k < MATRIX.k), other=0.0, eviction_policy=READ_ONCE
    )
    if scale is None:
        scales = 1.0
    else:
        run = _runs(start, BLOCK_K)
        scale += expert.to(tl.int64) * MATRIX.scale_stride_e + run // MATRIX.scale_k * MATRIX.scale_stride_k
        if MATRIX.scale_n % BLOCK_N == 0 and UP * MATRIX.scale_up % BLOCK_N == 0:  # all outputs lie under one scale
            scale += (UP * MATRIX.scale_up + first_n) // MATRIX.scale_n * MATRIX.scale_stride_n
        else:
            scale += (UP * MATRIX.scale_up + n) // MATRIX.scale_n * MATRIX.scale_stride_n
        scales = tl.load(scale, mask=(expert >= 0) & (run < MATRIX.k), other=0.0).to(tl.float32)
    return weights, scales


@triton.jit
def _sum_runs(weights: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.sum(weights.to(tl.float32) * row.to(tl.float32), axis=2)


@triton.jit
def _round_statically(values: tl.tensor, scale: tl.tensor, w: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    """Nothing here needs fp8 rows, but given scales also clip, and the model was calibrated with that."""
    if QUANT.static:
        values = scale_statically(values, scale, QUANT).to(w.dtype.element_ty).to(tl.float32) * tl.load(scale)
    return values


@triton.jit
def _gates_and_ups(
    x: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    a1_scale: tl.tensor,
    expert: tl.tensor,
    first_n: tl.tensor,
    MATRIX: tl.constexpr,
    QUANT: tl.constexpr,
    ACT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    gate, up = _zeros(BLOCK_N, BLOCK_K), _zeros(BLOCK_N, BLOCK_K)
    for start in range(0, MATRIX.k, BLOCK_K):
        k = _inputs(start, BLOCK_K)
        row = tl.load(x + k, mask=k < MATRIX.k, other=0.0)
        gate_weights, gate_scales = _load_block(w, w_scale, expert, first_n, start, 0, MATRIX, BLOCK_N, BLOCK_K)
        if ACT.is_gated:
            up_weights, up_scales = _load_block(w, w_scale, expert, first_n, start, 1, MATRIX, BLOCK_N, BLOCK_K)
        values = _round_statically(row.to(tl.float32), a1_scale, w, QUANT)
        gate += _sum_runs(gate_weights, values) * gate_scales
        if ACT.is_gated:
            up += _sum_runs(up_weights, values) * up_scales
    return gate, up


@triton.jit
def _shared_gate_up(
    x: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    gate_weight: tl.tensor,
    h: tl.tensor,
    first_n: tl.tensor,
    MATRIX: tl.constexpr,
    QUANT: tl.constexpr,
    ACT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """No router chooses these weights, so they are called into L2 while it runs."""
    LINE: tl.constexpr = 1024 // w.dtype.element_ty.primitive_bitwidth  # the weights in 128 bytes
    n = first_n + tl.arange(0, BLOCK_N)
    lines = tl.minimum(tl.arange(0, triton.next_power_of_2(max(MATRIX.k // LINE, 1))) * LINE, MATRIX.k - 1)
    for part in tl.static_range(1 + ACT.is_gated):
        rows = weight_row(tl.minimum(n, MATRIX.n - 1), part, MATRIX).to(tl.int64)
        prefetch_lines(w + rows[:, None] * MATRIX.stride_n + lines[None, :] * MATRIX.stride_k, PDL)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    only = tl.zeros_like(first_n)
    gate, up = _gates_and_ups(x, w, w_scale, None, only, first_n, MATRIX, QUANT, ACT, BLOCK_N, BLOCK_K)
    result = activate(tl.sum(gate, _RUNS), tl.sum(up, _RUNS), ACT)
    if gate_weight is not None:
        result *= gate_share(x, gate_weight, MATRIX.k)
    tl.store(h + n, result.to(h.dtype.element_ty), mask=n < MATRIX.n)


@triton.jit
def direct_gate_up(
    x: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    a1_scale: tl.tensor,
    a2_scale: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    h: tl.tensor,  # [pairs, intermediate]
    x_stride: tl.tensor,
    ROUTING: tl.constexpr,
    MATRIX: tl.constexpr,
    QUANT: tl.constexpr,
    ACT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
    shared_w: tl.tensor,
    shared_scale: tl.tensor,
    shared_gate: tl.tensor,
    SHARED: tl.constexpr,  # describes shared_w
) -> None:
    BLOCKS: tl.constexpr = (MATRIX.n + BLOCK_N - 1) // BLOCK_N
    pair, block = row_and_block(BLOCKS, TOGETHER)
    first_n = block * BLOCK_N
    if SHARED is not None:
        if pair == 0:  # Its programs come first, since they need not wait for the router.
            last_row = h + ROUTING.topk * MATRIX.n
            _shared_gate_up(
                x, shared_w, shared_scale, shared_gate, last_row, first_n, SHARED, QUANT, ACT, BLOCK_N, BLOCK_K, PDL
            )
            return
        pair -= 1
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # only now, because the next kernel reads the ids before it waits
    expert = local_expert(ids, expert_map, pair, True, ROUTING)
    x += (pair // ROUTING.topk).to(tl.int64) * x_stride

    gate, up = _gates_and_ups(x, w, w_scale, a1_scale, expert, first_n, MATRIX, QUANT, ACT, BLOCK_N, BLOCK_K)
    n = first_n + tl.arange(0, BLOCK_N)
    gates, ups = tl.sum(gate, _RUNS), tl.sum(up, _RUNS)
    if bias is not None:
        gates += load_bias(bias, expert, n, 0, 1 + ACT.is_gated, MATRIX)
        if ACT.is_gated:
            ups += load_bias(bias, expert, n, 1, 2, MATRIX)
    result = _round_statically(activate(gates, ups, ACT), a2_scale, w, QUANT)
    tl.store(
        h + pair.to(tl.int64) * MATRIX.n + n,
        tl.where(expert >= 0, result, 0.0).to(h.dtype.element_ty),
        mask=n < MATRIX.n,
    )


@triton.jit
def _down_step(
    h: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    experts: tl.tuple,
    shares: tl.tuple,
    shared_w: tl.tensor,
    shared_scale: tl.tensor,
    first_n: tl.tensor,
    start: tl.tensor,
    MATRIX: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One block of inputs, for all of a token's experts. Their weights are asked for at once, before any wait.

    Returns the routed experts' sums, and the shared one's.
    """
    TOPK: tl.constexpr = len(experts)
    blocks = ()  # type: tuple
    for slot in tl.static_range(TOPK):
        blocks = blocks + (_load_block(w, w_scale, experts[slot], first_n, start, 0, MATRIX, BLOCK_N, BLOCK_K),)
    if SHARED is not None:
        only = tl.zeros_like(experts[0])
        blocks = blocks + (_load_block(shared_w, shared_scale, only, first_n, start, 0, SHARED, BLOCK_N, BLOCK_K),)
    pdl_wait(WAIT)
    k = _inputs(start, BLOCK_K)
    rows = ()  # type: tuple
    for slot in tl.static_range(len(blocks)):
        rows = rows + (tl.load(h + slot * MATRIX.k + k, mask=k < MATRIX.k, other=0.0),)
    total = _zeros(BLOCK_N, BLOCK_K)
    for slot in tl.static_range(TOPK):
        weights, scales = blocks[slot]
        total += _sum_runs(weights, rows[slot]) * (scales * shares[slot])
    if SHARED is None:
        return total, _zeros(BLOCK_N, BLOCK_K)
    else:
        weights, scales = blocks[TOPK]
        return total, _sum_runs(weights, rows[TOPK]) * scales


@triton.jit
def direct_down(
    h: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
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
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
    shared_w: tl.tensor,
    shared_scale: tl.tensor,
    shared_out: tl.tensor,  # Without it, the shared expert's row is added to `out`.
    SHARED: tl.constexpr,  # describes shared_w
) -> None:
    BLOCKS: tl.constexpr = (MATRIX.n + BLOCK_N - 1) // BLOCK_N
    token, block = row_and_block(BLOCKS, TOGETHER)
    token, first_n = token.to(tl.int64), block * BLOCK_N
    pdl_launch_dependents(PDL)
    experts, shares = token_choices(ids, expert_map, topk_weights, token, ROUTING)

    h += token * ROUTING.topk * MATRIX.k
    total, shared = _down_step(
        h, w, w_scale, experts, shares, shared_w, shared_scale, first_n, 0, MATRIX, SHARED, BLOCK_N, BLOCK_K, PDL
    )
    if MATRIX.k > BLOCK_K:
        for start in range(BLOCK_K, MATRIX.k, BLOCK_K):
            more, more_shared = _down_step(
                h, w, w_scale, experts, shares, shared_w, shared_scale, first_n, start, MATRIX, SHARED, BLOCK_N,
                BLOCK_K, False,
            )  # fmt: skip
            total += more
            shared += more_shared
    n = first_n + tl.arange(0, BLOCK_N)
    result = tl.sum(total, _RUNS)
    if bias is not None:
        for slot in tl.static_range(tl.constexpr(ROUTING.topk)):
            result += load_bias(bias, experts[slot], n, 0, 1, MATRIX) * shares[slot]
    result *= scale
    if shared_out is not None:
        store_result(shared_out, 0, None, tl.sum(shared, _RUNS), token, n, MATRIX.n)
    elif SHARED is not None:
        result += tl.sum(shared, _RUNS)
    store_result(out, out_stride, addend, result, token, n, MATRIX.n)
