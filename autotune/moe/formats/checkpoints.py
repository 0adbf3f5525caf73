"""Brings the int4 layouts of GPTQ, AWQ and compressed-tensors into ours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.moe.arguments import Scales
from autotune.runtime.checks import HALVES, require

_IN_ORDER = tuple(range(8))
_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # the nibble that holds each of eight columns


def _nibbles(words: Tensor, places: Sequence[int] = _IN_ORDER) -> Tensor:
    """Each word's in turn, one in a byte."""
    return torch.stack([(words >> 4 * place & 15).byte() for place in places], -1).flatten(-2)


def zeros_by_row(words: Tensor) -> Tensor:
    """Unpacks [experts, words, groups], where a byte or an int32 holds the zero points of neighbouring rows."""
    return _nibbles(words.mT, _IN_ORDER[: 2 * words.itemsize]).mT


def from_gptq(name: str, qweight: Tensor, scales: Scales) -> tuple[Tensor, Scales]:
    """`qweight` is [experts, columns / 8, rows]. A stored zero point is one less than its value."""
    require(name, qweight, ("experts", "columns / 8", "rows"), (torch.int32,))
    groups, overall, zeros = _transposed(name, scales, len(qweight), qweight.shape[2], _IN_ORDER)
    return qweight.mT.contiguous(), Scales(groups, overall, None if zeros is None else zeros + 1)


def from_awq(name: str, qweight: Tensor, scales: Scales) -> tuple[Tensor, Scales]:
    """`qweight` is [experts, columns, rows / 8]."""
    require(name, qweight, ("experts", "columns", "rows / 8"), (torch.int32,))
    experts, columns, words = qweight.shape
    if columns % 2:
        raise InputError(f"{name} has {columns} columns. Their number must be a multiple of 32.")
    packed = qweight.new_empty((experts, 8 * words, columns // 2), dtype=torch.uint8)
    for into, expert in zip(packed, qweight, strict=True):  # one at a time, since a byte for each weight may not fit
        codes = _nibbles(expert, _AWQ_PLACES)
        into.copy_((codes[::2] | codes[1::2] << 4).T)
    return packed, _transposed(name, scales, experts, 8 * words, _AWQ_PLACES)


def _transposed(name: str, scales: Scales, experts: int, rows: int, places: Sequence[int]) -> Scales:
    groups, overall, zeros = scales
    require(f"{name}_scale", groups, (experts, "groups", rows), HALVES)
    if zeros is not None:
        require(f"{name}_zero", zeros, (experts, groups.shape[1], rows // 8), (torch.int32,))
    return Scales(groups.mT, overall, None if zeros is None else _nibbles(zeros, places).mT)


CONVERTERS = {"gptq": from_gptq, "awq": from_awq}
