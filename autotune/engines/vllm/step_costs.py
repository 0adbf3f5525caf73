"""The least that a step of a loaded model must read and compute, beside its routed experts."""

from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from autotune.engines.layers.projection import is_of_text
from autotune.parts import ATTENTION, HEAD, PROJECTIONS, RECURRENT
from autotune.runtime.checks import FP8
from autotune.target import Cost


def _product(layer: Any, tokens: int) -> Cost:
    weights = max(layer.parameters(), key=lambda each: each.nbytes)
    return Cost(weights.nbytes, 2 * tokens * weights.numel(), weights.dtype in FP8)


def _attention(layer: Any, requests: int, queries: int, keys: int) -> Cost:
    """A prompt's query sees half of its keys, on average."""
    if isinstance(layer, MLAAttention):
        cached, multiplied = layer.head_size, layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim
    else:
        multiplied = layer.head_size + layer.head_size_v
        cached = layer.num_kv_heads * multiplied
    seen = min(layer.sliding_window or keys, keys if queries == 1 else keys / 2)
    token_bytes = cached * (1 if layer.kv_cache_dtype.startswith("fp8") else 2)
    return Cost(
        requests * max(seen, queries) * token_bytes, 2 * requests * queries * seen * layer.num_heads * multiplied
    )


def step_costs(model: Any, requests: int, queries: int, keys: int) -> Iterator[tuple[str, Cost]]:
    """Yields a part of the step and a cost, for each layer. A recurrent layer reads and writes its states."""
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and is_of_text(name):
            yield PROJECTIONS, _product(layer, requests * queries)
        elif isinstance(layer, ParallelLMHead):
            yield HEAD, _product(layer, requests)
        elif isinstance(layer, Attention | MLAAttention):
            yield ATTENTION, _attention(layer, requests, queries, keys)
        elif isinstance(layer, MambaBase) and queries == 1:
            yield RECURRENT, Cost(2 * requests * sum(states[0].nbytes for states in layer.kv_cache), 0)
