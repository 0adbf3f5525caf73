"""`autotune.warmup`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from autotune.errors import InputError, printable
from autotune.problem import LARGEST_BUCKET, Problem
from autotune.runtime import serving

F = TypeVar("F", bound=Callable[..., Any])
Samples = Callable[[Mapping[str, Any], int], Iterable[Mapping[str, Any]]]
_warmable: dict[Callable[..., Any], tuple[type[Problem], Samples]] = {}


def warmable(problem: type[Problem], *batched: str, samples: Samples | None = None) -> Callable[[F], F]:
    """Lets `warmup` take an operation's function, or the objects of a module's class.

    Args:
        batched: Its arguments that have a row for each token or request.
        samples: Or else, from a sample and a size, the changed arguments of each call that reaches a config there.
    """

    def register(function: F) -> F:
        _warmable[function] = problem, samples or partial(_resized_batch, batched)
        return function

    return register


def _entry(operation: Any) -> tuple[type[Problem], Samples]:
    for kind in type(operation).__mro__ if isinstance(operation, torch.nn.Module) else filter(callable, [operation]):
        if kind in _warmable:
            return _warmable[kind]
    raise InputError(
        f"operation is {printable(operation)}. Give an autotune.Experts, or a function such as autotune.fused_moe."
    )


def resized(sample: Tensor, size: int) -> Tensor:
    """Returns the sample's rows over and over, with its strides, on which compiled code depends."""
    if len(sample) == 0:
        raise InputError("The sample call is empty. It needs at least one row.")
    rows = sample[torch.arange(size, device=sample.device) % len(sample)]
    strides = sample.stride()
    if strides[0] < max(strides) or 0 in strides:
        return rows
    return sample.new_empty_strided(rows.shape, strides).copy_(rows)


def _resized_batch(names: Iterable[str], sample: Mapping[str, Any], size: int) -> list[dict[str, Tensor]]:
    return [{name: resized(sample[name], size) for name in names if sample.get(name) is not None}]


def warmup(operation: Callable[..., Any], /, *args: Any, up_to: int | None = None, **kwargs: Any) -> None:
    """Compile all that `operation(*args, **kwargs)` would need at any batch size, so that no request waits for it.

    The sample call may have any size from 1. One layer warms all layers of its shape, and no argument is written to.

    Args:
        operation: An `Experts`, or one of our functions, such as `fused_moe`, `linear` or `decode_attention`.
        up_to: The most tokens (for decode, requests) in a call. By default, the largest standard or tuned bucket.
    """
    problem, _ = _entry(operation)
    if up_to is not None and (type(up_to) is not int or not 0 < up_to <= LARGEST_BUCKET):
        raise InputError(f"up_to is {printable(up_to)}. Give a whole number from 1 to {LARGEST_BUCKET}.")
    sample = inspect.signature(getattr(operation, "forward", operation)).bind(*args, **kwargs).arguments
    # This checks the arguments, and reads this shape's files. What an operation writes in place is not reached by -1.
    operation(**{**sample, "out": None, **({"slots": sample["slots"] * 0 - 1} if "slots" in sample else {})})
    warm_sizes(operation, serving.sizes_that_differ(problem, up_to), sample)


def warm_sizes(operation: Callable[..., Any], sizes: Iterable[int], sample: Mapping[str, Any]) -> None:
    """Calls the operation at each of these sizes, with the sample's named arguments."""
    _, samples = _entry(operation)
    for size in sizes:
        for changes in samples(sample, size):
            operation(**{**sample, "out": None, **changes})
