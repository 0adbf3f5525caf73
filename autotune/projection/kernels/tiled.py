"""A projection as a plain tiled product, for any tensors and any number of tokens."""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait, prefetch_lines, wait_for_mma
from autotune.projection.kernels.matrix import load_scales, place_of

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
    PDL: tl.constexpr,
) -> None:
    """The weights are the product's left side, whose rows a tensor core takes more of."""
    pdl_launch_dependents(PDL)
    block, head, first_n = place_of(BLOCK_N, MATRIX, tl.program_id(0))
    token, n = block * BLOCK_M + tl.arange(0, BLOCK_M)[None, :], first_n + tl.arange(0, BLOCK_N)[:, None]
    x += token * x_stride + head * x_head_stride
    w += head * MATRIX.stride_head + n.to(tl.int64) * MATRIX.stride_n
    if MATRIX.stride_k == 1 and block == 0:
        line = tl.arange(0, _PREFETCHED_LINES)[None, :] * (1024 // w.dtype.element_ty.primitive_bitwidth)
        beyond = tl.maximum(n - (MATRIX.n - 1), 0).to(tl.int64)
        prefetch_lines(w - beyond * MATRIX.stride_n + tl.minimum(line, MATRIX.k - 1), PDL)
    pdl_wait(PDL)

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, MATRIX.k, BLOCK_K):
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
        sums += tl.load(bias + n, mask=n < MATRIX.n).to(tl.float32)
    tl.store(out + (token * MATRIX.heads + head) * MATRIX.n + n, sums, mask=(token < tokens) & (n < MATRIX.n))
