"""Our attention kernels beside vLLM's. They read the same cache and metadata, so each step can go to either."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from autotune import device as devices
from autotune.attention.op import decode_attention, varlen_attention
from autotune.attention.problem import MOST_QUERIES, DecodeProblem, VarlenProblem
from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.engines.vllm import registries
from autotune.engines.vllm.attention import SAME_LAYOUT, settings, usual_flash_attention
from autotune.problem import Problem
from autotune.runtime.warmup import warm_sizes

RAGGED = 0  # the key of the part for any mix of requests; those for decode steps have the queries of each request


class AttentionStep(NamedTuple):
    layer: Any
    query: Tensor
    kv_cache: Tensor
    batch: Any  # vLLM's metadata
    output: Tensor


def _require_plain(layer: Any, config: Any) -> None:
    settings.require_usual(layer, config)
    model = config.model_config
    has_chunks = getattr(layer.impl, "chunk_lookback", -1) >= 0
    require_none(
        {
            "it is no decoder's": layer.attn_type != "decoder",
            "its values are narrower than its keys": layer.head_size_v != layer.head_size,
            "it has ALiBi or chunks": getattr(layer.impl, "alibi_slopes", None) is not None or has_chunks,
            "its mask is not plainly causal": model.is_mm_prefix_lm or model.rswa_window is not None,
            "its context is split over GPUs": settings.splits_context(config),
            "its queries have a scale for each head": layer._q_scale.numel() > 1,
        }
    )


def parts_of(plugin: Plugin, layer: Any, config: Any, page_size: int, dtype: str, default: str) -> dict[int, Part]:
    """Returns each kind of batch that the switch covers, by its key. `dtype` is that of the queries."""
    _require_plain(layer, config)
    version = config.attention_config.flash_attn_version if default == "FLASH_ATTN" else None
    is_usual = version in (None, usual_flash_attention(devices.select())) or not plugin.switch.is_measured
    require_none({f"it runs FlashAttention {version}, which no comparison times here": not is_usual})
    limits = config.scheduler_config
    shape: dict[str, Any] = {
        "heads": layer.num_heads,
        "kv_heads": layer.num_kv_heads,
        "head_dim": layer.head_size,
        "page_size": page_size,
        "window": layer.sliding_window,
        "dtype": dtype,
        "kv_dtype": "fp8" if layer.kv_cache_dtype.startswith("fp8") else None,
    }
    kinds: dict[int, tuple[Problem, int]] = {
        RAGGED: (VarlenProblem(**shape, causal=True), limits.max_num_batched_tokens)
    }
    if settings.has_true_counts(config):
        for queries in settings.decode_queries(config):
            kinds[queries] = DecodeProblem(**shape, queries=queries), limits.max_num_seqs
    else:  # The ragged kernel reads the lengths on the device, but was not compared on decode steps.
        require_none({"its graphs may meet any mix of queries": "varlen" not in plugin.switch.forced})
    return {
        key: Part(plugin.choice(problem, default), largest)
        for key, (problem, largest) in kinds.items()
        if plugin.switch.covers(problem.op)
    }


class AttentionSteps(Steps[int, AttentionStep]):
    """Chooses by what the host knows when a graph is captured."""

    title = "An attention layer"

    def __init__(self, plugin: Plugin, config: Any, replaced: str | None = None) -> None:
        """`replaced` names vLLM's own back end, if the layer was built again on another."""
        super().__init__(plugin)
        self._config = config
        self._replaced = replaced
        self._graphed_queries: set[int] = set()  # the counts of queries that make an even batch a decode step

    def parts(self, step: AttentionStep) -> Mapping[int, Part]:
        default = self._replaced or step.layer.attn_backend.get_name()
        parts = parts_of(
            self.plugin, step.layer, self._config, step.kv_cache.shape[2], settings.query_type(step.query), default
        )
        if settings.has_true_counts(self._config):
            self._graphed_queries = settings.graphed_queries(self._config)
        return parts

    def key_if_ours(self, batch: Any) -> int | None:
        """`batch` is the step's metadata, or the common form that it is built from."""
        if not self.choices or batch.causal is not True:
            return None
        requests = len(batch.seq_lens)
        queries = batch.max_query_len
        choice = self.choices.get(RAGGED)
        if queries in self._graphed_queries and batch.num_actual_tokens == requests * queries:
            # Such a step may be captured, so nothing here may depend on the lengths, which change at each replay.
            if queries > MOST_QUERIES and choice and choice.is_forced:
                return RAGGED
            choice = self.choices.get(queries)
            return queries if choice and choice.is_ours(requests) else None
        kind = VarlenProblem.kind_of(requests, batch.num_actual_tokens, queries, batch.max_seq_len)
        return RAGGED if choice and choice.is_ours(queries, kind) else None

    def _call(
        self, key: int, step: AttentionStep, q: Tensor, requests: int
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Returns our operation for the first `requests` of the batch, with its named arguments."""
        layer, batch = step.layer, step.batch
        k, v = settings.typed(step.kv_cache).transpose(1, 2).split(layer.head_size, dim=-1)
        named = {
            "block_table": batch.block_table[:requests],
            "seq_lens": batch.seq_lens,
            "scale": layer.impl.scale,
            "q_scale": settings.query_scale(q, layer),
            "softcap": layer.impl.logits_soft_cap or None,
            "sinks": layer.impl.sinks,
            "window": layer.sliding_window,
        }
        if k.element_size() == 1:
            named |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        if key != RAGGED:
            return decode_attention, {"q": q.unflatten(0, (requests, key)), "k_cache": k, "v_cache": v, **named}
        named |= {"cu_seqlens_q": batch.query_start_loc[: requests + 1], "cu_seqlens_k": None}
        named |= {"max_seqlen_q": batch.max_query_len, "max_seqlen_k": batch.max_seq_len}
        return varlen_attention, {"q": q, "k": k, "v": v, "causal": True, **named}

    def warm_up(self, key: int, step: AttentionStep, sizes: Sequence[int]) -> None:
        query = step.query
        rows = query.new_empty_strided((key or 1, *query.shape[1:]), query.stride()).copy_(query[:1])
        operation, sample = self._call(key, step, rows, 1)
        blanks = {"seq_lens": step.batch.seq_lens.new_zeros(1), "out": step.output.new_empty(sample["q"].shape)}
        warm_sizes(operation, sizes, sample | blanks)

    def run(self, step: AttentionStep) -> Tensor | None:
        # Short prefills are bound by the CPU, so a step is not decided again in every layer. The first layer that
        # leaves it to vLLM notes that on the shared metadata, and layers with the same choices skip the lookup.
        batch = step.batch
        if getattr(batch, "autotune_declined_by", None) == self.choices:
            return None
        key = self.key_if_ours(batch)
        if key is None:
            batch.autotune_declined_by = self.choices
            return None
        tokens = batch.num_actual_tokens
        operation, named = self._call(key, step, step.query[:tokens], len(batch.seq_lens))
        operation(**named, out=step.output[:tokens].view(named["q"].shape))
        return step.output


class _Impl:
    """A mixin for the implementation of one of vLLM's attention back ends."""

    autotune_plugin: ClassVar[Plugin]

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self.autotune_steps = AttentionSteps(self.autotune_plugin, get_current_vllm_config_or_none())

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        steps = self.autotune_steps
        # There is no metadata while vLLM measures memory.
        if steps.is_on and attn_metadata is not None and output_scale is None:
            result = steps.serve(AttentionStep(layer, query, kv_cache, attn_metadata, output))
            if result is not None:
                return result
        theirs: Any = super()
        return theirs.forward(
            layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale
        )


def install(plugin: Plugin) -> None:
    registries.extend_backends(SAME_LAYOUT, "impl", _Impl, plugin)
