"""The correctness check: no candidate is timed before it has passed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotune.target import Expected

T = TypeVar("T")
_UNWRITTEN = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


class WrongResultError(Exception):
    pass


class Poison(TorchFunctionMode):
    """Fills fresh tensors with NaN (integers with -1). Else they may hold the last candidate's right answer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNWRITTEN:
            result.fill_(torch.nan if result.is_floating_point() else True if result.dtype == torch.bool else -1)
        return result


def row_errors(result: Tensor, expected: Expected) -> Tensor:
    """Each row's relative L2 error beyond the slack, in its worst piece.

    NaN is infinitely wrong, and so is anything but 0 in a row of zeros.
    """
    distance = (result.to(expected.value.dtype) - expected.value).unflatten(-1, (expected.pieces, -1)).norm(dim=-1)
    if expected.slack is not None:
        distance = (distance - expected.slack).clamp_min(0)
    errors = torch.where(
        distance == 0, 0.0, distance / expected.value.unflatten(-1, (expected.pieces, -1)).norm(dim=-1)
    )
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).amax(-1).flatten()


def as_list(given: T | Sequence[T]) -> list[T]:
    """A kernel has one result, or several."""
    return list(given) if isinstance(given, Sequence) else [given]


def check(result: Tensor | Sequence[Tensor], expected: Expected | Sequence[Expected]) -> float:
    """The worst row's error, over all results."""
    results, wanted = as_list(result), as_list(expected)
    if len(results) != len(wanted):
        raise WrongResultError(f"there are {len(results)} results, and the reference has {len(wanted)}")
    return max(map(_check_one, results, wanted))


def _check_one(result: Tensor, expected: Expected) -> float:
    """Rows are judged one by one: a mean would hide a fault in one expert or request."""
    if result.shape != expected.value.shape:
        raise WrongResultError(f"the result has shape {list(result.shape)}, not {list(expected.value.shape)}")
    errors = row_errors(result, expected)
    worst = errors.max().item() if len(errors) else 0.0
    if worst > expected.tolerance:
        wrong = int((errors > expected.tolerance).sum())
        raise WrongResultError(
            f"{wrong} of {len(errors)} rows are off by over {expected.tolerance:g}; "
            f"row {int(errors.argmax())} by {worst:.3g}"
        )
    return worst


def check_same_bits(again: Tensor | Sequence[Tensor], first: Tensor | Sequence[Tensor]) -> None:
    for new, old in zip(as_list(again), as_list(first), strict=True):
        if not torch.equal(new, old):
            raise WrongResultError(f"the same call, made again, changed {int((new != old).sum())} values")
