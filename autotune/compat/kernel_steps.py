"""Steps of a kernel that rest on Triton's less settled parts: TMA descriptors, dependent launch and pipelined products.

Every module that defines a kernel imports this one, which also mends the interpreter.
"""

import torch
import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra import cuda
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.device import interpreting

__all__ = [
    "READ_ONCE",
    "TensorDescriptor",
    "glance",
    "pdl_launch_dependents",
    "pdl_wait",
    "prefetch",
    "prefetch_lines",
    "suits_tma",
    "takes_ptx",
    "tanh",
    "wait_for_mma",
]

# Weights that a step streams leave L2 first. The code and the small tensors of the next layer then still lie there.
READ_ONCE = tl.constexpr("evict_first")
_INTERPRETING = interpreting()
_IS_INTERPRETED = tl.constexpr(_INTERPRETING)
if _INTERPRETING:
    from autotune.compat.interpreter import mend

    mend()


def suits_tma(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    aligned = all(stride > 0 and stride * tensor.element_size() % 16 == 0 for stride in outer)
    return inner == 1 and aligned and tensor.data_ptr() % 16 == 0


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Under programmatic dependent launch (PDL), a kernel starts early. After this, it can read all earlier writes."""
    if PDL:
        cuda.gdc_wait()


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Once every program has come here, the next kernel may start."""
    if PDL:
        cuda.gdc_launch_dependents()


@triton.jit
def glance(addresses: tl.tensor, mask: tl.tensor, other: tl.tensor, EARLY: tl.constexpr) -> tl.tensor:
    """A load that is `EARLY` reads what an earlier launch may yet change.

    A plain one would leave a copy in L1, and Triton would reuse its value for the same load after `pdl_wait`.
    """
    return tl.load(addresses, mask=mask, other=other, volatile=EARLY)


@triton.jit
def prefetch(first: tl.tensor, size: tl.tensor) -> None:
    """One thread calls so many bytes into L2. It needs TMA, and both the address and the size in multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.ne.and.u32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        constraints="=&r,l,r",
        args=[first, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(addresses: tl.tensor, PDL: tl.constexpr) -> None:
    """Calls the cache line of each address into L2. Unlike a load, that is safe before `pdl_wait`."""
    if PDL and not _IS_INTERPRETED:
        text: tl.constexpr = "prefetch.global.L2 [$1]; // $0"
        tl.inline_asm_elementwise(text, "=r,l", [addresses], dtype=tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def takes_ptx() -> bool:
    """Tells whether the kernel is being compiled for an NVIDIA GPU."""
    return not _INTERPRETING and target_info.is_cuda()


@triton.jit
def tanh(values: tl.tensor) -> tl.tensor:
    """NVIDIA's GPUs have one instruction for it, where the other way takes two of that slow unit."""
    if takes_ptx():
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [values], tl.float32, is_pure=True, pack=1)
    else:
        return 2 / (1 + tl.exp(-2 * values)) - 1


@triton.constexpr_function
def _is_hopper() -> bool:
    return not _INTERPRETING and target_info.cuda_capability_geq(9) and not target_info.cuda_capability_geq(10)


@triton.jit
def wait_for_mma() -> None:
    """Ends a loop's turn whose products have a left operand that is computed.

    On Hopper, Triton leaves the last product running into the next turn, which may overwrite that operand's registers
    (its issue 9433).
    """
    if _is_hopper():
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
