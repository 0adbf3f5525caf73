"""Our MLA decode beside vLLM's. Its dense back ends all share one cache and one block table."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from autotune.attention.op import mla_decode
from autotune.attention.problem import MLAProblem
from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.engines.vllm import registries
from autotune.engines.vllm.attention import settings
from autotune.engines.vllm.mla.impl import LatentImpl, LatentStep, require_full_attention
from autotune.runtime.warmup import resized, warm_sizes

BACKENDS = ("FLASH_ATTN_MLA", "FLASHMLA", "TRITON_MLA", "CUTLASS_MLA", "FLASHINFER_MLA", "TOKENSPEED_MLA")


class MLASteps(Steps[int, LatentStep]):
    """A part's key is the number of queries that each request has."""

    title = "An MLA layer"

    def __init__(self, plugin: Plugin, config: Any) -> None:
        super().__init__(plugin)
        self._config = config

    def parts(self, step: LatentStep) -> Mapping[int, Part]:
        layer, impl = step.layer, step.layer.impl
        settings.require_usual(layer, self._config)
        require_full_attention(layer)
        require_none(
            {
                "its log-sum-exp is not a natural one": impl.need_to_return_lse_for_decode and not impl.lse_base_on_e,
                "its graphs may meet any mix of queries": not settings.has_true_counts(self._config),
            }
        )
        parts = {}
        # With its context split over GPUs, a GPU has all heads, and only some of the keys before a further query.
        for queries in settings.decode_queries(self._config) if impl.dcp_world_size == 1 else [1]:
            problem = MLAProblem(
                heads=step.query_parts()[0].shape[1],
                latent=layer.kv_lora_rank,
                rope=layer.qk_rope_head_dim,
                page_size=step.cache.shape[1],
                queries=queries,
                dtype=settings.query_type(step.query_parts()[0]),
                kv_dtype="fp8" if step.cache.element_size() == 1 else None,
            )
            choice = self.plugin.choice(problem, layer.attn_backend.get_name())
            parts[queries] = Part(choice, self._config.scheduler_config.max_num_seqs)
        return parts

    def _arguments(self, step: LatentStep, parts: Sequence[Tensor], table: Tensor, lengths: Tensor) -> dict[str, Any]:
        """`parts` are the whole queries, or the latent and the rotary ones."""
        layer = step.layer
        q = parts[0].unflatten(0, (len(lengths), -1))
        return {
            "q": q,
            "q_rope": parts[1].unflatten(0, (len(lengths), -1)) if len(parts) > 1 else None,
            "kv_cache": settings.typed(step.cache),
            "block_table": table,
            "seq_lens": lengths,
            "latent": layer.kv_lora_rank,
            "scale": layer.impl.scale,
            "q_scale": settings.query_scale(q, layer),
            "out": q.new_empty((*q.shape[:-1], layer.kv_lora_rank), dtype=layer.act_dtype),
            "kv_scale": layer._k_scale if step.cache.element_size() == 1 else None,
            "return_lse": layer.impl.need_to_return_lse_for_decode,
        }

    def warm_up(self, key: int, step: LatentStep, sizes: Sequence[int]) -> None:
        batch = step.metadata.decode
        rows = [resized(each, key) for each in step.query_parts()]
        warm_sizes(mla_decode, sizes, self._arguments(step, rows, batch.block_table[:1], batch.seq_lens.new_zeros(1)))

    def run(self, step: LatentStep) -> tuple[Tensor, Tensor | None] | None:
        batch = step.metadata.decode
        requests = len(batch.seq_lens)
        # FlashAttention takes uneven queries too, and says the most. The other back ends are given only even ones.
        queries = getattr(batch, "max_query_len", None) or step.tokens // max(1, requests)
        choice = self.choices.get(queries) if step.tokens == requests * queries else None
        if not (choice and choice.is_ours(requests) and (queries == 1 or step.metadata.causal)):
            return None
        result = mla_decode(**self._arguments(step, step.query_parts(), batch.block_table, batch.seq_lens))
        if isinstance(result, Tensor):
            return result.flatten(0, 1), None
        return result[0].flatten(0, 1), result[1].flatten(0, 1)


class _Impl(LatentImpl):
    steps_class = MLASteps


def install(plugin: Plugin) -> None:
    registries.extend_backends(BACKENDS, "impl", _Impl, plugin)
