"""A projection of one row. A program's weights wait in registers for the launch before it to end."""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import READ_ONCE, pdl_launch_dependents, pdl_wait
from autotune.norm.kernel import load_gains, load_sum, normed_rows, prefetch_gains
from autotune.projection.kernels.matrix import load_scales, place_of

# A tile is [outputs, runs, RUN]. A thread holds the same run of the row and of the weights, so no value moves between
# threads until the last sum.
RUN = tl.constexpr(8)


@triton.jit
def _runs(start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return (start + tl.arange(0, BLOCK_K // RUN) * RUN)[None, :]


@triton.jit
def _inputs(start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return _runs(start, BLOCK_K)[:, :, None] + tl.arange(0, RUN)[None, None, :]


@triton.jit
def _load_block(
    w: tl.tensor,
    scale: tl.tensor,
    first_n: tl.tensor,
    start: tl.tensor,
    MATRIX: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    n = first_n + tl.arange(0, BLOCK_N)[:, None]
    if MATRIX.n % BLOCK_N:
        n = tl.minimum(n, MATRIX.n - 1)
    k = _inputs(start, BLOCK_K)
    w += n.to(tl.int64)[:, :, None] * MATRIX.stride_n + k.to(tl.int64) * MATRIX.stride_k
    weights = tl.load(w, mask=k < MATRIX.k, other=0.0, eviction_policy=READ_ONCE)
    return weights, load_scales(scale, first_n, n, _runs(start, BLOCK_K), BLOCK_N, MATRIX)


@triton.jit
def _multiply(
    block: tl.tuple,
    x: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    addend: tl.tensor,
    token: tl.tensor,
    start: tl.tensor,
    MATRIX: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each run's products, and its squares. The norm's factor can wait, since it is one for the whole row."""
    weights, scales = block
    k = _inputs(start, BLOCK_K)
    if norm_weight is None:
        values = tl.load(x + k, mask=k < MATRIX.k, other=0.0).to(tl.float32)
    else:
        values = load_sum(x + k, residual, addend, token * MATRIX.k + k, k < MATRIX.k, NORM)
    squares = tl.sum(values * values, 2)
    if norm_weight is not None:
        values *= load_gains(norm_weight, k, NORM)
    return tl.sum(weights.to(tl.float32) * values, 2) * scales, squares


@triton.jit(do_not_specialize=["tokens"])
def project_directly(
    x: tl.tensor,
    w: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    addend: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    MATRIX: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HELD: tl.constexpr,  # the blocks of weights that are loaded before the wait
    PDL: tl.constexpr,
) -> None:
    """With a norm, the first programs write its results, one for each token."""
    pdl_launch_dependents(PDL)
    program = tl.program_id(0)
    if norm_weight is not None:
        if program < tokens:
            prefetch_gains(norm_weight, NORM, PDL)
            row = tl.full((1, 1), 0, tl.int64) + program
            pdl_wait(PDL)
            rows, at, mask = normed_rows(x + row * x_stride, norm_weight, residual, addend, summed, row, True, NORM)
            tl.store(normed + at, rows, mask=mask)
            return
        program -= tokens

    token, head, first_n = place_of(BLOCK_N, MATRIX, program)
    x += token * x_stride + head * x_head_stride
    w += head * MATRIX.stride_head
    held = ()  # type: tuple
    for step in tl.static_range(HELD):
        held = held + (_load_block(w, scale, first_n, step * BLOCK_K, MATRIX, BLOCK_N, BLOCK_K),)
    pdl_wait(PDL)

    n = first_n + tl.arange(0, BLOCK_N)
    if bias is not None:
        biases = tl.load(bias + n, mask=n < MATRIX.n).to(tl.float32)
    sums, squares = tl.zeros((BLOCK_N, BLOCK_K // RUN), tl.float32), tl.zeros((1, BLOCK_K // RUN), tl.float32)
    for step in tl.static_range(HELD):
        more = _multiply(held[step], x, norm_weight, residual, addend, token, step * BLOCK_K, MATRIX, NORM, BLOCK_K)
        sums, squares = sums + more[0], squares + more[1]
    for start in range(HELD * BLOCK_K, MATRIX.k, BLOCK_K):
        block = _load_block(w, scale, first_n, start, MATRIX, BLOCK_N, BLOCK_K)
        rest = _multiply(block, x, norm_weight, residual, addend, token, start, MATRIX, NORM, BLOCK_K)
        sums, squares = sums + rest[0], squares + rest[1]

    result = tl.sum(sums, 1)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / MATRIX.k + NORM.eps)
    if bias is not None:
        result += biases
    tl.store(out + (token * MATRIX.heads + head) * MATRIX.n + n, result, mask=n < MATRIX.n)
