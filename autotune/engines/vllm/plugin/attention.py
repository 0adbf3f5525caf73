"""Our attention kernels beside vLLM's. They read the same cache and metadata, so each step can go to either."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from autotune.attention.op import decode_attention, varlen_attention
from autotune.attention.problem import DecodeProblem, VarlenProblem
from autotune.engines.choosing import Choice, Switch, takes_layer
from autotune.engines.declining import or_else_theirs, require_none
from autotune.engines.vllm.plugin import layers
from autotune.runtime.checks import HALVES

ALTERNATING = {"FLASH_ATTN": "FlashAttentionImpl", "TRITON_ATTN": "TritonAttentionImpl"}
_LAYER = "An attention layer"
_RAGGED = 0  # in place of the queries that each request has


class Steps:
    """Stands in for one layer's `impl.forward`. It chooses by what the host knows when a graph is captured."""

    def __init__(self, layer: Any, config: Any, switch: Switch, default: str) -> None:
        self._layer, self._config, self._switch, self._default = layer, config, switch, default
        self._theirs = layer.impl.forward
        self.choices: dict[int, Choice] = {}  # by the queries of each request
        self._even: set[int] = set()  # the counts of queries that make a decode step
        self._is_settled = False

    def parts(self, page_size: int) -> dict[int, tuple[Choice, int]]:
        """Each kind of batch that the switch covers, with its choice and its largest size."""
        layer, limits, switch = self._layer, self._config.scheduler_config, self._switch
        shape: dict[str, Any] = {
            "heads": layer.num_heads,
            "kv_heads": layer.num_kv_heads,
            "head_dim": layer.head_size,
            "page_size": page_size,
            "window": layer.sliding_window,
            "dtype": HALVES[layer.act_dtype],
            "kv_dtype": "fp8" if layer.kv_cache_dtype.startswith("fp8") else None,
        }
        kinds: dict[int, Any] = {_RAGGED: (VarlenProblem(**shape, causal=True), limits.max_num_batched_tokens)}
        if layers.has_true_counts(self._config):
            for queries in layers.decode_queries(self._config):
                kinds[queries] = DecodeProblem(**shape, queries=queries), limits.max_num_seqs
        else:  # the ragged kernel reads the lengths on the device, but was not compared on decode steps
            require_none({"its graphs may meet any mix of queries": "varlen" not in switch.forced})
        self._even = set(kinds)
        return {
            queries: (layers.choice(problem, self._default, problem.op in switch.forced), largest)
            for queries, (problem, largest) in kinds.items()
            if switch.covers(problem.op)
        }

    def _settle(self, query: Tensor, kv_cache: Tensor, batch: Any) -> None:
        """At the first step, since only the cache tells the size of a page."""
        self._is_settled = True
        with or_else_theirs(_LAYER, "vLLM"):
            require_none({"its queries have a scale for each head": self._layer._q_scale.numel() > 1})
            parts = self.parts(kv_cache.shape[2])
            for queries, (choice, largest) in parts.items():
                choice.announce(largest)
                if choice.is_cold:
                    rows = query.new_empty_strided((queries or 1, *query.shape[1:]), query.stride()).copy_(query[:1])
                    operation, sample = self._call(queries, rows, kv_cache, batch, 1)
                    choice.warm(largest, operation, {**sample, "seq_lens": batch.seq_lens.new_zeros(1)})
            self.choices = {kind: choice for kind, (choice, largest) in parts.items() if choice.ever_wins(largest)}
        if not self.choices:
            self._layer.impl.forward = self._theirs

    def kind_if_ours(self, batch: Any) -> int | None:
        """`batch` is the step's metadata, or the common form that it is built from."""
        if not self.choices or batch.causal is not True:
            return None
        requests, queries = len(batch.seq_lens), batch.max_query_len
        kind = queries if queries in self._even and batch.num_actual_tokens == requests * queries else _RAGGED
        choice = self.choices.get(kind)
        told = None if kind else VarlenProblem.kind_of(requests, batch.num_actual_tokens, queries, batch.max_seq_len)
        return kind if choice and choice.is_ours(requests if kind else queries, told) else None

    def _call(
        self, queries: int, q: Tensor, kv_cache: Tensor, batch: Any, requests: int
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        layer, impl = self._layer, self._layer.impl
        k, v = layers.typed(kv_cache).transpose(1, 2).split(layer.head_size, dim=-1)
        q, scale = layers.widened(q, layer, impl.scale)
        shared = {
            "block_table": batch.block_table[:requests],
            "seq_lens": batch.seq_lens,
            "scale": scale,
            "softcap": impl.logits_soft_cap or None,
            "sinks": impl.sinks,
            "window": layer.sliding_window,
            **({"k_scale": layer._k_scale, "v_scale": layer._v_scale} if k.element_size() == 1 else {}),
        }
        if queries:
            return decode_attention, {"q": q.unflatten(0, (requests, queries)), "k_cache": k, "v_cache": v, **shared}
        offsets = {"cu_seqlens_q": batch.query_start_loc[: requests + 1], "cu_seqlens_k": None}
        longest = {"max_seqlen_q": batch.max_query_len, "max_seqlen_k": batch.max_seq_len}
        return varlen_attention, {"q": q, "k": k, "v": v, "causal": True, **offsets, **longest, **shared}

    def __call__(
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
        batch = attn_metadata  # None while vLLM measures memory
        if batch is not None and output_scale is None:
            if not self._is_settled:
                self._settle(query, kv_cache, batch)
            # The host sets the pace of a short prompt, so one layer declines a step for all that have its choices.
            if getattr(batch, "autotune_declined_by", None) != self.choices:
                if (queries := self.kind_if_ours(batch)) is not None:
                    tokens = batch.num_actual_tokens
                    operation, call = self._call(queries, query[:tokens], kv_cache, batch, len(batch.seq_lens))
                    operation(**call, out=output[:tokens].view(call["q"].shape))
                    return output
                batch.autotune_declined_by = self.choices
        return self._theirs(layer, query, key, value, kv_cache, batch, output, output_scale, output_block_scale)


def _require_plain(layer: Any, config: Any, given: dict[str, Any]) -> None:
    model, parallel = config.model_config, config.parallel_config
    require_none(
        {
            layers.NAMED: config.attention_config.backend or config.attention_config.backend_per_kind,
            "it is no decoder's": layer.attn_type != "decoder",
            f"it is {layer.act_dtype}": layer.act_dtype not in HALVES,
            f"its cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype not in layers.CACHES,
            "its values are narrower than its keys": layer.head_size_v != layer.head_size,
            "it has ALiBi or chunks": given.get("alibi_slopes") is not None or given.get("chunk_lookback", -1) >= 0,
            "its mask is not plainly causal": model.is_mm_prefix_lm or model.rswa_window is not None,
            "its context is split over GPUs": max(
                parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
            )
            > 1,
        }
    )


def build_layer(build: Callable[..., None], switch: Switch, layer: Any, *args: Any, **named: Any) -> None:
    build(layer, *args, **named)
    with or_else_theirs(_LAYER, "vLLM"):
        config, default = get_current_vllm_config(), layer.attn_backend.get_name()
        given = signature(build).bind(layer, *args, **named).arguments
        _require_plain(layer, config, {**given, **given.get("extra_impl_args", {})})
        if ALTERNATING.get(default) != type(layer.impl).__name__:
            require_none({f"the model gives it {type(layer.impl).__name__}": given.get("attn_backend")})
            if not _takes_whole(layer, config, switch, default):
                return
            del config.compilation_config.static_forward_context[layer.layer_name]
            build(layer, *args, **{**named, "attn_backend": TritonAttentionBackend})
            layers.compile_apart()
            switch = Switch(forced=frozenset(("decode", "varlen")))
        layer.impl.forward = Steps(layer, config, switch, default)


def _takes_whole(layer: Any, config: Any, switch: Switch, default: str) -> bool:
    """From a back end whose metadata we cannot read. The layer then gets vLLM's Triton one, with ours for all steps."""
    if {"decode", "varlen"} <= switch.forced:
        return True
    apart = f"{default} cannot share a layer with us"
    require_none(
        {
            f"{apart}, and only a part of it was asked for": not switch.is_measured,
            f"{apart}, and a hybrid model's pages are sized only later": config.model_config.is_hybrid,
        }
    )
    steps = Steps(layer, config, Switch(is_measured=True), default)
    return takes_layer(list(steps.parts(config.cache_config.block_size).values()))


def build_metadata(
    build: Callable[..., Any], builder: Any, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
) -> Any:
    """Before each step, FlashAttention plans its work in launches of its own. A step of ours is spared them."""
    steps = builder.compilation_config.static_forward_context[builder.layer_names[0]].impl.forward
    is_ours = isinstance(steps, Steps) and steps.kind_if_ours(common_attn_metadata) is not None
    return build(builder, common_prefix_len, common_attn_metadata, fast_build or is_ours)
