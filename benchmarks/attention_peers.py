"""The peers of our attention kernels. vLLM's are launched as its back ends launch them under a CUDA graph."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor
from vllm.v1.attention.ops import flashmla
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from autotune.attention.inputs import CAPACITY, Batch
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import Heads
from autotune.problem import cdiv

Peer = Callable[[AttentionArguments], Tensor]

# vLLM 0.35's own numbers, for a longest length of CAPACITY on a GPU of 132 processors.
FA3_SPLITS = 32
TRITON_SPLITS = 256
UNIFIED_SEGMENTS = 16
UNIFIED_SPLITS_BELOW = 128  # requests x KV heads


@cache
def _one() -> Tensor:
    return torch.ones((), device="cuda")


def paged_fa3(heads: Heads, batch: Batch, sample: AttentionArguments, longest: int | None = None) -> Peer:
    """For batches with the sample's lengths. Its schedule is made once a step, so it is not timed."""
    queries, longest = batch.queries or [heads.queries] * len(batch.keys), longest or max(batch.keys)
    offsets, lengths = (
        torch.tensor(each, dtype=torch.int32, device="cuda") for each in ([0, *accumulate(queries)], batch.keys)
    )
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
            softmax_scale=args.scale,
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


def sparse_flashmla(args: AttentionArguments) -> Tensor:
    return flashmla.flash_mla_sparse_fwd(args.q[:, 0], args.k.flatten(0, 1), args.block_table[:, None], args.scale)[0]


def decode_peers(heads: Heads, sample: AttentionArguments) -> dict[str, Peer]:
    batch, _, query_heads, _ = sample.q.shape
    offsets = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    fa3 = paged_fa3(heads, Batch(sample.seq_lens.tolist()), sample, CAPACITY)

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

    def unified(args: AttentionArguments) -> Tensor:
        out = torch.empty_like(args.q[:, 0])
        unified_attention(
            args.q[:, 0], args.k, args.v, out, offsets, 1, args.seq_lens, CAPACITY, args.scale, True, (-1, -1),
            args.block_table, 0, None, None, None, UNIFIED_SPLITS_BELOW // heads.kv_heads, UNIFIED_SEGMENTS,
            scratch(UNIFIED_SEGMENTS, heads.value_dim), scratch(UNIFIED_SEGMENTS), scratch(UNIFIED_SEGMENTS),
        )  # fmt: skip
        return out

    return {"fa3": fa3, "split_kv": split_kv} | ({} if heads.values_in_keys else {"unified": unified})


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
            softmax_scale=args.scale,
            causal=heads.causal,
            fa_version=3,
        )

    return {"fa2": fa2, "fa3": fa3}
