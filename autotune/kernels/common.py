"""Steps that every kernel shares."""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from autotune.device import interpreting

if interpreting():
    from autotune.kernels.interpreter import mend

    mend()


def suits_tma(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    aligned = all(stride > 0 and stride * tensor.element_size() % 16 == 0 for stride in outer)
    return inner == 1 and aligned and tensor.data_ptr() % 16 == 0


@triton.jit
def await_previous(OVERLAP: tl.constexpr) -> None:
    """Under dependent launch a kernel starts early. After this, all earlier kernels' writes can be read."""
    if OVERLAP:
        cuda.gdc_wait()


@triton.jit
def admit_next(OVERLAP: tl.constexpr) -> None:
    """Once every program has come here, the next kernel may start."""
    if OVERLAP:
        cuda.gdc_launch_dependents()
