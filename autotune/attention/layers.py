"""The kinds of attention layer that a model can have, whole and on one GPU."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from autotune.models.split import Split, share
from autotune.parsing import stated

LayerT = TypeVar("LayerT", bound="AttentionLayer")
_CACHE_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "fp8_e4m3": "fp8", "fp8_ds_mla": "fp8", "auto": None}


def cache_type(typed: str | None) -> str | None:
    """Turns an engine's spelling of a cache's type into ours. None leaves it to the model."""
    return None if typed is None else _CACHE_SPELLINGS.get(typed, typed)


@dataclass(frozen=True)
class AttentionLayer:
    """Plain or grouped-query attention. A field that is None takes the default of the problem that is made of it."""

    heads: int
    kv_heads: int | None = None
    head_dim: int | None = None
    value_dim: int | None = None
    window: int | None = None
    dtype: str | None = None
    kv_dtype: str | None = None
    page_size: int | None = None
    queries: int | None = None  # of a request in a decode step
    causal: bool = False
    skips_cache: bool = False  # A prefill is given its keys packed, so the cache's pages and type do not count.

    def with_flags(self: LayerT, flags: Any) -> LayerT:
        """Returns the layer with each of its fields that these flags state."""
        typed = stated(replace(flags, kv_dtype=cache_type(flags.kv_dtype)))
        return replace(self, **{each.name: typed[each.name] for each in fields(self) if each.name in typed})

    def on_one_gpu(self: LayerT, split: Split) -> LayerT:
        kv_heads = self.kv_heads
        heads = share("the number of heads", self.heads, split.tp)
        if kv_heads:
            is_replicated = split.tp % kv_heads == 0  # With fewer KV heads than GPUs, several GPUs hold each.
            kv_heads = 1 if is_replicated else share("the number of KV heads", kv_heads, split.tp)
        return replace(self, heads=heads, kv_heads=kv_heads)


@dataclass(frozen=True)
class LatentLayer(AttentionLayer):
    """Multi-head latent attention. The inherited sizes are those of its prefill, which expands the keys."""

    latent: int | None = None
    rope: int | None = None


@dataclass(frozen=True)
class SparseLayer(LatentLayer):
    """Latent attention over the keys that an indexer chooses."""

    topk: int | None = None


@dataclass(frozen=True)
class VisionLayer(AttentionLayer):
    def on_one_gpu(self, split: Split) -> VisionLayer:
        """Engines replicate a vision tower whose heads do not divide."""
        return self if (self.kv_heads or self.heads) % split.tp else super().on_one_gpu(split)
