"""Our sparse MLA beside vLLM's. Both read one cache and the indexer's choice, so each step can go to either."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

from autotune.attention.op import sparse_mla
from autotune.attention.problem import SparseMLAProblem
from autotune.engines.choosing import Choice, Switch
from autotune.engines.declining import or_else_theirs, require_none
from autotune.engines.vllm.plugin import layers
from autotune.engines.vllm.plugin.mla import Queries, joined
from autotune.runtime.checks import HALVES

PACKED = "fp8_ds_mla"
_LAYER = "A sparse MLA layer"


class Steps:
    """Stands in for one layer's `impl.forward_mqa`."""

    def __init__(self, layer: Any, config: Any, is_forced: bool) -> None:
        self._layer, self._config, self._is_forced = layer, config, is_forced
        self._theirs = layer.impl.forward_mqa
        self.choice: Choice | None = None
        self._is_settled = False

    def _settle(self, q: Queries, cache: Tensor, batch: Any) -> None:
        """At the first step, since only the cache tells the size of a page."""
        self._is_settled, layer, rows = True, self._layer, joined(q)
        with or_else_theirs(_LAYER, "vLLM"):
            problem = SparseMLAProblem(
                heads=rows.shape[1],
                latent=layer.kv_lora_rank,
                rope=layer.qk_rope_head_dim,
                topk=layer.impl.topk_indices_buffer.shape[1],
                page_size=cache.shape[1],
                dtype=HALVES[layer.act_dtype],
                kv_dtype="fp8" if layer.kv_cache_dtype == PACKED else None,
            )
            is_alike = cache.shape[2] * cache.element_size() == problem.key_bytes and rows.dtype == layer.act_dtype
            require_none({"its cache or its queries have a layout of their own": not is_alike})
            choice = layers.choice(problem, layer.attn_backend.get_name(), self._is_forced)
            choice.announce(largest := self._config.scheduler_config.max_num_batched_tokens)
            if choice.is_cold:
                indices = torch.full_like(self._indices(1, batch, is_shared=False), -1)
                choice.warm(largest, sparse_mla, self._arguments(rows[:1], cache, indices))
            self.choice = choice if choice.ever_wins(largest) else None
        if not self.choice:
            layer.impl.forward_mqa = self._theirs

    def _indices(self, tokens: int, batch: Any, is_shared: bool) -> Tensor:
        """The indexer gives places in a request, and these are places in the cache."""
        impl = self._layer.impl
        chosen = impl.topk_indices_buffer[:tokens]
        if is_shared:
            return impl._convert_logical_to_physical_topk(
                chosen, batch, block_stride_rows=None, return_valid_counts=True
            )[0]
        sizes = {"BLOCK_SIZE": batch.block_size, "NUM_TOPK_TOKENS": chosen.shape[1]}
        return triton_convert_req_index_to_global_index(
            batch.req_id_per_token[:tokens], batch.block_table, chosen, **sizes
        )

    def _arguments(self, rows: Tensor, cache: Tensor, indices: Tensor) -> dict[str, Any]:
        layer = self._layer
        cache = cache.view(torch.uint8) if cache.element_size() == 1 else cache
        return {
            "q": rows,
            "kv_cache": cache,
            "indices": indices,
            "latent": layer.kv_lora_rank,
            "scale": layer.impl.scale,
        }

    def __call__(self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        cache, batch, tokens = kv_c_and_k_pe_cache, attn_metadata, len(q[0] if isinstance(q, tuple) else q)
        if tokens and not self._is_settled:
            self._settle(q, cache, batch)
        if not (tokens and self.choice and self.choice.is_ours(tokens)):
            return self._theirs(q, cache, batch, layer)
        # Layers that share an indexer convert its choice once. They have one shape, so a step is ours in all or none.
        group = getattr(self._layer.impl, "index_group", None)
        is_shared = group is not None and group.num_layers > 1 and batch.num_decode_tokens >= tokens
        return sparse_mla(**self._arguments(joined(q), cache, self._indices(tokens, batch, is_shared))), None


def build_layer(build: Callable[..., None], switch: Switch, layer: Any, *args: Any, **named: Any) -> None:
    build(layer, *args, **named)
    if not layer.impl.is_sparse:
        return
    with or_else_theirs(_LAYER, "vLLM"):
        config, impl = get_current_vllm_config(), layer.impl
        parallel, kind = config.parallel_config, type(impl)
        require_none(
            {
                layers.NAMED: config.attention_config.backend or config.attention_config.backend_per_kind,
                f"the model gives it {kind.__name__}": not kind.__module__.startswith("vllm.v1.attention.backends"),
                "it has a window or sinks": layer.sliding_window or named.get("sinks") is not None,
                f"it is {layer.act_dtype}": layer.act_dtype not in HALVES,
                f"its cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype
                not in ("auto", "float16", "bfloat16", PACKED),
                "a part of its cache is on the host": config.attention_config.hisparse_config is not None,
                "its queries or its context are split over GPUs": getattr(impl, "use_shardq", False)
                or max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
            }
        )
        impl.forward_mqa = Steps(layer, config, "sparse-mla" in switch.forced)
