"""A tile of each GEMM, for 4-bit weights. They are the left operand, so they are unpacked straight into registers.

The rows come in the order of `unpack.interlace`, padded with zeros to a multiple of 128. Gate's and up's weights share
a product, eight rows of each in turn, which leaves a gate and its up in one thread.
"""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import await_products
from autotune.moe.kernels.steps import activate, load_bias
from autotune.moe.kernels.unpack import RUN, as_operand, interlace, interlaced_columns, load_words, pick, step_offset
from autotune.moe.packing import word_span


@triton.jit
def _outputs(first_n: tl.tensor, PARTS: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each row of a product: its output, and 1 if it is up's."""
    at = tl.arange(0, PARTS * T.block_n)
    return first_n + at // (8 * PARTS) * 8 + at % 8 if PARTS == 2 else first_n + at, at // 8 % PARTS


@triton.jit
def _inside(n: tl.tensor, k: tl.tensor, W: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return ((n < W.n) | (W.n % T.span == 0)) & ((k < W.k) | (W.k % T.block_k == 0))


@triton.jit
def _load_groups(
    table: tl.tensor, expert: tl.tensor, outputs: tl.tuple, start: tl.tensor, W: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """The scales or the zero points of a step: [outputs, groups], with no group longer than a run."""
    SPAN: tl.constexpr = word_span(table.dtype.element_ty.primitive_bitwidth, W.scale_k)
    GROUP: tl.constexpr = W.scale_k if W.scale_k < RUN else RUN
    n, k = outputs[0][:, None], start + tl.arange(0, T.step_k // SPAN)[None, :] * SPAN
    words = load_words(table, expert, outputs[1][:, None] * W.n + n, k, _inside(n, k, W, T), W)
    k = tl.arange(0, T.step_k // GROUP).reshape(1, T.step_k // SPAN, SPAN // GROUP) * GROUP
    return pick(words[:, :, None], table, k, W).reshape(n.shape[0], T.step_k // GROUP)


@triton.jit
def _load_rows(rows: tl.tuple, start: tl.tensor, W: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    k, inside = start + tl.arange(0, T.step_k)[None, :], rows[1][:, None]
    if W.k_padded % T.block_k != 0:
        inside = inside & (k < W.k_padded)
    return tl.trans(tl.load(rows[0][:, None] + k, mask=inside, other=0.0))


@triton.jit
def _accumulate(
    total: tl.tensor,
    matrix: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tuple,
    values: tl.tensor,
    start: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    w, scale, zero = matrix
    n, is_up = outputs[0][:, None], outputs[1][:, None]
    scales = _load_groups(scale, expert, outputs, start, W, T)
    SIZE: tl.constexpr = 1 if T.unpack == "scaled" else 2  # bytes that are read as one
    at = tl.arange(0, T.step_k // (2 * SIZE))[None, :]
    w += expert.to(tl.int64) * W.stride_e + step_offset(is_up, n, start, W)
    w = (w if SIZE == 1 else w.to(tl.pointer_type(tl.uint16))) + at
    codes = tl.load(w, mask=_inside(n, start + at // (16 // SIZE) * RUN, W, T), other=0)
    if T.unpack == "scaled":
        total = tl.dot_scaled(
            codes, scales.to(tl.uint8), "e2m1", values, None, "bf16" if values.dtype == tl.bfloat16 else "fp16", total
        )
    else:
        zeros = None if zero is None else _load_groups(zero, expert, outputs, start, W, T)
        total = tl.dot(as_operand(codes, scales, zeros, values, T, W), values, total)
    return total


@triton.jit
def _multiply(
    matrix: tl.tuple, expert: tl.tensor, outputs: tl.tuple, rows: tl.tuple, W: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    BLOCK_M: tl.constexpr = T.block_m
    total = tl.zeros((outputs[0].shape[0], BLOCK_M), tl.float32)
    for block in tl.range(0, W.k, T.block_k, num_stages=T.stages):
        for step in tl.static_range(T.block_k // T.step_k):
            start = block + step * T.step_k
            total = _accumulate(total, matrix, expert, outputs, _load_rows(rows, start, W, T), start, W, T)
        await_products()
    return total


@triton.jit
def _finish(
    total: tl.tensor,
    overall: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    outputs: tl.tuple,
    PARTS: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    n, is_up = outputs
    if overall is not None:
        total *= tl.load(overall + expert * PARTS + is_up)[:, None]
    if bias is not None:
        total += load_bias(bias, expert, n, is_up, PARTS, W)[:, None]
    return total


@triton.jit
def gate_up_tile(
    inputs: tl.tuple, tile: tl.tuple, TOPK: tl.constexpr, W: tl.constexpr, T: tl.constexpr, A: tl.constexpr
) -> None:
    BLOCK_M: tl.constexpr = T.block_m
    BLOCK_N: tl.constexpr = T.block_n
    PARTS: tl.constexpr = 1 + A.is_gated
    x, x_stride, matrix, overall, bias, order, h, _ = inputs
    expert, first, count, first_n = tile
    row, live = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_M) < count
    rows = x + (tl.load(order + row, mask=live, other=0) // TOPK).to(tl.int64) * x_stride, live
    outputs = _outputs(first_n, PARTS, T)
    gate = _finish(_multiply(matrix, expert, outputs, rows, W, T), overall, bias, expert, outputs, PARTS, W)
    up = gate
    if A.is_gated:
        gate, up = tl.split(gate.reshape(BLOCK_N // 8, 2, 8, BLOCK_M).permute(0, 2, 3, 1).reshape(BLOCK_N, BLOCK_M, 2))
    column = first_n + tl.arange(0, T.block_n)
    values = tl.trans(tl.where((column < W.n)[:, None], activate(gate, up, A), 0.0).to(h.dtype.element_ty))
    if T.unpack != "scaled":
        values, column = interlace(values), interlaced_columns(first_n, T.block_n)
    h += row.to(tl.int64)[:, None] * W.n_padded + column[None, :]
    tl.store(h, values, mask=live[:, None] & ((column < W.n_padded) | (T.block_n <= 128))[None, :])


@triton.jit
def down_tile(inputs: tl.tuple, tile: tl.tuple, W: tl.constexpr, T: tl.constexpr) -> None:
    BLOCK_M: tl.constexpr = T.block_m
    BLOCK_N: tl.constexpr = T.block_n
    h, matrix, overall, bias, order, y = inputs
    expert, first, count, first_n = tile
    row, live = first + tl.minimum(tl.arange(0, BLOCK_M), count - 1), tl.arange(0, BLOCK_M) < count
    rows = h + row.to(tl.int64) * W.k_padded, live
    y += tl.load(order + row).to(tl.int64) * W.n
    # Where one stage takes a whole row, the rows stay in shared memory for all blocks of the span.
    HOLDS_ROWS: tl.constexpr = T.block_k >= W.k and T.span > T.block_n
    held = ()  # type: tuple
    for step in tl.static_range(W.k_padded // T.step_k if HOLDS_ROWS else 0):
        held = held + (_load_rows(rows, step * T.step_k, W, T),)
    for nth in tl.range(0, T.span // T.block_n, num_stages=T.stages, flatten=True):
        outputs = _outputs(first_n + nth * T.block_n, 1, T)
        if HOLDS_ROWS:
            total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for step in tl.static_range(len(held)):
                total = _accumulate(total, matrix, expert, outputs, held[step], step * T.step_k, W, T)
            await_products()
        else:
            total = _multiply(matrix, expert, outputs, rows, W, T)
        values = tl.trans(_finish(total, overall, bias, expert, outputs, 1, W).to(y.dtype.element_ty))
        tl.store(y[:, None] + outputs[0][None, :], values, mask=live[:, None] & (outputs[0] < W.n)[None, :])
