"""`autotune.decode_attention`, `autotune.mla_decode`, `autotune.sparse_mla` and `autotune.varlen_attention`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autotune.attention.checks import Call, describe
from autotune.attention.kernels.launch import launch, result_type
from autotune.attention.problem import LONG_HISTORY, DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem
from autotune.errors import InputError
from autotune.problem import Config
from autotune.runtime import calling, serving
from autotune.runtime.checks import FP8, HALVES, may_overlap
from autotune.runtime.warmup import resized, warmable

Scale = Tensor | float | None
Result = Tensor | tuple[Tensor, Tensor]
_BY_REQUEST = ("q", "block_table", "seq_lens", "seq_starts", "out")


@warmable(DecodeProblem, *_BY_REQUEST)
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    seq_starts: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Result:
    """Computes the attention of each request's newest tokens over its paged cache, which already holds them.

    Args:
        q: [batch, heads, head_dim], or [batch, queries, heads, head_dim] for up to 8 causal queries; bf16 or fp16.
            Over an fp8 cache it may be fp8 too. The result then has the type of `out`, or else bf16.
        k_cache: [pages, page_size, kv_heads, head_dim], with any strides; of q's dtype, or fp8.
        v_cache: [pages, page_size, kv_heads, value_dim].
        block_table: [batch, most pages]. Entries that no query sees are never used, and may be -1.
        seq_lens: [batch]. A request of length 0 gives zeros.
        scale: Of the scores; by default `head_dim ** -0.5`.
        window: How many keys a query sees, counting its own.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: [heads]: a score for each head that takes part in the softmax, and has no value.
        seq_starts: [batch]: keys before this position are left padding.
        q_scale, k_scale, v_scale: What fp8 queries, keys and values are multiplied by:
            a number, or a tensor of 1 or `kv_heads`.
        return_lse: Also return the log-sum-exp of the scores and the sink, in float32; -inf where there are none.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the result. It may overlap an input, at the cost of a copy.

    Returns:
        q's shape with `value_dim` last, and with `return_lse` also q's shape without its last dimension.
    """
    call = Call(
        q,
        k_cache,
        v_cache,
        op="decode",
        block_table=block_table,
        seq_lens=seq_lens,
        seq_starts=seq_starts,
        sinks=sinks,
        **_scales(q_scale, k_scale, v_scale),
        scale=scale,
        softcap=softcap,
        window=window,
        return_lse=return_lse,
    )
    return _dispatch(call, config, out)


def _latent_cache(kv_cache: Tensor, latent: int) -> tuple[Tensor, Tensor]:
    """Returns the cache as keys and values of one head."""
    if not isinstance(kv_cache, Tensor) or kv_cache.ndim != 3:
        raise InputError("kv_cache must be a tensor of shape [pages, page_size, latent + rope].")
    if not isinstance(latent, int) or not 0 < latent <= kv_cache.shape[2]:
        raise InputError(f"latent is {latent!r}. It must be from 1 to kv_cache's width, {kv_cache.shape[2]}.")
    keys = kv_cache.unsqueeze(2)
    return keys, keys[..., :latent]


@warmable(MLAProblem, *_BY_REQUEST, "q_rope")
def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    latent: int,
    scale: float,
    q_rope: Tensor | None = None,
    q_scale: Scale = None,
    kv_scale: Scale = None,
    seq_starts: Tensor | None = None,
    return_lse: bool = False,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Result:
    """Decode with multi-head latent attention. Other arguments are as in `decode_attention`.

    Args:
        q: [batch, heads, latent + rope], or [batch, queries, heads, latent + rope].
        kv_cache: [pages, page_size, latent + rope]. A row is a key, and its first `latent` columns are the value.
        q_rope: The queries' last `rope` columns, if they lie apart. Then q has only the first `latent`.

    Returns:
        q's shape with `latent` last.
    """
    k, v = _latent_cache(kv_cache, latent)
    call = Call(
        q,
        k,
        v,
        op="mla",
        block_table=block_table,
        seq_lens=seq_lens,
        seq_starts=seq_starts,
        **_scales(q_scale, kv_scale, kv_scale),
        scale=scale,
        q_rope=q_rope,
        return_lse=return_lse,
    )
    return _dispatch(call, config, out)


@warmable(SparseMLAProblem, "q", "indices", "out")
def sparse_mla(
    q: Tensor,
    kv_cache: Tensor,
    indices: Tensor,
    *,
    latent: int,
    scale: float,
    return_lse: bool = False,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Result:
    """MLA in which each token sees the keys that an indexer chose for it. Other arguments are as in `mla_decode`.

    Args:
        q: [tokens, heads, latent + rope], of decode steps and prompts alike.
        kv_cache: [pages, page_size, latent + rope]; or uint8 [pages, page_size, 656], vLLM's packed fp8.
        indices: [tokens, topk]: `page * page_size + offset`, or -1 for none, anywhere in a row. A row of none gives
            zeros.

    Returns:
        [tokens, heads, latent], and with `return_lse` also [tokens, heads].
    """
    k, v = _latent_cache(kv_cache, latent)
    call = Call(q, k, v, op="sparse-mla", block_table=indices, scale=scale, return_lse=return_lse)
    return _dispatch(call, config, out)


def _samples_of_each_kind(sample: Mapping[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """Two of the sample's tokens, in sequences that have no keys."""
    for starts, history in (([0, 2], 0), ([0, 2], LONG_HISTORY * size), ([0, 1, 2], 0)):
        offsets, sequences = sample["cu_seqlens_q"].new_tensor(starts), len(starts) - 1
        changes = {"cu_seqlens_q": offsets, "max_seqlen_q": size, "max_seqlen_k": history}
        for name, rows in (("q", 2), ("out", 2), ("block_table", sequences)):
            changes[name] = None if sample.get(name) is None else resized(sample[name], rows)
        for name, rows in (("seq_lens", sequences), ("cu_seqlens_k", sequences + 1)):
            changes[name] = None if sample.get(name) is None else sample[name].new_zeros(rows)
        yield changes


@warmable(VarlenProblem, samples=_samples_of_each_kind)
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    seq_lens: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Result:
    """Computes attention within each sequence of a ragged batch. Other arguments are as in `decode_attention`.

    Args:
        q: [tokens, heads, head_dim], with any token and head strides.
        k, v: [keys, kv_heads, width]; with `block_table`, the paged caches.
        cu_seqlens_q, cu_seqlens_k: [sequences + 1], from 0: where each sequence starts, and the last one ends.
            Sequences may be empty. Tokens after the last come out as zeros.
        max_seqlen_q, max_seqlen_k: The most queries, and keys, of a sequence. They choose the config, and cannot make
            the result wrong: lengths are read on the device.
        causal: A query sees no later key. A sequence's last query stands at its last key.
        window: A query sees keys less than this far away.
        seq_lens: [sequences]: with `block_table`, the keys' lengths, in place of `cu_seqlens_k`.

    Returns:
        [tokens, heads, value_dim], and with `return_lse` also [tokens, heads].
    """
    call = Call(
        q,
        k,
        v,
        op="varlen",
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        sinks=sinks,
        **_scales(q_scale, k_scale, v_scale),
        scale=scale,
        softcap=softcap,
        window=window,
        causal=causal,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k if isinstance(max_seqlen_k, int | torch.SymInt) else 0,
        return_lse=return_lse,
    )
    return _dispatch(call, config, out)


def _scales(q_scale: Scale, k_scale: Scale, v_scale: Scale) -> dict[str, Any]:
    """A custom op's argument has one type, so a scale that is a number goes in a field of its own."""
    fields: dict[str, Any] = {}
    for name, scale in (("q", q_scale), ("k", k_scale), ("v", v_scale)):
        if scale is not None:
            fields[f"{name}_scale" if isinstance(scale, Tensor) else f"{name}_factor"] = scale
    return fields


def _dispatch(call: Call, config: serving.GivenConfig, out: Tensor | None) -> Result:
    if isinstance(out, Tensor) and out.dtype in HALVES and getattr(call.q, "dtype", None) in FP8:
        call = call._replace(out_dtype=out.dtype)
    results = _run(call, config, out)
    return (results[0], results[1]) if call.return_lse else results[0]


def _check(call: Call) -> calling.Checked:
    problem, args, size, device = describe(call)
    kind = None
    if call.cu_seqlens_q is not None:
        kind = VarlenProblem.kind_of(len(call.cu_seqlens_q) - 1, len(call.q), size, call.max_seqlen_k)

    def launch_attention(config: Config, out: Tensor, lse: Tensor | None = None) -> None:
        launch(problem, args, config, device, out, lse)

    def can_write(out: Tensor) -> bool:
        """Programs read the inputs while others write, so an `out` that overlaps one is filled afterwards."""
        return out.is_contiguous() and not may_overlap(out, call)

    return calling.Checked(problem, size, device, launch_attention, can_write, kind)


def _results(call: Call) -> list[calling.Result]:
    rows = call.q.shape[:-1]
    result = (*rows, call.v.shape[-1]), call.out_dtype or result_type(call.q)
    return [result, (rows, torch.float32)] if call.return_lse else [result]


def _cache_key(call: Call) -> tuple[Any, ...]:
    """`max_seqlen_k` grows at every step, so the launch cache is told only what follows from it."""
    if not call.max_seqlen_k:
        return call
    has_long_history = isinstance(call.max_seqlen_q, int) and call.max_seqlen_k >= LONG_HISTORY * call.max_seqlen_q
    return *call[:-1], has_long_history


_run = calling.wrap("attention", Call, _check, _results, _cache_key)
