"""The least that a step of a loaded model must read and compute, beside its routed experts."""

from typing import Any

from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from autotune.engines.layers.projection import is_of_text
from autotune.engines.watching import Batch, Costs, attention_cost, product_cost, recurrent_cost
from autotune.parts import ATTENTION, HEAD, PROJECTIONS, RECURRENT
from autotune.target import Cost


def _attention(layer: Any, batch: Batch) -> Cost:
    if isinstance(layer, MLAAttention):
        cached, multiplied = layer.head_size, layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim
    else:
        multiplied = layer.head_size + layer.head_size_v
        cached = layer.num_kv_heads * multiplied
    token_bytes = cached * (1 if layer.kv_cache_dtype.startswith("fp8") else 2)
    return attention_cost(batch, token_bytes, layer.num_heads * multiplied, layer.sliding_window)


def step_costs(model: Any, batch: Batch) -> Costs:
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and is_of_text(name):
            yield PROJECTIONS, product_cost(layer, batch.tokens)
        elif isinstance(layer, ParallelLMHead):
            yield HEAD, product_cost(layer, batch.requests)
        elif isinstance(layer, Attention | MLAAttention):
            yield ATTENTION, _attention(layer, batch)
        elif isinstance(layer, MambaBase) and batch.queries == 1:
            yield RECURRENT, recurrent_cost(batch, (states[0] for states in layer.kv_cache))
