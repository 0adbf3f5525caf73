"""What the plugins share: telling why a layer is left to its own library."""

import torch

from autotune.errors import InputError
from autotune.runtime import serving
from autotune.runtime.checks import HALVES
from autotune.store.loader import log

_said: set[tuple[str, str, str]] = set()


@torch.compiler.assume_constant_result
def say_once(layer: str, library: str, reason: str) -> None:
    if (layer, library, reason) not in _said:
        _said.add((layer, library, reason))
        log.warning("autotune: %s runs on the kernels of %s, because %s.", layer, library, reason)


def cannot_take(*tensors: torch.Tensor) -> str | None:
    """Why no kernel of ours can, if so. The first holds the activations."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "the call needs gradients (use torch.no_grad())"
    if tensors[0].dtype not in HALVES:
        return f"it is {tensors[0].dtype}, not bf16 or fp16"
    if any(hasattr(tensor, "placements") for tensor in tensors):
        return "its tensors are distributed ones"
    if not serving.can_run_on(tensors[0]):
        return f"it is on {tensors[0].device}, not on a GPU"
    return None


def as_reason(error: InputError) -> str:
    return str(error).partition(". ")[0].rstrip(".")
