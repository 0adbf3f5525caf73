"""Our MLA decode beside vLLM's. Its dense back ends all share one cache and one block table. Prompts stay its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from autotune.attention.op import mla_decode
from autotune.attention.problem import MLAProblem
from autotune.engines.choosing import Choice, Switch
from autotune.engines.declining import or_else_theirs, require_none
from autotune.engines.vllm.plugin import layers
from autotune.runtime.checks import HALVES

_LAYER = "An MLA layer"
Queries = Tensor | tuple[Tensor, Tensor]  # whole, or the latent and the rotary part


def joined(q: Queries) -> Tensor:
    return torch.cat(q, dim=-1) if isinstance(q, tuple) else q


class Steps:
    """Stands in for one layer's `impl.forward_mqa`."""

    def __init__(self, layer: Any, config: Any, is_forced: bool) -> None:
        self._layer, self._config, self._is_forced = layer, config, is_forced
        self._theirs = layer.impl.forward_mqa
        self.choices: dict[int, Choice] = {}  # by the queries of each request
        self._is_settled = False

    def _settle(self, q: Queries, cache: Tensor, batch: Any) -> None:
        """At the first step, since only the cache tells the size of a page."""
        self._is_settled, layer, found = True, self._layer, {}
        with or_else_theirs(_LAYER, "vLLM"):
            require_none({"its graphs may meet any mix of queries": not layers.has_true_counts(self._config)})
            rows, largest = joined(q), self._config.scheduler_config.max_num_seqs
            # With its context split over GPUs, a GPU has all heads, and only some of the keys before a further query.
            for queries in layers.decode_queries(self._config) if layer.impl.dcp_world_size == 1 else [1]:
                problem = MLAProblem(
                    heads=rows.shape[1],
                    latent=layer.kv_lora_rank,
                    rope=layer.qk_rope_head_dim,
                    page_size=cache.shape[1],
                    queries=queries,
                    dtype=HALVES[layer.act_dtype],
                    kv_dtype="fp8" if cache.element_size() == 1 else None,
                )
                choice = found[queries] = layers.choice(problem, layer.attn_backend.get_name(), self._is_forced)
                choice.announce(largest)
                if choice.is_cold:
                    sample = rows.new_zeros((queries, *rows.shape[1:]))
                    table, lengths = batch.block_table[:1], batch.seq_lens.new_zeros(1)
                    choice.warm(largest, mla_decode, self._arguments(sample, cache, table, lengths))
            self.choices = {queries: choice for queries, choice in found.items() if choice.ever_wins(largest)}
        if not self.choices:
            layer.impl.forward_mqa = self._theirs

    def _arguments(self, rows: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> dict[str, Any]:
        layer = self._layer
        rows, scale = layers.widened(rows, layer, layer.impl.scale)
        return {
            "q": rows.unflatten(0, (len(lengths), -1)),
            "kv_cache": layers.typed(cache),
            "block_table": table,
            "seq_lens": lengths,
            "latent": layer.kv_lora_rank,
            "scale": scale,
            "kv_scale": layer._k_scale if cache.element_size() == 1 else None,
            "return_lse": layer.impl.need_to_return_lse_for_decode,
        }

    def __call__(self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        cache, batch = kv_c_and_k_pe_cache, attn_metadata.decode
        if not self._is_settled:
            self._settle(q, cache, batch)
        tokens, requests = len(q[0] if isinstance(q, tuple) else q), len(batch.seq_lens)
        # FlashAttention takes uneven queries too, and says the most. The others are given only even ones.
        queries = getattr(batch, "max_query_len", None) or tokens // max(1, requests)
        choice = self.choices.get(queries) if tokens == requests * queries else None
        if not (choice and choice.is_ours(requests) and (queries == 1 or attn_metadata.causal)):
            return self._theirs(q, cache, attn_metadata, layer)
        result = mla_decode(**self._arguments(joined(q), cache, batch.block_table, batch.seq_lens))
        return (result.flatten(0, 1), None) if isinstance(result, Tensor) else [each.flatten(0, 1) for each in result]


def build_layer(build: Callable[..., None], switch: Switch, layer: Any, *args: Any, **named: Any) -> None:
    build(layer, *args, **named)
    if layer.impl.is_sparse:
        return
    with or_else_theirs(_LAYER, "vLLM"):
        config, impl = get_current_vllm_config(), layer.impl
        require_none(
            {
                layers.NAMED: config.attention_config.backend or config.attention_config.backend_per_kind,
                "it has a window or sinks": layer.sliding_window or named.get("sinks") is not None,
                f"it is {layer.act_dtype}": layer.act_dtype not in HALVES,
                f"its cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype not in layers.CACHES,
                "its log-sum-exp is not a natural one": impl.need_to_return_lse_for_decode and not impl.lse_base_on_e,
            }
        )
        impl.forward_mqa = Steps(layer, config, "mla" in switch.forced)
