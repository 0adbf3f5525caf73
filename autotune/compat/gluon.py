"""Gluon, Triton's lower-level language, under one set of names for all versions. It does not run on the interpreter."""

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TensorDescriptor",
    "async_copy",
    "async_load",
    "buffer_layout",
    "constexpr_function",
    "gl",
    "hopper",
    "jit",
    "mbarrier",
    "mma_v2",
    "pack_pairs",
    "pinned",
    "reinterpret",
    "sums_layout",
    "tma_load",
    "unpack_pairs",
]

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@constexpr_function
def sums_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """That of a warp group's product. `bits` are those of the operands, which change its name but no thread's share."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@constexpr_function
def buffer_layout(bits: int) -> gl.NVMMASharedLayout:
    """That of a product's operand in shared memory, whose rows are multiples of 128 bytes."""
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=2)


@jit
def pack_pairs(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Rounds float32 to 16 bits, two to a word. Carried through a loop as 16-bit values, they would be packed twice."""
    TO_BF16: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    TEXT: gl.constexpr = TO_BF16 if like.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r,r", [values], dtype=gl.int32, is_pure=True, pack=2)


@jit
def unpack_pairs(words: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], dtype=like.dtype, is_pure=True, pack=2)


@jit
def pinned(number: gl.tensor) -> gl.tensor:
    """The same int32. What is worked out from it cannot be moved out of a loop, where it would hold registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], dtype=gl.int32, is_pure=False, pack=1)
