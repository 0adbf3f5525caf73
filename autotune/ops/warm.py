"""`autotune.warmup`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.kernels.problems import PROBLEMS
from autotune.ops import serving
from autotune.ops.attention import decode_attention, mla_decode, varlen_attention
from autotune.ops.moe import fused_moe

_REQUESTS = ("q", "block_table", "seq_lens", "seq_starts", "out")
# Each operation's name in files, and its arguments that have a row for each token or request.
_BATCHED: dict[Callable[..., Any], tuple[str, tuple[str, ...]]] = {
    fused_moe: ("moe", ("x", "topk_weights", "topk_ids", "out")),
    decode_attention: ("decode", _REQUESTS),
    mla_decode: ("mla", _REQUESTS),
    varlen_attention: ("varlen", ()),
}


def _resized(sample: Tensor, size: int) -> Tensor:
    """The sample's rows over and over, with its strides, on which compiled code depends."""
    rows = sample[torch.arange(size, device=sample.device) % len(sample)]
    strides = sample.stride()
    if strides[0] < max(strides) or 0 in strides:
        return rows
    return sample.new_empty_strided(rows.shape, strides).copy_(rows)


def warmup(operation: Callable[..., Any], /, *args: Any, up_to: int | None = None, **kwargs: Any) -> None:
    """Compile all that `operation(*args, **kwargs)` would need at any batch size, so that no request waits for it.

    The sample call may have any size from 1. One layer warms all layers of its shape, and no argument is written to.

    Args:
        operation: `fused_moe`, `decode_attention`, `mla_decode` or `varlen_attention`.
        up_to: The most tokens (for decode, requests) in a call. By default, the largest standard or tuned bucket.
    """
    if operation not in _BATCHED:
        raise InputError(f"operation is {operation!r}. Give autotune.fused_moe, or one of the attention functions.")
    if up_to is not None and (type(up_to) is not int or up_to < 1):
        raise InputError(f"up_to is {up_to!r}. Give a whole number from 1.")
    op, names = _BATCHED[operation]
    sample = inspect.signature(operation).bind(*args, **kwargs).arguments
    operation(**{**sample, "out": None})  # checks the arguments, and reads this shape's files
    batched = {name: sample[name] for name in names if sample.get(name) is not None}
    if any(len(tensor) == 0 for tensor in batched.values()):
        raise InputError(f"{names[0]} is empty. The sample call needs at least one row.")
    for size in serving.sizes_that_differ(PROBLEMS[op], up_to):
        resized: dict[str, Any] = {name: _resized(tensor, size) for name, tensor in batched.items()}
        operation(**{**sample, "out": None, **(resized or {"max_seqlen_q": size})})
