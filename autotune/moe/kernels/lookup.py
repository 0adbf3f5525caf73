"""From 4-bit codes to fp8, by table. NVIDIA's `prmt` looks four codes up at once in a table of eight bytes.

A thread makes the table of a group from its scale, and so rounds each weight exactly as `unpack.as_operand` does.
e2m1 needs one table, for the magnitudes. int4 needs two, and a code's top bit chooses between them.
"""

from autotune.compat.gluon import constexpr_function, gl, jit
from autotune.moe.formats.packed import E2M1
from autotune.moe.kernels.unpack import STRETCH, multiplier


@constexpr_function
def _entries_text(code: str, first: int, has_zeros: bool) -> str:
    """Returns PTX that makes four entries from a factor and a zero point, both in float32."""
    values = E2M1 if code != "int4" else range(16) if has_zeros else range(-8, 8)
    steps = ""
    for half, at in (("l", first), ("h", first + 2)):
        steps += f" cvt.rn.f16x2.f32 c, {values[at + 1]:.1f}, {values[at]:.1f};" + has_zeros * " sub.rn.f16x2 c, c, z;"
        steps += f" mul.rn.f16x2 c, c, f; cvt.rn.satfinite.e4m3x2.f16x2 {half}, c;"
    names = ".reg .b32 c, f, z; .reg .b16 l, h; cvt.rn.f16x2.f32 f, $1, $1; cvt.rn.f16x2.f32 z, $2, $2;"
    return f"{{ {names}{steps} mov.b32 $0, {{l, h}}; }}"


@constexpr_function
def _lookup_text(code: str) -> str:
    """Returns PTX that looks a word's codes up. A table's word comes four times, once for each of those bytes."""
    steps = "and.b32 s, $2, 0x77777777; shl.b32 u, $2, 4;"  # Between them, u and the word have each top bit on top.
    for half in range(2):
        steps += half * " shr.u32 s, s, 16;" + " prmt.b32 a, $3, $7, s;"
        if code == "int4":
            steps += f" prmt.b32 b, $11, $15, s; prmt.b32 m, u, $2, {(0xD9C8, 0xFBEA)[half]};"
            steps += f" lop3.b32 ${half}, m, b, a, 0xCA;"
        else:
            steps += f" prmt.b32 m, u, $2, {(0x5140, 0x7362)[half]}; lop3.b32 ${half}, m, 0x80808080, a, 0xEA;"
    return f"{{ .reg .b32 s, u, a, b, m; {steps} }}"


@constexpr_function
def _lookup_registers(words: int) -> str:
    return "=r,=r,r" + ",r" * 4 * words


@jit
def to_fp8(codes: gl.tensor, scales: gl.tensor, zeros: gl.tensor, MATRIX: gl.constexpr) -> gl.tuple:
    """Returns the weights of the first half of each word, and of its second, each in the place of the word's bytes.

    `codes` are uint8, and a thread must hold whole words of them. `scales` and `zeros` have an entry for each byte.
    """
    factors = multiplier(scales, MATRIX) * (STRETCH if MATRIX.code == "int4" else STRETCH * 2.0**-126)
    offsets = factors if zeros is None else zeros.to(gl.float32)
    table = ()  # type: tuple
    for first in gl.static_range(0, 16 if MATRIX.code == "int4" else 8, 4):
        table = table + (
            gl.inline_asm_elementwise(
                _entries_text(MATRIX.code, first, zeros is not None), "=r,r,r", [factors, offsets], gl.int32, True, 1
            ),
        )
    return gl.inline_asm_elementwise(
        _lookup_text(MATRIX.code),
        _lookup_registers(len(table)),
        (codes,) + table,
        (gl.float8e4nv, gl.float8e4nv),
        is_pure=True,
        pack=4,
    )
