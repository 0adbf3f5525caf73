"""Our attention kernels as vLLM back ends. Metadata, cache writes and names are those of its Triton back ends."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.mla import triton_mla

from autotune.attention.op import decode_attention, mla_decode, varlen_attention
from autotune.attention.problem import MOST_QUERIES
from autotune.engines.declining import as_reason, say_once
from autotune.errors import InputError

_CACHES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]


def _typed(cache: Tensor) -> Tensor:
    """vLLM may hold an fp8 cache as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache


class Impl(triton_attn.TritonAttentionImpl):
    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self.supports_quant_query_input = False

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def _obstacle(self, batch: Any) -> str | None:
        if self.alibi_slopes is not None or self.chunk_lookback >= 0:
            return "it has ALiBi or chunks"
        if batch.causal is not True or batch.mm_prefix_range_tensor is not None or batch.rswa_prefix_lens is not None:
            return "its mask is not plainly causal"
        return None

    def _attend(self, layer: Any, query: Tensor, kv_cache: Tensor, batch: Any, output: Tensor) -> None:
        k, v = _typed(kv_cache).transpose(1, 2).split(self.head_size, dim=-1)
        q, out = query[: batch.num_actual_tokens], output[: batch.num_actual_tokens]
        shared = {
            "scale": self.scale,
            "softcap": self.logits_soft_cap or None,
            "sinks": self.sinks,
            "window": self.sliding_window[0] + 1 or None,
            **({"k_scale": layer._k_scale, "v_scale": layer._v_scale} if k.element_size() == 1 else {}),
        }
        even = len(batch.seq_lens), batch.max_query_len
        table = batch.block_table[: even[0]]
        if even[1] <= MOST_QUERIES and len(q) == even[0] * even[1]:
            decode_attention(q.unflatten(0, even), k, v, table, batch.seq_lens, out=out.unflatten(0, even), **shared)
        else:
            varlen_attention(
                q,
                k,
                v,
                cu_seqlens_q=batch.query_start_loc,
                cu_seqlens_k=None,
                max_seqlen_q=batch.max_query_len,
                max_seqlen_k=batch.max_seq_len,
                causal=True,
                block_table=table,
                seq_lens=batch.seq_lens,
                out=out,
                **shared,
            )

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
        if attn_metadata is not None:  # None while vLLM measures memory
            reason = self._obstacle(attn_metadata) if output_scale is None else "its output is quantised"
            try:
                if reason is None:
                    self._attend(layer, query, kv_cache, attn_metadata, output)
                    return output
            except InputError as error:
                reason = as_reason(error)
            say_once("An attention layer", "vLLM", reason)
        return super().forward(
            layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale
        )


class Builder(triton_attn.TritonAttentionMetadataBuilder):
    # The host chooses between two kernels by the queries' lengths, so a graph must keep them as they were captured.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH


class Backend(triton_attn.TritonAttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = _CACHES

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return bool(attn_type == AttentionType.DECODER)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False

    supports_mm_prefix = supports_rswa = supports_batch_invariance = supports_non_causal


class MLAImpl(triton_mla.TritonMLAImpl):
    """Prefill stays vLLM's."""

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        rows, batch = torch.cat(q, dim=-1) if isinstance(q, tuple) else q, attn_metadata.decode
        cache, requests = _typed(kv_c_and_k_pe_cache), len(batch.seq_lens)
        reason = "it has a window, or its queries are not causal"
        if requests and self.decode_sliding_window is None and (len(rows) == requests or attn_metadata.causal):
            try:
                out, lse = mla_decode(
                    rows.unflatten(0, (requests, -1)),
                    cache,
                    batch.block_table,
                    batch.seq_lens,
                    latent=self.kv_lora_rank,
                    scale=self.scale,
                    return_lse=True,
                    kv_scale=layer._k_scale if cache.element_size() == 1 else None,
                )
                return out.flatten(0, 1), lse.flatten(0, 1)
            except InputError as error:
                reason = as_reason(error)
        say_once("An MLA layer", "vLLM", reason)
        return super().forward_mqa(rows, kv_c_and_k_pe_cache, attn_metadata, layer)


class MLABackend(triton_mla.TritonMLABackend):
    @staticmethod
    def get_impl_cls() -> type[MLAImpl]:
        return MLAImpl

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False

    supports_batch_invariance = supports_sliding_window
