"""`attn_implementation="autotune"`."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from autotune.engines.fallback import cannot_take, reason_of, say_once
from autotune.engines.transformers import dense
from autotune.engines.transformers.masks import Keys, noted_keys
from autotune.errors import AutotuneError, InputError

_DROPPED_BY_SDPA = ("softcap", "s_aux", "sinks", "output_attentions")
_UNSUPPORTED = {
    "dropout": "it has dropout",
    "output_attentions": "its weights are asked for",
    "position_bias": "it has a position bias",
    "head_mask": "it has a head mask",
    "sinks": "its sinks are of an unknown kind",
}


def _is_set(value: object) -> bool:
    return isinstance(value, Tensor) or bool(value)


def _is_causal(module: Any, q: Tensor, options: dict[str, Any]) -> bool:
    """Tells whether SDPA would take a call without a mask as causal."""
    given = options.get("is_causal")
    return q.shape[2] > 1 and (getattr(module, "is_causal", True) if given is None else given)


def _keys(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Keys | None:
    batch, _, queries, _ = q.shape
    if mask is None:  # a causal prompt then starts the cache, which may be longer
        return Keys.first(queries if causal else k.shape[2], batch, q.device, causal)
    if mask.shape != (batch, 1, queries, k.shape[2]):
        return None
    if noted := noted_keys(mask):
        return noted
    return Keys.among(mask[:, 0, 0]) if queries == 1 and mask.dtype == torch.bool else None


def _theirs(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Any:
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None or not any(_is_set(options.get(name)) for name in _DROPPED_BY_SDPA):
        noted = noted_keys(mask)
        return sdpa_attention_forward(module, q, k, v, None if noted and noted.are_all else mask, **options)
    if mask is None and _is_causal(module, q, options):
        mask = q.new_ones((1, 1, q.shape[2], k.shape[2]), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    return eager(module, q, k, v, mask, **options)


def _sparse_mask(module: Any, q: Tensor, k: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Some sparse models put their choice of keys into the mask only under the names "eager" and "sdpa"."""
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    chosen, blocks = options.pop("indices", None), options.pop("block_indices", None)
    if mask is not None and hasattr(sys.modules[type(module).__module__], "build_attention_mask_from_topk"):
        return mask  # made from the choice, under any name
    if blocks is not None and hasattr(getattr(module, "indexer", None), "build_block_mask"):
        if (positions := options.get("position_ids")) is None:
            positions = torch.arange(keys - queries, keys, device=q.device)
        return module.indexer.build_block_mask(blocks, mask, keys, q.dtype, q.device, positions.expand(batch, -1))
    if chosen is None or mask is None or chosen.shape[:-1] != (batch, queries):
        raise AutotuneError(f'{type(module).__name__} is sparse in a way that we lack. Use attn_implementation="sdpa".')
    seen = torch.zeros((batch, 1, queries, keys), dtype=torch.bool, device=q.device)
    seen.scatter_(3, chosen[:, None].long(), True)
    return mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, torch.finfo(q.dtype).min)


def forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """`query` is [batch, heads, queries, width], and the result [batch, queries, heads, value width]."""
    if any(options.get(name) is not None for name in ("indices", "block_indices")):
        say_once(type(module).__name__, "transformers", "it is sparse")
        return _theirs(module, query, key, value, _sparse_mask(module, query, key, attention_mask, options), options)
    sinks = options.get("s_aux")
    reasons = [reason for name, reason in _UNSUPPORTED.items() if _is_set(options.get(name))]
    reason = reasons[0] if reasons else cannot_take(query, key, value, *(() if sinks is None else (sinks,)))
    if reason is None:
        keys = _keys(query, key, attention_mask, _is_causal(module, query, options))
        reason = "of its mask (a prompt must be plain or padded on the left)"
        try:
            if keys is not None:
                return dense.attend(
                    query, key, value, keys, options.get("scaling"), options.get("softcap"), sinks
                ), None
        except InputError as error:
            reason = reason_of(error)
    say_once(type(module).__name__, "transformers", reason)
    return _theirs(module, query, key, value, attention_mask, options)
