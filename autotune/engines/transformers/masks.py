"""The masks of `attn_implementation="autotune"`: SDPA's own, each with a note of the keys that it lets through.

A model that changes its mask makes a new tensor, which has no note. So no change can be dropped unnoticed.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask, sdpa_mask

from autotune.engines.fallback import say_once

_NOTE = "autotune_keys"
_WHEN_ASKED = object()  # `generate` makes a compiled step's mask outside it, and that step reads no note


@dataclass
class Keys:
    """The keys of each sequence, with its padding taken out. Its last query stands at its last key."""

    positions: Tensor  # [batch, keys]: those that count come first
    lengths: Tensor  # [batch]
    causal: bool = False
    window: int | None = None
    are_all: bool = False  # then SDPA is faster without the mask
    tables: dict[int, Tensor] = field(default_factory=dict)  # by the tokens from one sequence to the next

    @classmethod
    def first(cls, count: int, batch: int, device: torch.device, causal: bool = False) -> Keys:
        positions = torch.arange(count, device=device).expand(batch, count)
        return cls(positions, torch.full((batch,), count, device=device), causal, are_all=not causal)

    @classmethod
    def among(cls, seen: Tensor) -> Keys:
        """Builds it from [batch, keys] of bool, without waiting for the device."""
        nth = torch.arange(1, seen.shape[1] + 1, device=seen.device).repeat(len(seen), 1)
        return cls(torch.searchsorted(seen.cumsum(1), nth), seen.sum(1))  # a sort would take as long as the attention


def noted_keys(mask: Tensor | None) -> Keys | None:
    if mask is None or torch.compiler.is_compiling():
        return None
    if getattr(mask, _NOTE, None) is _WHEN_ASKED:
        setattr(mask, _NOTE, Keys.among(mask[:, 0, 0]))
    return getattr(mask, _NOTE, None)


def _prompt_keys(mask: Tensor, local_size: int | None) -> Keys | None:
    """Describes a mask of [batch, queries, keys], if our kernel's pattern gives exactly this mask.

    Waits for the device.
    """
    seen, queries = mask.any(1), mask.shape[1]
    keys = Keys.among(seen)
    rank = (seen.cumsum(1) - 1)[:, None, :]
    stand = (keys.lengths[:, None] + torch.arange(-queries, 0, device=mask.device))[:, :, None]
    for causal, window in ((True, local_size), (False, local_size and local_size + 1)):
        pattern = seen[:, None, :] & (rank <= stand) if causal else seen[:, None, :].expand_as(mask)
        if window:
            pattern = pattern & (rank > stand - window) & (rank < stand + window)
        if torch.equal(pattern, mask):
            keys.causal, keys.window = causal, window
            return keys
    return None


@torch.compiler.assume_constant_result
def _has_its_own_attention(config_module: str) -> bool:
    model = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    return model is not None and ".modeling_" in model.__name__ and not hasattr(model, "ALL_ATTENTION_FUNCTIONS")


def make_mask(**given: Any) -> Tensor | None:
    if _has_its_own_attention(type(config := given.get("config")).__module__):  # which adds the mask to its scores
        say_once(f"The attention of {type(config).__name__}", "transformers", "this model takes no other")
        return eager_mask(**given)
    mask = sdpa_mask(**given)
    if torch.compiler.is_compiling():
        return mask
    batch = given["batch_size"]
    keys: Any = None
    if given["q_length"] == 1 and mask is None:  # a note saves each layer from making its own table
        keys = Keys.first(given["kv_length"], batch, given.get("device", "cpu"))
        mask = keys.lengths.new_ones((), dtype=torch.bool).expand(batch, 1, 1, given["kv_length"])
    elif mask is None or mask.shape[1] != 1:
        return mask
    elif given["q_length"] == 1:
        keys = _WHEN_ASKED
    elif not (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        keys = _prompt_keys(mask[:, 0], given.get("local_size"))
    setattr(mask, _NOTE, keys)
    return mask
