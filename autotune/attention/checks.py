"""Checks an attention call, and brings it into the one form that the kernels take."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import (
    LONGEST,
    MOST_QUERIES,
    SCALED_COLUMNS,
    WIDEST,
    AttentionProblem,
    DecodeProblem,
    MLAProblem,
    SparseMLAProblem,
    VarlenProblem,
)
from autotune.device import Device
from autotune.errors import InputError, printable
from autotune.runtime import serving
from autotune.runtime.checks import FLOATS, FP8, HALVES, INDICES, require, require_fp8, require_together

_NAMES = {
    "decode": ("k_cache", "v_cache", "k_scale", "v_scale"),
    "mla": ("kv_cache", "kv_cache", "kv_scale", "kv_scale"),
    "varlen": ("k", "v", "k_scale", "v_scale"),
}
_LARGEST_FLOAT32 = 3e38
_MOST_REQUESTS = 1 << 20  # the plan packs a request's number into 21 bits
_decode, _mla, _varlen = cache(DecodeProblem), cache(MLAProblem), cache(VarlenProblem)
_sparse = cache(SparseMLAProblem)


class Call(NamedTuple):
    """Any of the operations as it was called, in values that a custom op can take."""

    q: Tensor
    k: Tensor
    v: Tensor
    op: str
    block_table: Tensor | None
    seq_lens: Tensor | None = None
    seq_starts: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    k_factor: float = 1.0
    v_scale: Tensor | None = None
    v_factor: float = 1.0
    scale: float | None = None
    softcap: float | None = None
    window: int | None = None
    causal: bool = True
    return_lse: bool = False
    q_rope: Tensor | None = None
    q_scale: Tensor | None = None
    q_factor: float = 1.0
    out_dtype: torch.dtype | None = None  # of `out`, where fp8 queries leave the result's type open
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0  # It stays last, since the launch cache leaves it out.


def _queries(call: Call) -> Tensor:
    q, types = call.q, HALVES if call.op == "sparse-mla" else (*HALVES, *FP8)
    require("q", q, ("tokens", "heads", "head_dim") if call.op in ("varlen", "sparse-mla") else None, types)
    if call.op != "varlen":
        q = q.unsqueeze(1) if q.ndim == 3 else q
        if q.ndim != 4 or not 0 < q.shape[1] <= MOST_QUERIES or q.shape[0] > _MOST_REQUESTS:
            raise InputError(
                f"q has shape {list(call.q.shape)}. It must be [batch, heads, head_dim], or [batch, queries, heads, "
                f"head_dim] with 1 to {MOST_QUERIES} queries; varlen_attention takes more."
            )
    if q.shape[-2] == 0 or not 0 < q.shape[-1] <= WIDEST + (WIDEST if "mla" in call.op else 0):
        raise InputError(f"q has shape {list(call.q.shape)}. It needs heads, of a width from 1 to {WIDEST}.")
    if q.stride(-1) != 1 and q.shape[-1] > 1:
        raise InputError(f"q has the stride {q.stride(-1)} in its last dimension. It must be 1: use q.contiguous().")
    return q


def _rotary_queries(call: Call, q: Tensor) -> Tensor | None:
    if call.q_rope is None:
        return None
    require("q", call.q, (*call.q.shape[:-1], call.v.shape[-1]), (q.dtype,))
    require("q_rope", call.q_rope, (*call.q.shape[:-1], call.k.shape[-1] - call.v.shape[-1]), (q.dtype,))
    require_together(q=q, q_rope=call.q_rope)
    return _dense(call.q_rope if call.q.ndim == 4 else call.q_rope.unsqueeze(1))


def _caches(call: Call, q: Tensor, device: Device) -> tuple[Tensor, Tensor]:
    k_name, v_name, *_ = _NAMES[call.op]
    k, v, is_packed = call.k, call.v, call.op == "varlen" and call.block_table is None
    tokens = ("keys",) if is_packed else ("pages", "page_size")
    if q.dtype in FP8 and isinstance(k, Tensor) and k.dtype != q.dtype:
        raise InputError(f"q is {q.dtype}, which needs a cache of that type, but {k_name} is {k.dtype}. Convert q.")
    require(k_name, k, None, (q.dtype, *FP8))
    if call.op == "mla":
        require(k_name, k[:, :, 0], (*tokens, q.shape[-1] if call.q_rope is None else "width"), (k.dtype,))
    else:
        require(k_name, k, (*tokens, "kv_heads", q.shape[-1]), (k.dtype,))
    require(v_name, v, (*k.shape[:-1], "value_dim"), (k.dtype,))
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise InputError(f"{k_name} has {k.shape[-2]} heads, which must divide the {q.shape[-2]} of q.")
    if not 0 < v.shape[-1] <= WIDEST or (not is_packed and k.shape[1] == 0):
        raise InputError(f"{v_name} has shape {list(v.shape)}. Values must be 1 to {WIDEST} wide, and pages not empty.")
    if k.dtype in FP8:
        require_fp8(k_name, k, device)
    return (k[None], v[None]) if is_packed else (k, v)


def _requests(call: Call, q: Tensor) -> int:
    if call.op != "varlen":
        require("seq_lens", call.seq_lens, (q.shape[0],), INDICES)
        require("block_table", call.block_table, (q.shape[0], "most pages"), INDICES)
        return q.shape[0]
    require("cu_seqlens_q", call.cu_seqlens_q, ("sequences + 1",), INDICES)
    assert call.cu_seqlens_q is not None
    sequences = call.cu_seqlens_q.shape[0] - 1
    if sequences < 0:
        raise InputError("cu_seqlens_q is empty. It must start with 0.")
    if not isinstance(call.max_seqlen_q, int) or not 0 <= call.max_seqlen_q < 1 << 62:
        raise InputError(f"max_seqlen_q is {printable(call.max_seqlen_q)}. It must be a Python int, from 0.")
    if call.seq_lens is None:
        require("cu_seqlens_k", call.cu_seqlens_k, (sequences + 1,), INDICES)
    elif call.block_table is None or call.cu_seqlens_k is not None:
        raise InputError("seq_lens stands in for cu_seqlens_k, and needs block_table. Give one of the two lengths.")
    else:
        require("seq_lens", call.seq_lens, (sequences,), INDICES)
    if call.block_table is not None:
        require("block_table", call.block_table, (sequences, "most pages"), INDICES)
    return sequences


def _positive(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < _LARGEST_FLOAT32:
        raise InputError(f"{name} is {printable(value)}. It must be a number above 0.")
    return float(value)


def _by_head(name: str, scale: Tensor | None, kv_heads: int) -> Tensor | None:
    if scale is None:
        return None
    require(name, scale, None, FLOATS)
    if scale.numel() not in (1, kv_heads):
        raise InputError(f"{name} has {scale.numel()} elements. It must have 1, or {kv_heads}: one for each KV head.")
    return scale.reshape(-1).expand(kv_heads)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def _describe_sparse(call: Call, q: Tensor, device: Device) -> tuple[AttentionProblem, AttentionArguments, int, Device]:
    cache, indices, (tokens, _, heads, width) = call.k[:, :, 0], call.block_table, q.shape
    latent, is_packed = call.v.shape[-1], cache.dtype == torch.uint8
    require("kv_cache", cache, ("pages", "page_size", "bytes" if is_packed else width), (q.dtype, torch.uint8))
    require("indices", indices, (tokens, "topk"), INDICES)
    require_together(q=q, kv_cache=cache, indices=indices)
    assert indices is not None
    if not (indices.shape[1] and cache.shape[1]) or latent > min(width, WIDEST):
        raise InputError(f"indices needs a column, a page a token, and latent must be at most {min(width, WIDEST)}.")
    if is_packed and (q.dtype != torch.bfloat16 or latent % SCALED_COLUMNS or width % 2):
        raise InputError(f"A packed kv_cache needs a bf16 q of even width, and a latent that {SCALED_COLUMNS} divides.")
    shape = heads, latent, width - latent, indices.shape[1], cache.shape[1]
    problem = _sparse(*shape, HALVES[q.dtype], "fp8" if is_packed else None)
    if is_packed:
        require("kv_cache", cache, ("pages", "page_size", problem.key_bytes), (torch.uint8,))
        if cache.stride(2) != 1 or math.gcd(cache.storage_offset(), *cache.stride()[:2]) % 4:
            raise InputError("A packed kv_cache's rows must be dense, and begin at multiples of 4 bytes. Copy it.")
        if device.arch.fp8_dtype is None:
            raise InputError(f"A packed kv_cache needs a GPU with fp8, which {device.name} lacks. Use a bf16 cache.")
    return (
        problem,
        AttentionArguments(q, call.k, call.v, _positive("scale", call.scale), _dense(indices)),
        tokens,
        device,
    )


def describe(call: Call) -> tuple[AttentionProblem, AttentionArguments, int, Device]:
    """Returns the problem, the kernel's arguments, the size that chooses the config, and the device."""
    q = _queries(call)
    device = serving.device_of("q", q)
    if call.op == "sparse-mla":
        return _describe_sparse(call, q, device)
    k_name, v_name, k_scale_name, v_scale_name = _NAMES[call.op]
    (k, v), requests = _caches(call, q, device), _requests(call, q)
    heads, head_dim, (page_size, kv_heads, value_dim) = q.shape[-2], k.shape[-1], v.shape[1:]
    if call.seq_starts is not None:
        require("seq_starts", call.seq_starts, (requests,), INDICES)
    if call.sinks is not None:
        require("sinks", call.sinks, (heads,), FLOATS)
    if call.window is not None and (not isinstance(call.window, int) or call.window < 1):
        raise InputError(f"window is {call.window!r}. It counts the current token, so it is at least 1; None for none.")
    window = None if call.window is None or call.window >= LONGEST else call.window
    k_scale, v_scale = _by_head(k_scale_name, call.k_scale, kv_heads), _by_head(v_scale_name, call.v_scale, kv_heads)
    if q.dtype not in FP8 and (call.q_scale is not None or call.q_factor != 1):
        raise InputError(f"q_scale is for fp8 queries, but q is {q.dtype}. Drop it, or multiply scale by it.")
    q_scale = _by_head("q_scale", call.q_scale, kv_heads)
    indices = {
        name: getattr(call, name) for name in ("block_table", "seq_lens", "seq_starts", "cu_seqlens_q", "cu_seqlens_k")
    }
    require_together(
        q=q,
        q_scale=q_scale,
        sinks=call.sinks,
        **indices,
        **{k_name: k, v_name: v, k_scale_name: k_scale, v_scale_name: v_scale},
    )
    scale = head_dim**-0.5 if call.scale is None and call.op != "mla" else _positive("scale", call.scale)
    dense: dict[str, Any] = {name: _dense(tensor) for name, tensor in indices.items()}
    args = AttentionArguments(
        q=q,
        k=k,
        v=v,
        scale=scale * _positive(k_scale_name, call.k_factor) * _positive("q_scale", call.q_factor),
        **dense,
        softcap=_positive("softcap", call.softcap) if call.softcap else None,
        sinks=_dense(call.sinks),
        k_scale=k_scale,
        v_scale=v_scale,
        out_scale=_positive(v_scale_name, call.v_factor),
        q_rope=_rotary_queries(call, q),
        q_scale=q_scale,
    )

    dtypes = HALVES.get(q.dtype, "fp8"), HALVES.get(k.dtype, "fp8")
    if call.op == "decode":
        return (
            _decode(heads, kv_heads, head_dim, value_dim, page_size, window, q.shape[1], *dtypes),
            args,
            requests,
            device,
        )
    if call.op == "mla":
        return _mla(heads, value_dim, head_dim - value_dim, page_size, q.shape[1], *dtypes), args, requests, device
    paged = None if call.block_table is None else page_size
    problem = _varlen(heads, kv_heads, head_dim, value_dim, bool(call.causal), window, paged, *dtypes)
    return problem, args, call.max_seqlen_q, device
