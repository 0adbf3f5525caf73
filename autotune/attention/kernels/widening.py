"""Widens an fp8 cache to 16 bits, which is exact.

NVIDIA's GPUs make two fp16 values of two fp8 ones in one instruction, and have no such instruction for bf16. So values
become fp16 whatever the queries' type, and so do the weights that multiply them.

A GPU can transpose 16-bit values on their way from shared memory to registers, but not bytes. So where a tile goes that
way, it is read as pairs of columns. Its even and its odd columns then have a product each.
"""

import triton
import triton.language as tl

from autotune.compat.kernel_steps import takes_ptx

_PAIRS = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $2, 0, 0x3120; mov.b32 {even, odd}, t;"
    " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)
# The direct conversion runs on the unit that takes the softmax's powers, at a quarter of this rate.
_TO_BF16 = tl.constexpr(
    "{ .reg .b16 a, b; .reg .f32 x, y; mov.b32 {a, b}, $1; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
    " cvt.rn.bf16x2.f32 $0, y, x; }"
)


@triton.jit
def widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if takes_ptx() and tl.bfloat16 == DTYPE and values.dtype != DTYPE:
        return tl.inline_asm_elementwise(_TO_BF16, "=r,r", [values.to(tl.float16)], tl.bfloat16, is_pure=True, pack=2)
    else:
        return values.to(DTYPE)


@triton.jit
def widen_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first and the second fp8 value of each uint16."""
    if takes_ptx():
        even, odd = tl.inline_asm_elementwise(
            _PAIRS, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2
        )
    else:
        even = pairs.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
        odd = (pairs >> 8).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return widen(even, DTYPE), widen(odd, DTYPE)


@triton.jit
def even_and_odd(tiles: tl.tuple) -> tl.tuple:
    """Splits each tile of [rows, columns] in two, to meet a tile of pairs."""
    halves = ()  # type: tuple
    for at in tl.static_range(len(tiles)):
        even, odd = tl.split(tiles[at].reshape(tiles[at].shape[0], tiles[at].shape[1] // 2, 2))
        halves = halves + (even, odd)
    return halves


@triton.jit
def rejoined(halves: tl.tuple) -> tl.tuple:
    tiles = ()  # type: tuple
    for at in tl.static_range(0, len(halves), 2):
        tiles = tiles + (tl.interleave(halves[at], halves[at + 1]),)
    return tiles
