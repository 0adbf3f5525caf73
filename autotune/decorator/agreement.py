"""What a candidate wrote, and whether two candidates wrote the same."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# About twice the step between a type's numbers; for the wide ones, what a long sum in another order may differ by.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 2e-2,
    torch.float8_e4m3fn: 0.13,
    torch.float8_e4m3fnuz: 0.13,
    torch.float8_e5m2: 0.26,
    torch.float8_e5m2fnuz: 0.26,
}
_MOST_FILLS = 3
_TF32 = 4e-3  # in which Triton multiplies float32 matrices
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tolerance_of(dtype: torch.dtype, others: Iterable[torch.dtype], multiplies_matrices: bool) -> float:
    """A float32 result of matrix products has been through narrower types, which each config rounds to elsewhere."""
    if dtype == torch.float32 and multiplies_matrices:
        return max(_TF32, *(min(TOLERANCES.get(each, 0), TOLERANCES[torch.bfloat16]) for each in others))
    return TOLERANCES.get(dtype, 0.0)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


class Output(NamedTuple):
    """One tensor after a launch."""

    values: Tensor
    written: Tensor  # which elements
    rewritten: Tensor  # those that were given the value they had: a fresh tensor often holds an earlier right answer

    @classmethod
    def untouched(cls, values: Tensor) -> Output:
        nowhere = torch.zeros((), dtype=torch.bool, device=values.device).expand(values.shape)
        return cls(values, nowhere, nowhere)


Outputs = Mapping[str, Output]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


def _usual(sizes: Tensor) -> Tensor:
    """Returns each row's median size, where NaN stands for none. It is NaN if the row is only of repeated values.

    A mask's fill says nothing of how far a sum may be off. It shows as a crowd of nearly equal sizes around the median.
    """
    first = median = sizes.nanmedian(-1, keepdim=True).values
    crowd = sizes.isfinite().sum(-1, keepdim=True) / 8
    for _ in range(_MOST_FILLS):
        is_near = (sizes - median).abs() <= median / 32
        sizes = sizes.masked_fill(is_near & (is_near.sum(-1, keepdim=True) > crowd), torch.nan)
        median = sizes.nanmedian(-1, keepdim=True).values
    return torch.minimum(first, median)


def unlike_values(found: Tensor, wanted: Tensor, written: Tensor, tolerance: float) -> str | None:
    """Each element may be off by a share of its size plus that of a usual one, since sums cancel."""
    if not found.numel():
        return None
    is_bitwise = found.dtype == wanted.dtype
    differs = _rows(bits(found) != bits(wanted) if is_bitwise else torch.ones_like(written))
    if not (rows := differs.any(-1)).any():
        return None
    wide = torch.float32 if found.dtype in TOLERANCES and found.element_size() < 8 else torch.float64
    ours, theirs = (_rows(each.to(wide))[rows] for each in (found, wanted))
    wrong = differs[rows] & ((ours != theirs) | (is_bitwise and not tolerance)) & ~(ours.isnan() & theirs.isnan())
    if tolerance:
        sizes = theirs.abs().nan_to_num(0, 0)
        counted = sizes.masked_fill((sizes == 0) | ~_rows(written)[rows], torch.nan)
        usual = _usual(counted).fmax(_usual(counted.view(1, -1)))
        usual = torch.where(usual.isnan(), sizes, usual)
        wrong &= ~((ours - theirs).abs() <= tolerance * (sizes + 2 * usual))
    if not (count := int(wrong.sum())):
        return None
    at = int(wrong.flatten().byte().argmax())
    return f"{count} of {found.numel()} values, such as {ours.flatten()[at]:.6g} for {theirs.flatten()[at]:.6g}"


def difference(found: Output, wanted: Output, tolerance: float | None) -> str | None:
    """With no tolerance, only the places that were written are compared."""
    written = found.written | wanted.written
    if tolerance is not None and (unlike := unlike_values(found.values, wanted.values, written, tolerance)):
        return unlike
    skipped = (found.rewritten & ~wanted.written) | (wanted.rewritten & ~found.written)
    return f"{count} values, which only one of them writes" if (count := int(skipped.sum())) else None
