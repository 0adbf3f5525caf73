"""What the plugins share: telling why a layer is left to its own library."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from autotune.errors import InputError, summary
from autotune.log import log
from autotune.runtime import serving
from autotune.runtime.checks import HALVES

_said: dict[tuple[str, str, str], None] = {}  # in order


@torch.compiler.assume_constant_result
def say_once(layer: str, library: str, reason: str) -> None:
    if (layer, library, reason) not in _said:
        _said[layer, library, reason] = None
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


def require_none(obstacles: Mapping[str, object]) -> None:
    """Raises the first of these reasons that applies."""
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        raise InputError(reason)


@contextmanager
def or_else_theirs(layer: str, library: str) -> Iterator[None]:
    """Whatever stops us from taking a layer, its library keeps it."""
    try:
        yield
    except Exception as error:
        say_once(layer, library, as_reason(error) if isinstance(error, InputError) else f"of {summary(error)}")


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def last_reason() -> str | None:
    """Why a layer was last left to its library."""
    return next((reason for _, _, reason in reversed(_said)), None)


forget_reasons = _said.clear
