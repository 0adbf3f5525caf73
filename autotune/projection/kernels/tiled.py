"""A projection as a plain tiled product, for any tensors and any number of tokens.

Few tokens and few outputs make too few tiles to keep memory busy. The inputs can then be split between programs, whose
sums a second launch adds up.
"""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait, prefetch_lines, wait_for_mma
from autotune.projection.kernels.matrix import load_scales, place_of

ADDED = tl.constexpr(512)  # results of a program of `add_splits`
_PREFETCHED_LINES = tl.constexpr(32)  # of each row of weights


@triton.jit(do_not_specialize=["tokens"])
def project_in_tiles(
    x: tl.tensor,
    w: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    MATRIX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,  # With several, `out` is float32 [splits, tokens, heads, n].
    PDL: tl.constexpr,
) -> None:
    """The weights are the product's left side, whose rows a tensor core takes more of."""
    pdl_launch_dependents(PDL)
    block, head, first_n = place_of(BLOCK_N, MATRIX, tl.program_id(0) // SPLITS)
    SHARE: tl.constexpr = (MATRIX.k + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    split = tl.program_id(0) % SPLITS
    token, n = block * BLOCK_M + tl.arange(0, BLOCK_M)[None, :], first_n + tl.arange(0, BLOCK_N)[:, None]
    x += token * x_stride + head * x_head_stride
    w += head * MATRIX.stride_head + n.to(tl.int64) * MATRIX.stride_n
    if MATRIX.stride_k == 1 and block == 0:
        line = tl.arange(0, _PREFETCHED_LINES)[None, :] * (1024 // w.dtype.element_ty.primitive_bitwidth)
        line = split * SHARE + tl.minimum(line, SHARE - 1)
        beyond = tl.maximum(n - (MATRIX.n - 1), 0).to(tl.int64)
        prefetch_lines(w - beyond * MATRIX.stride_n + tl.minimum(line, MATRIX.k - 1), PDL)
    pdl_wait(PDL)

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(0, SHARE, BLOCK_K):
        start = split * SHARE + step
        k = start + tl.arange(0, BLOCK_K)
        is_weight = (n < MATRIX.n) & (k[None, :] < MATRIX.k)
        weights = tl.load(w + k[None, :].to(tl.int64) * MATRIX.stride_k, mask=is_weight, other=0.0)
        rows = tl.load(x + k[:, None], mask=(token < tokens) & (k[:, None] < MATRIX.k), other=0.0)
        if scale is None:
            sums = tl.dot(weights, rows, sums)
        else:
            products = tl.dot(weights.to(tl.float32).to(rows.dtype), rows)
            sums += products * load_scales(scale, first_n, n, start, BLOCK_N, MATRIX)
            wait_for_mma()
    if bias is not None:
        sums += tl.load(bias + n, mask=(n < MATRIX.n) & (split == 0), other=0.0).to(tl.float32)
    out += ((split * tokens + token) * MATRIX.heads + head) * MATRIX.n + n
    tl.store(out, sums, mask=(token < tokens) & (n < MATRIX.n))


@triton.jit(do_not_specialize=["tokens"])
def add_splits(
    parts: tl.tensor, out: tl.tensor, tokens: tl.tensor, MATRIX: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_launch_dependents(PDL)
    size = tokens.to(tl.int64) * (MATRIX.heads * MATRIX.n)
    at = tl.program_id(0).to(tl.int64) * ADDED + tl.arange(0, ADDED)
    pdl_wait(PDL)
    total = tl.zeros((ADDED,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + at, mask=at < size)
    tl.store(out + at, total, mask=at < size)
