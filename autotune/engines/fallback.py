"""Says, once for each reason, why a layer falls back to its own library's kernels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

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
    """Says why no kernel of ours can take these tensors. The first holds the activations."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "the call needs gradients (use torch.no_grad())"
    if tensors[0].dtype not in HALVES:
        return f"it is {tensors[0].dtype}, not bf16 or fp16"
    if any(hasattr(tensor, "placements") for tensor in tensors):
        return "its tensors are distributed ones"
    if not serving.can_run_on(tensors[0]):
        return f"it is on {tensors[0].device}, not on a GPU"
    return None


def reason_of(error: Exception) -> str:
    """Returns what follows "because" in a log line."""
    if isinstance(error, InputError):
        return str(error).partition(". ")[0].rstrip(".")
    return f"of {summary(error)}"


def require_none(obstacles: Mapping[str, object]) -> None:
    """Raises the first of these reasons that applies."""
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        raise InputError(reason)


def unknown_settings(given: Mapping[str, Any], known: str) -> list[str]:
    """Returns the names that are not among these words, and whose values are tensors or are not empty."""
    names = known.split()
    return [name for name, each in given.items() if name not in names and (isinstance(each, torch.Tensor) or each)]


def require_known(record: Any, known: str) -> None:
    """Raises if one of an engine's dataclasses has a field that is set, and that is not among these words.

    Such a field asks for a feature that no test of ours covers.
    """
    names = known.split()
    for field in fields(record):
        value = getattr(record, field.name)
        is_unset = value is None or (isinstance(value, bool | int | float | str) and value == field.default)
        if field.name not in names and not is_unset:
            raise InputError(f"it sets {field.name}, which we do not know")


@contextmanager
def falling_back(layer: str, library: str) -> Iterator[None]:
    """Whatever stops us from taking a layer, its library keeps it."""
    try:
        yield
    except Exception as error:
        say_once(layer, library, reason_of(error))


def last_reason() -> str | None:
    """Says why a layer last fell back."""
    return next((reason for _, _, reason in reversed(_said)), None)


forget_reasons = _said.clear
