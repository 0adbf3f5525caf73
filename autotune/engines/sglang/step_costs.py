"""The least that a step of a loaded model must read and compute, beside its routed experts."""

from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

from autotune.engines.layers.projection import is_of_text
from autotune.engines.watching import Batch, Costs, attention_cost, product_cost, recurrent_cost
from autotune.parts import ATTENTION, HEAD, PROJECTIONS, RECURRENT
from autotune.target import Cost


def _attention(layer: Any, latent: Any, batch: Batch, element_bytes: int) -> Cost:
    multiplied = layer.qk_head_dim + layer.v_head_dim
    cached = latent.qk_head_dim if latent else layer.tp_k_head_num * multiplied
    window = layer.sliding_window_size + 1  # SGLang does not count the query's own key, and has -1 for no window.
    return attention_cost(batch, cached * element_bytes, layer.tp_q_head_num * multiplied, window)


def step_costs(runner: Any, batch: Batch) -> Costs:
    """An MLA block holds several attention layers, of which a step runs one."""
    for name, layer in runner.model.named_modules():
        if isinstance(layer, LinearBase) and is_of_text(name):
            yield PROJECTIONS, product_cost(layer, batch.tokens)
        elif isinstance(layer, ParallelLMHead):
            yield HEAD, product_cost(layer, batch.requests)
        elif inner := [each for each in layer.children() if isinstance(each, RadixAttention)]:
            plain, latent = getattr(layer, "attn_mha", inner[0]), getattr(layer, "attn_mqa", None)
            yield ATTENTION, _attention(plain, latent, batch, runner.kv_cache_dtype.itemsize)
    if (pool := getattr(runner.req_to_token_pool, "mamba_pool", None)) and batch.queries == 1:
        by_layer_and_request = (pool.mamba_cache.temporal, *pool.mamba_cache.conv)
        yield RECURRENT, recurrent_cost(batch, (states[:, 0] for states in by_layer_and_request))
