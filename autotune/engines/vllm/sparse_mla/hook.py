"""Our sparse MLA beside vLLM's. Both read one cache and the indexer's choice, so each step can go to either."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

from autotune.attention.op import sparse_mla
from autotune.attention.problem import SparseMLAProblem
from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.engines.vllm import registries
from autotune.engines.vllm.attention import settings
from autotune.engines.vllm.mla.impl import LatentImpl, LatentStep, require_full_attention
from autotune.runtime.checks import HALVES
from autotune.runtime.warmup import warm_sizes

BACKENDS = (
    "FLASHMLA_SPARSE",
    "FLASH_ATTN_MLA_SPARSE",
    "FLASH_ATTN_MLA_SPARSE_FA4",
    "FLASHINFER_MLA_SPARSE",
    "FLASHINFER_MLA_SPARSE_SM90",
    "FLASHINFER_MLA_SPARSE_SM120",
)
_PACKED = "fp8_ds_mla"


def _cache_rows(step: LatentStep, tokens: int, is_shared: bool) -> Tensor:
    """Turns the indexer's choice, which counts within a request, into rows of the cache."""
    impl, batch = step.layer.impl, step.metadata
    chosen = impl.topk_indices_buffer[:tokens]
    if is_shared:
        rows, _ = impl._convert_logical_to_physical_topk(
            chosen, batch, block_stride_rows=None, return_valid_counts=True
        )
        return rows
    sizes = {"BLOCK_SIZE": batch.block_size, "NUM_TOPK_TOKENS": chosen.shape[1]}
    return triton_convert_req_index_to_global_index(batch.req_id_per_token[:tokens], batch.block_table, chosen, **sizes)


def _arguments(step: LatentStep, queries: Tensor, indices: Tensor) -> dict[str, Any]:
    return {
        "q": queries,
        "kv_cache": step.cache.view(torch.uint8) if step.cache.element_size() == 1 else step.cache,
        "indices": indices,
        "latent": step.layer.kv_lora_rank,
        "scale": step.layer.impl.scale,
    }


def _shards_queries(step: LatentStep) -> bool:
    """Under tensor parallelism, vLLM gives each GPU all heads of a part of a long prompt. It calls that ShardQ."""
    heads = step.query_parts()[0].shape[1]
    return heads != step.layer.num_heads or getattr(step.metadata, "shardq", None) is not None


class SparseSteps(Steps[None, LatentStep]):
    title = "A sparse MLA layer"

    def __init__(self, plugin: Plugin, config: Any) -> None:
        super().__init__(plugin)
        self._config = config

    def parts(self, step: LatentStep) -> Mapping[None, Part]:
        layer, config = step.layer, self._config
        settings.require_usual(layer, config, ("auto", "float16", "bfloat16", _PACKED))
        require_full_attention(layer)
        queries = step.whole_queries()
        problem = SparseMLAProblem(
            heads=layer.num_heads,
            latent=layer.kv_lora_rank,
            rope=layer.qk_rope_head_dim,
            topk=layer.impl.topk_indices_buffer.shape[1],
            page_size=step.cache.shape[1],
            dtype=HALVES[layer.act_dtype],
            kv_dtype="fp8" if layer.kv_cache_dtype == _PACKED else None,
        )
        has_our_rows = step.cache.shape[2] * step.cache.element_size() == problem.key_bytes
        require_none(
            {
                "a part of its cache is on the host": config.attention_config.hisparse_config is not None,
                "its context is split over GPUs": settings.splits_context(config),
                "its cache or its queries have a layout of their own": not has_our_rows
                or queries.dtype != layer.act_dtype,
            }
        )
        choice = self.plugin.choice(problem, layer.attn_backend.get_name())
        return {None: Part(choice, config.scheduler_config.max_num_batched_tokens)}

    def warm_up(self, key: None, step: LatentStep, sizes: Sequence[int]) -> None:
        no_keys = torch.full_like(_cache_rows(step, 1, is_shared=False), -1)
        warm_sizes(sparse_mla, sizes, _arguments(step, step.whole_queries()[:1, : step.layer.num_heads], no_keys))

    def run(self, step: LatentStep) -> tuple[Tensor, None] | None:
        if _shards_queries(step) or not self.choices[None].is_ours(step.tokens):
            return None
        # Layers that share an indexer convert its choice once. They have one shape, so a step is ours in all or none.
        group = getattr(step.layer.impl, "index_group", None)
        is_shared = group is not None and group.num_layers > 1 and step.metadata.num_decode_tokens >= step.tokens
        indices = _cache_rows(step, step.tokens, is_shared)
        return sparse_mla(**_arguments(step, step.whole_queries(), indices)), None  # type: ignore[return-value]


class _Impl(LatentImpl):
    steps_class = SparseSteps


def install(plugin: Plugin) -> None:
    registries.extend_backends(BACKENDS, "impl", _Impl, plugin)
