"""Reads what the hooks of all kinds of attention need from a server's settings and tensors."""

from typing import Any

import torch
from torch import Tensor

from autotune.attention.problem import MOST_QUERIES
from autotune.engines.fallback import require_none
from autotune.engines.vllm.obstacles import require_usual_server
from autotune.runtime.checks import HALVES

CACHES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")
# The last two prepare their queries in their own way, and then call the back end as their base class does.
_LAYER_CLASSES = ("Attention", "MLAAttention", "DeepseekV32Attention", "_MistralMLA")


def require_usual(layer: Any, config: Any, caches: tuple[str, ...] = CACHES) -> None:
    """Raises for what keeps any kind of attention from us."""
    require_usual_server(config)
    require_none(
        {
            f"it is a {type(layer).__name__}": type(layer).__name__ not in _LAYER_CLASSES,
            f"it is {layer.act_dtype}": layer.act_dtype not in HALVES,
            f"its cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype not in caches,
        }
    )


def splits_context(config: Any) -> bool:
    parallel = config.parallel_config
    return max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1


def typed(cache: Tensor) -> Tensor:
    """vLLM may hold an fp8 cache as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache


def query_type(q: Tensor) -> str:
    """Beside an fp8 cache, most of vLLM's back ends have the queries rounded to fp8 too."""
    return HALVES.get(q.dtype, "fp8")


def query_scale(q: Tensor, layer: Any) -> Tensor | None:
    return layer._q_scale if q.element_size() == 1 else None


def graphed_queries(config: Any) -> set[int]:
    """Returns the numbers of queries that each request can have in a step whose attention vLLM captures."""
    return {1, *config.get_decode_cudagraph_query_lens(1 + config.num_speculative_tokens)}


def decode_queries(config: Any) -> list[int]:
    """Returns those of them that our decode kernels take."""
    return sorted(count for count in graphed_queries(config) if count <= MOST_QUERIES)


def has_true_counts(config: Any) -> bool:
    """This is false if a graph that was captured on even queries may be replayed on others."""
    is_adaptive = getattr(config.speculative_config, "enable_adaptive_verification", False)
    return not is_adaptive and config.compilation_config.cudagraph_mode.mixed_mode().name != "FULL"
