"""From 4-bit codes to numbers: each packed format's step in the kernels.

An e2m1 code becomes a float when its sign and its three other bits are put in place, but that float is 2^-126 of its
value. So the multiplier that stands for a scale is 2^126 times as large, and `formats/` leaves it room for that.

    an e2m1 code                 s e e m
    as bf16, or float32's top    s 0 0 0 0 0 0 e e m 0 0 0 0 0 0    the mask 0x81C0
    as fp16                      s 0 0 0 e e m 0 0 0 0 0 0 0 0 0    the masks 0x8000 and 0x0E00

Multiplying a code by 0x1040 copies it to bits 15 to 12 and to bits 9 to 6, so one mask then keeps both parts.
An int4 code becomes the low bits of a float in which they count in ones, such as 0x4300 (128) in bf16, and that
float's value and the zero point are then subtracted together.
"""

import triton
import triton.language as tl

from autotune.moe.packing import word_span

RUN = tl.constexpr(32)  # weights in 16 bytes, which one thread reads at once
STRETCH = tl.constexpr(16.0)  # Weights are rounded to fp8 at so many times their rebased value, which fills its range.
SCALE_ROWS = tl.constexpr(16)  # whose scales lie side by side


@triton.jit
def step_offset(is_up: tl.tensor, n: tl.tensor, start: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    """Returns the byte, within an expert, at which these outputs' weights for the step from `start` begin.

    Repacked, a matrix is [rows / band, steps, band, a step's bytes], so that a band of rows is read from end to end.
    Its last step may be narrower.
    """
    row, runs = is_up * MATRIX.up_row + n * MATRIX.row_step, 4
    if MATRIX.k % 128 != 0:
        runs = tl.where(start + 128 <= MATRIX.k, 4, MATRIX.k % 128 // RUN)
    return (
        (row // MATRIX.band).to(tl.int64) * MATRIX.stride_n
        + row % MATRIX.band * runs * 16
        + start // 128 * (64 * MATRIX.band)
    )


@triton.jit
def load_words(
    table: tl.tensor, expert: tl.tensor, row: tl.tensor, k: tl.tensor, inside: tl.tensor, MATRIX: tl.constexpr
) -> tl.tensor:
    """Returns the uint32 that holds the scale, or the zero point, of each of these weights.

    Triton pipelines no smaller load.
    A table is [experts, rows / 16, words, 16, the groups of a word], with gate's rows before up's.
    """
    SPAN: tl.constexpr = word_span(table.dtype.element_ty.primitive_bitwidth, MATRIX.scale_k)
    WORDS: tl.constexpr = (MATRIX.k + SPAN - 1) // SPAN
    within = (row // SCALE_ROWS * WORDS + k // SPAN) * SCALE_ROWS + row % SCALE_ROWS
    words = table.to(tl.pointer_type(tl.uint32)) + expert.to(tl.int64) * (MATRIX.rows * WORDS) + within
    return tl.load(words, mask=inside, other=0)


@triton.jit
def pick(words: tl.tensor, table: tl.tensor, k: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    """Returns the entry for column `k`, out of what `load_words` gave."""
    BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    moved = words >> (k // (word_span(BITS, MATRIX.scale_k) * BITS // 32) % (32 // BITS) * BITS).to(tl.uint32)
    return moved & 255 if BITS == 8 else moved.to(tl.uint16).to(table.dtype.element_ty, bitcast=True)


@triton.jit
def multiplier(scale: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    if MATRIX.code == "mxfp4":
        result = ((scale.to(tl.uint32) + 126) << 23).to(tl.float32, bitcast=True)
    elif (
        MATRIX.code == "nvfp4"
    ):  # as bits, since not every GPU has the type. The overall scale makes up the missing 2^7.
        result = (scale.to(tl.uint32) << 20).to(tl.float32, bitcast=True) * 2.0**120 * 2.0**119
    else:
        result = scale.to(tl.float32)
    return result


@triton.jit
def nibbles(words: tl.tensor, zero: tl.tensor, AT: tl.constexpr, MATRIX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Nibble `AT` of each half of these uint32, in float32, before the multiplier."""
    if MATRIX.code == "int4":  # in the low bits of a large float, a nibble counts in ones
        LARGE: tl.constexpr = (150 - 4 * AT) << 23
        offset = zero + 2.0 ** (23 - 4 * AT)
        low = (words & (15 << 4 * AT) | LARGE).to(tl.float32, bitcast=True) - offset
        high = (words >> 16 & (15 << 4 * AT) | LARGE).to(tl.float32, bitcast=True) - offset
    else:  # one product makes two copies of a nibble, for its sign and for the rest
        SHIFT: tl.constexpr = AT % 2 * 4
        both = words >> (AT // 2 * 8) & (0x000F000F << SHIFT)
        low = (both * (0x10400000 >> SHIFT) & 0x81C00000).to(tl.float32, bitcast=True)
        high = (both * (0x1040 >> SHIFT) & 0x81C00000).to(tl.float32, bitcast=True)
    return low, high


def _e2m1_text(at: int, half: str) -> str:
    if half == "bf16":
        shift = at % 2 * 4
        isolated = f"and.b32 t, {'u' if at > 1 else '$4'}, {0x000F000F << shift};"
        return f"{isolated} mul.lo.u32 t, t, {0x1040 >> shift}; and.b32 t, t, 0x81C081C0;"
    rest = f"shl.b32 t, $4, {9 - 4 * at};" if at < 3 else "shr.u32 t, $4, 3;"
    return f"{rest} and.b32 t, t, 0x0E000E00; shl.b32 u, $4, {12 - 4 * at}; lop3.b32 t, u, 0x80008000, t, 0xEA;"


def _int4_text(at: int, half: str) -> str:
    large, one = ("0x43004300", "0x3F803F80") if half == "bf16" else ("0x64006400", "0x3C003C00")
    return (
        f"shr.u32 t, $4, {4 * at}; lop3.b32 t, t, 0x000F000F, {large}, 0xEA; mov.b32 u, {one};"
        f" fma.rn.{half}x2 t, t, u, $6;"
    )


def ptx_text(code: str, half: str) -> str:
    """Returns PTX that does what `nibbles` and the multiplier do, for two 16-bit values at a time.

    `half` is "bf16" or "f16".
    """
    step = _int4_text if code == "int4" else _e2m1_text
    steps = " ".join(f"{step(at, half)} fma.rn.{half}x2 ${at}, t, $5, z;" for at in range(4))
    return f"{{ .reg .b32 t, u, z; mov.b32 z, 0x80008000; shr.u32 u, $4, 8; {steps} }}"


@triton.jit
def _by_weight(values: tl.tensor, halves: tl.tensor) -> tl.tensor:
    """Broadcasts from [rows, groups] to the shape of `halves`."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    return tl.broadcast_to(values[:, :, None], (ROWS, GROUPS, halves.shape[1] // GROUPS)).reshape(halves.shape)


@triton.jit
def as_operand(
    halves: tl.tensor, scales: tl.tensor, zeros: tl.tensor, rows: tl.tensor, TILING: tl.constexpr, MATRIX: tl.constexpr
) -> tl.tensor:
    """Turns uint16 [outputs, k / 4] to weights [outputs, k] of the type of `rows`, in the order of their rows."""
    DTYPE: tl.constexpr = tl.float16 if rows.dtype.is_fp8() else rows.dtype
    factors = multiplier(scales, MATRIX)
    zeros = tl.full(scales.shape, 8, tl.float32) if zeros is None else zeros.to(tl.float32)
    if TILING.ptx != "":
        if MATRIX.code != "int4" and tl.float16 == DTYPE:  # whose codes come out as 2^-14 of their value
            factors *= 2.0**-112
        offsets = (-(zeros + (1024 if tl.float16 == DTYPE else 128))).to(DTYPE)
        a, b, c, d = tl.inline_asm_elementwise(
            TILING.ptx,
            "=r,=r,=r,=r,r,r,r",
            [halves, _by_weight(factors.to(DTYPE), halves), _by_weight(offsets, halves)],
            dtype=(offsets.dtype, offsets.dtype, offsets.dtype, offsets.dtype),
            is_pure=True,
            pack=2,
        )
    else:
        factors, zeros = _by_weight(factors, halves), _by_weight(zeros, halves)
        parts = ()  # type: tuple
        for at in tl.static_range(4):
            parts = parts + ((nibbles(halves.to(tl.uint32), zeros, at, MATRIX)[0] * factors).to(DTYPE),)
        a, b, c, d = parts
    weights = tl.join(tl.join(a, c), tl.join(b, d)).reshape(halves.shape[0], 4 * halves.shape[1])
    return interlace_bytes((weights * STRETCH).to(rows.dtype)) if rows.dtype.is_fp8() else interlace(weights)


@triton.jit
def interlace(values: tl.tensor) -> tl.tensor:
    """Reorders each 128 columns, or fewer, so that a run of weights lands in the registers of the thread that read it.

    A matrix instruction gives each of four threads two of every eight columns. A sum may be taken in any order, so
    it is the activations that are reordered to match, and the weights stay as the checkpoint has them.
    """
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    RUNS: tl.constexpr = 4 if WIDTH >= 128 else WIDTH // RUN
    parts = values.reshape(ROWS, WIDTH // (RUNS * RUN), RUNS, 4, 2, 4)  # block, run, word, half, nibble
    return parts.permute(0, 1, 3, 5, 2, 4).reshape(ROWS, WIDTH)


@triton.jit
def interlace_bytes(values: tl.tensor) -> tl.tensor:
    """Does the same for a product in fp8, where each of four threads has four of every sixteen columns."""
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    parts = values.reshape(ROWS, WIDTH // 128, 4, 8, 4)  # block, run, half of a word, nibble
    return parts.permute(0, 1, 3, 2, 4).reshape(ROWS, WIDTH)


@triton.jit
def interlaced_columns(first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns where the columns of `interlace`'s result belong in a whole row, if they began at `first`."""
    at = tl.arange(0, WIDTH)
    if WIDTH >= 128:
        columns = first + at
    else:
        columns = first // 128 * 128 + first % 128 // RUN * 2 + at // (WIDTH // 16) * 8 + at % (WIDTH // 16)
    return columns
