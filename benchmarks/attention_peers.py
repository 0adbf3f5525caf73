"""The peers of our attention kernels. vLLM's are launched as its back ends launch them under a CUDA graph."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.ops import flashmla
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from autotune.attention.inputs import CAPACITY, Batch
from autotune.attention.kernels.launch import AttentionArguments, result_type
from autotune.attention.problem import Heads
from autotune.problem import cdiv, ceil_power_of_two

Peer = Callable[[AttentionArguments], Tensor]

# vLLM 0.35's own numbers, for a longest length of CAPACITY on a GPU of 132 processors.
FA3_SPLITS = 32
TRITON_SPLITS = 256
UNIFIED_SEGMENTS = 16
UNIFIED_SPLITS_BELOW = 128  # requests x KV heads


@cache
def _one() -> Tensor:
    return torch.ones((), device="cuda")


def _options(heads: Heads, args: AttentionArguments, requests: int) -> dict[str, Any]:
    """Returns what FlashAttention-3 and vLLM's Triton kernel name alike."""
    scales = {"q_descale": args.q_scale, "k_descale": args.k_scale, "v_descale": args.v_scale}
    by_request = {name: None if scale is None else scale.expand(requests, -1) for name, scale in scales.items()}
    return {**by_request, "softcap": args.softcap or 0.0, "window_size": _window(heads), "softmax_scale": args.scale}


def _window(heads: Heads) -> tuple[int, int]:
    return (heads.window - 1, 0 if heads.causal else heads.window - 1) if heads.window else (-1, -1)


def _offsets_and_lengths(heads: Heads, batch: Batch) -> list[Tensor]:
    offsets = [0, *accumulate(batch.queries or [heads.queries] * len(batch.keys))]
    return [torch.tensor(each, dtype=torch.int32, device="cuda") for each in (offsets, batch.keys)]


def paged_fa3(heads: Heads, batch: Batch, sample: AttentionArguments, longest: int | None = None) -> Peer:
    """For batches with the sample's lengths. Its schedule is made once a step, so it is not timed."""
    queries, longest = batch.queries or [heads.queries] * len(batch.keys), longest or max(batch.keys)
    offsets, lengths = _offsets_and_lengths(heads, batch)
    latent, columns = heads.value_dim if heads.values_in_keys else 0, cdiv(longest, heads.page_size)
    shared = {
        "max_seqlen_q": max(queries),
        "max_seqlen_k": longest,
        "cu_seqlens_q": offsets,
        "causal": True,
        "num_splits": 0 if batch.queries else FA3_SPLITS,  # it chooses for itself, except in a graph
    }
    schedule = get_scheduler_metadata(
        batch_size=len(queries),
        num_heads_q=sample.q.shape[-2],
        num_heads_kv=heads.kv_heads,
        headdim=heads.key_dim - latent,
        cache_seqlens=lengths,
        headdim_v=heads.value_dim,
        page_size=heads.page_size,
        qkv_dtype=sample.q.dtype,
        window_size=_window(heads),
        has_softcap=sample.softcap is not None,
        **shared,
    )

    def fa3(args: AttentionArguments) -> Tensor:
        q = args.q.flatten(0, -3)
        return flash_attn_varlen_func(
            q=q[..., latent:],
            k=args.k[..., latent:],
            v=args.v,
            seqused_k=lengths,
            q_v=q[..., :latent] if latent else None,
            s_aux=args.sinks,
            **_options(heads, args, len(queries)),
            block_table=args.block_table[:, :columns],
            scheduler_metadata=schedule,
            fa_version=3,
            **shared,
        )

    return fa3


def paged_flashmla() -> Peer:
    """Its first call makes the schedule that later ones use."""
    schedule = flashmla.get_mla_metadata()[0]
    return lambda args: flashmla.flash_mla_with_kvcache(
        args.q,
        args.k,
        args.block_table,
        args.seq_lens,
        args.v.shape[-1],
        schedule,
        softmax_scale=args.scale,
        causal=True,
    )[0]


def paged_flashmla_fp8(sample: AttentionArguments) -> Peer:
    schedule = flashmla.get_mla_metadata_dense_fp8(sample.seq_lens, sample.q.shape[1:3].numel(), 1)
    return lambda args: flashmla.flash_mla_with_kvcache_fp8(
        args.q, args.k, args.block_table, args.seq_lens, args.v.shape[-1], *schedule, args.scale, True,
        args.q_scale, args.k_scale,
    )[0]  # fmt: skip


def paged_unified(heads: Heads, batch: Batch) -> Peer:
    """This is vLLM's Triton kernel. It takes one scale for all heads."""
    (offsets, lengths), requests = _offsets_and_lengths(heads, batch), len(batch.keys)
    shape = UNIFIED_SPLITS_BELOW // heads.kv_heads, heads.kv_heads * heads.group, UNIFIED_SEGMENTS
    scratch = [torch.empty((*shape, *last), device="cuda") for last in ([ceil_power_of_two(heads.value_dim)], [], [])]

    def unified(args: AttentionArguments) -> Tensor:
        q = args.q.flatten(0, -3)
        out = torch.empty_like(q, dtype=result_type(q))
        unified_attention(
            q, args.k, args.v, out, offsets, max(batch.queries or [heads.queries]), lengths, CAPACITY,
            causal=True, block_table=args.block_table, sinks=args.sinks, **_options(heads, args, requests),
            seq_threshold_3D=shape[0], num_par_softmax_segments=UNIFIED_SEGMENTS,
            softmax_segm_output=scratch[0], softmax_segm_max=scratch[1], softmax_segm_expsum=scratch[2],
            kv_quant_mode=KVQuantMode.NONE if args.k_scale is None else KVQuantMode.FP8_PER_TENSOR,
        )  # fmt: skip
        return out

    return unified


def sparse_flashmla(args: AttentionArguments) -> Tensor:
    return flashmla.flash_mla_sparse_fwd(args.q[:, 0], args.k.flatten(0, 1), args.block_table[:, None], args.scale)[0]


def decode_peers(heads: Heads, sample: AttentionArguments) -> dict[str, Peer]:
    batch, _, query_heads, _ = sample.q.shape
    lengths = Batch(sample.seq_lens.tolist())
    fa3 = paged_fa3(heads, lengths, sample, CAPACITY)

    def scratch(*shape: int) -> Tensor:
        return torch.empty((batch, query_heads, *shape), device="cuda")

    def split_kv(args: AttentionArguments) -> Tensor:
        out, lse = args.q.new_empty((batch, query_heads, heads.value_dim)), args.q.new_empty((batch, query_heads))
        decode_attention_fwd(
            args.q[:, 0], args.k, args.v, out, lse, args.block_table, args.seq_lens,
            scratch(TRITON_SPLITS, heads.value_dim + 1), TRITON_SPLITS, args.scale, heads.page_size,
            k_scale=_one(), v_scale=_one(), is_mla=heads.values_in_keys,
        )  # fmt: skip
        return out

    return {"fa3": fa3, "split_kv": split_kv} | (
        {} if heads.values_in_keys else {"unified": paged_unified(heads, lengths)}
    )


def varlen_peers(heads: Heads, longest: int) -> dict[str, Peer]:
    def fa2(args: AttentionArguments) -> Tensor:
        """What torch.nn.attention.varlen calls, unless it picks cuDNN."""
        return torch.ops.aten._flash_attention_forward(
            args.q, args.k[0], args.v[0], args.cu_seqlens_q, args.cu_seqlens_k, longest, longest,
            0.0, heads.causal, False, scale=args.scale,
        )[0]  # fmt: skip

    def fa3(args: AttentionArguments) -> Tensor:
        return flash_attn_varlen_func(
            q=args.q,
            k=args.k[0],
            v=args.v[0],
            max_seqlen_q=longest,
            cu_seqlens_q=args.cu_seqlens_q,
            max_seqlen_k=longest,
            cu_seqlens_k=args.cu_seqlens_k,
            s_aux=args.sinks,
            **_options(heads, args, len(args.cu_seqlens_q) - 1),
            causal=heads.causal,
            fa_version=3,
        )

    return {"fa2": fa2, "fa3": fa3}
