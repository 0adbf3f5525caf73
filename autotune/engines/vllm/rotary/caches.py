"""Finds where one of vLLM's attention layers keeps its keys and values."""

from typing import Any, NamedTuple

from torch import Tensor

from autotune.engines.fallback import require_none
from autotune.engines.vllm.attention.settings import require_usual, splits_context, typed
from autotune.rotary.problem import RopeProblem
from autotune.runtime.checks import HALVES

# These write a token's keys and values as they are, or divided by one scale.
_PLAIN_WRITES = tuple(
    f"{name}Impl.do_kv_cache_update" for name in ("FlashAttention", "TritonAttention", "MLAAttention")
)


class Caches(NamedTuple):
    """The fields are those of `rope_and_cache`."""

    k_cache: Tensor
    v_cache: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None


def is_latent(layer: Any) -> bool:
    return hasattr(layer, "kv_lora_rank")


def problem_of(layer: Any, config: Any) -> RopeProblem:
    """Raises `InputError` for a layer whose cache we may not write."""
    require_usual(layer, config)
    writer = type(layer.impl).do_kv_cache_update.__qualname__
    require_none(
        {
            f"its cache is written by {writer}": writer not in _PLAIN_WRITES,
            "its context is split over GPUs": splits_context(config),
            "a part of its cache lies on the host": getattr(layer, "hisparse_cache", None) is not None,
            "it is no decoder's attention": getattr(layer, "attn_type", "decoder") != "decoder",
            "its cache has a scale for each head": layer._k_scale.numel() != 1,
        }
    )
    if is_latent(layer):
        sizes = 1, layer.qk_rope_head_dim, layer.kv_lora_rank
    else:
        sizes = layer.num_kv_heads, layer.head_size, layer.head_size_v
    kv_dtype = "fp8" if layer.kv_cache_dtype.startswith("fp8") else None
    return RopeProblem(layer.num_heads, *sizes, HALVES[layer.act_dtype], kv_dtype)


def caches_of(layer: Any, cache: Tensor) -> Caches:
    cache = typed(cache)
    if is_latent(layer):
        values, keys = cache.view(len(cache), -1, 1, cache.shape[-1]).split(
            [layer.kv_lora_rank, layer.qk_rope_head_dim], -1
        )
    else:
        keys, values = cache.transpose(1, 2).split([layer.head_size, layer.head_size_v], -1)
    if cache.element_size() > 1:
        return Caches(keys, values, None, None)
    return Caches(keys, values, layer._k_scale, layer._k_scale if is_latent(layer) else layer._v_scale)
