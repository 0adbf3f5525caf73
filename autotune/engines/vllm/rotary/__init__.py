"""Our kernel for the heads' norms, RoPE and the cache write, in the graphs that vLLM compiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.graphs import require_compiled
from autotune.engines.vllm.needs import GRAPHS
from autotune.errors import UnsupportedError
from autotune.operation import Layers
from autotune.planning.server import Server
from autotune.problem import Problem
from autotune.rotary.operation import ROPE

_ATTENTION = "vllm.model_executor.layers.attention"
_NEEDS = (
    *GRAPHS,
    Need("vllm.ir.ops:rotary_embedding.impls"),
    Need(f"{_ATTENTION}.attention:get_attention_context", "layer_name"),
    Need(f"{_ATTENTION}.attention:unified_kv_cache_update", "key value layer_name"),
    Need(
        f"{_ATTENTION}.mla_attention:unified_mla_kv_cache_update", "kv_c_normed k_pe layer_name kv_cache_dtype k_scale"
    ),
    Need(
        "vllm.model_executor.layers.rotary_embedding:DeepseekScalingRotaryEmbedding.forward_native",
        "positions query key offsets",
    ),
    Need("vllm.utils.torch_utils:_resolve_layer_name"),
)


def _asks_for(operation: Any, layers: Layers, server: Server) -> Sequence[Problem]:
    require_compiled(layers.model, operation.layer_name)
    if layers.model is not None and layers.model.is_of("qwen3_next"):
        raise UnsupportedError(operation.layer_name, "vLLM has a fused kernel of its own for this model's gated heads.")
    if server.kv_dtype not in (None, "bf16", "fp16", "fp8"):
        return []  # The plan says already that we cannot read such a cache.
    problems = operation.problems(layers, server.split)
    return [replace(each, kv_dtype="fp8") if server.kv_dtype == "fp8" else each for each in problems]


INTEGRATION = Integration(
    operations=[ROPE],
    asks_for=_asks_for,
    hooks=[Hook("its own RoPE and cache write", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
