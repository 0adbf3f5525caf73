"""Attention in plain float32 PyTorch, one request at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import Heads

_SCORES = 1 << 26  # at one time


def requests(args: AttentionArguments) -> Iterator[tuple[slice, int, int]]:
    """Each request's tokens among all queries, and where its keys begin and end."""
    if args.cu_seqlens_q is None:
        offsets = list(range(0, args.q.shape[0] * args.q.shape[1] + 1, args.q.shape[1]))
    else:
        offsets = args.cu_seqlens_q.tolist()
    if args.seq_lens is not None:
        ends = args.seq_lens.tolist()
        begins = [0] * len(ends) if args.seq_starts is None else args.seq_starts.tolist()
    else:
        assert args.cu_seqlens_k is not None
        begins, ends = args.cu_seqlens_k[:-1].tolist(), args.cu_seqlens_k[1:].tolist()
        if args.block_table is not None:
            begins, ends = [0] * len(ends), args.cu_seqlens_k.diff().tolist()
    return zip((slice(*pair) for pair in pairwise(offsets)), begins, ends, strict=True)


def seen(heads: Heads, first: int, last: int, begin: int, end: int) -> tuple[int, int]:
    """Returns the keys, out of `begin` to `end`, that queries standing from `first` to `last` see between them."""
    if heads.window:
        begin, end = max(begin, first - heads.window + 1), min(end, last + heads.window)
    return begin, max(begin, min(end, last + 1) if heads.causal else end)


def _gather(cache: Tensor, scale: Tensor | None, table: Tensor | None, position: Tensor) -> Tensor:
    page = 0 if table is None else table[position // cache.shape[1]].long()
    raw = cache.view(torch.uint8) if cache.element_size() == 1 else cache  # fp8 cannot be indexed everywhere
    rows = raw[page, position % cache.shape[1]].view(cache.dtype).float()
    return (rows if scale is None else rows * scale[:, None]).transpose(0, 1)


def reference(heads: Heads, args: AttentionArguments) -> tuple[Tensor, Tensor]:
    """Returns the result and the log-sum-exp."""
    q = args.q.flatten(0, -3)
    out = q.new_zeros((*q.shape[:2], heads.value_dim), dtype=torch.float32)
    lse = torch.full_like(out[..., 0], -torch.inf)
    for request, (tokens, begin, end) in enumerate(requests(args)):
        table = None if args.block_table is None else args.block_table[request]
        step = max(1, _SCORES // (q.shape[1] * max(end - begin, 1)))
        for first in range(tokens.start, tokens.stop, step):
            last = min(first + step, tokens.stop)
            stand = end - tokens.stop + torch.arange(first, last, device=q.device)
            position = torch.arange(
                *seen(heads, end - tokens.stop + first, end - tokens.stop + last - 1, begin, end), device=q.device
            )
            keys = _gather(args.k, args.k_scale, table, position)
            values = _gather(args.v, args.v_scale, table, position)
            rows = q[first:last].float().unflatten(1, (heads.kv_heads, heads.group))
            if args.q_scale is not None:
                rows = rows * args.q_scale[:, None, None]
            scores = torch.einsum("qhgd,hkd->hgqk", rows * args.scale, keys)
            if args.softcap:
                scores = args.softcap * torch.tanh(scores / args.softcap)
            distance = stand[:, None] - position
            hidden = (distance < 0) & heads.causal | (distance.abs() >= (heads.window or 1 << 40))
            log_sum = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1)
            if args.sinks is not None:
                log_sum = log_sum.logaddexp(args.sinks.float().view(heads.kv_heads, heads.group, 1))
            weights = scores.sub_(log_sum.nan_to_num(neginf=0.0)[..., None]).exp_()
            out[first:last] = torch.einsum("hgqk,hkd->qhgd", weights, values).flatten(1, 2) * args.out_scale
            lse[first:last] = log_sum.flatten(0, 1).T
    return out.view(*args.q.shape[:-1], -1), lse.view(args.q.shape[:-1])
