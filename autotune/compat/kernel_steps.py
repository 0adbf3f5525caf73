"""Steps of a kernel that rest on Triton's less settled parts: TMA descriptors and dependent launch.

Every module that defines a kernel imports this one, which also mends the interpreter.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.device import interpreting

__all__ = ["TensorDescriptor", "admit_next", "await_previous", "suits_tma"]

if interpreting():
    from autotune.compat.interpreter import mend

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
