"""Lets a decoding program take two neighbouring KV heads as one of twice the width.

A narrow head of an fp8 cache has so few bytes that the steps for each key set the pace, and not memory. Its few rows
also leave half of a tile empty. So the second head's rows fill that half. A row's query is zero in the other head's
columns, and its result there is dropped.
"""

import triton
import triton.language as tl


@triton.jit
def load_twins(
    rows: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    """Returns the keys or values of both heads as one piece. `rows` are those of the first."""
    EACH: tl.constexpr = 1 + PAIRS
    if PAIRS:
        rows = rows.to(tl.pointer_type(tl.uint16))
    column = tl.arange(0, 2 * WIDTH // EACH)
    offset = column % (WIDTH // EACH) * STRIDE + (column // (WIDTH // EACH)).to(tl.int64) * (HEAD_STRIDE // EACH)
    return (tl.load(rows[:, None] + offset[None, :], mask=live[:, None], other=0.0),)


@triton.jit
def load_twin_queries(rows: tl.tensor, live: tl.tensor, twin: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`twin` tells for each row whether it is the first head's, or the second's."""
    column = tl.arange(0, 2 * WIDTH)[None, :]
    return (
        tl.load(rows[:, None] + column % WIDTH, mask=live[:, None] & (column // WIDTH == twin[:, None]), other=0.0),
    )


@triton.jit
def own_columns(results: tl.tensor, twin: tl.tensor) -> tl.tensor:
    first, second = tl.split(results.reshape(results.shape[0], 2, results.shape[1] // 2).permute(0, 2, 1))
    return tl.where(twin[:, None] == 0, first, second)
