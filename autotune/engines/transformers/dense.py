"""Runs our paged kernels on transformers' dense cache, [batch, kv_heads, keys, width], with no copy.

Each token is a page of its own. The block table then skips any padding, and a cache that grows by a token at each
step is always the same problem, with the same compiled kernel.
"""

from typing import Any

import torch
from torch import Tensor

from autotune.attention.op import decode_attention, varlen_attention
from autotune.engines.transformers.masks import Keys


def _tokens_apart(cache: Tensor) -> int | None:
    """Returns the distance from one sequence to the next, if that is a whole number of tokens."""
    sequence, _, token, _ = cache.stride()
    if len(cache) == 1:
        return 0
    return sequence // token if token and sequence % token == 0 else None


def _pages(cache: Tensor, apart: int) -> Tensor:
    batch, heads, keys, width = cache.shape
    _, head, token, column = cache.stride()
    return cache.as_strided(((batch - 1) * apart + keys, 1, heads, width), (token, token, head, column))


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Keys, scale: float | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Goes from q of [batch, heads, queries, width] to [batch, queries, heads, value width]."""
    if torch.compiler.is_compiling():
        return _op(q, k, v, keys.positions, keys.lengths, keys.causal, keys.window, scale, softcap, sinks)
    batch, _, queries, _ = q.shape
    if (apart := _tokens_apart(k)) is None or apart != _tokens_apart(v):
        k, v = (cache.clone(memory_format=torch.contiguous_format) for cache in (k, v))
        apart = k.shape[1] * k.shape[2]
    if apart not in keys.tables:
        keys.tables[apart] = keys.positions
        if apart:
            keys.tables[apart] = keys.positions + torch.arange(0, batch * apart, apart, device=q.device)[:, None]
    table, k, v, q = keys.tables[apart], _pages(k, apart), _pages(v, apart), q.transpose(1, 2)
    shared: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks}
    if queries == 1:
        return decode_attention(q, k, v, table, keys.lengths, **shared)  # type: ignore[return-value]
    offsets = torch.arange(0, (batch + 1) * queries, queries, device=q.device)
    result = varlen_attention(
        q.flatten(0, 1),
        k,
        v,
        cu_seqlens_q=offsets,
        cu_seqlens_k=None,
        max_seqlen_q=queries,
        max_seqlen_k=table.shape[1],
        causal=keys.causal,
        window=keys.window,
        block_table=table,
        seq_lens=keys.lengths,
        **shared,
    )
    return result.unflatten(0, (batch, queries))  # type: ignore[union-attr]


# Opaque to torch.compile, which is free to change the strides that the pages are made from.
@torch.library.custom_op("autotune::dense_attention", mutates_args=())
def _op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    lengths: Tensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    return attend(q, k, v, Keys(positions, lengths, causal, window), scale, softcap, sinks)


@_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))
