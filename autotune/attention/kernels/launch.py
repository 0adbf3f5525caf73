"""Launches the attention kernels. Nothing here reads from the device, so a call can be captured in a CUDA graph."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.attention.config import RaggedConfig, SplitConfig
from autotune.attention.kernels import merge, ragged, split
from autotune.attention.kernels.softmax import Tiling
from autotune.attention.problem import LONGEST, AttentionProblem, Heads
from autotune.compat.kernel_steps import suits_tma
from autotune.device import Device
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.runtime.launching import cacheable, scratch, start

_MOST_PAGES = (1 << 31) - 1


class AttentionArguments(NamedTuple):
    """Already checked. Index tensors are contiguous, but for the rows of the block table."""

    q: Tensor  # decode: [batch, queries, heads, key_dim]; ragged: [tokens, heads, key_dim]
    k: Tensor  # [pages, page_size, kv_heads, key_dim]; packed: [1, keys, kv_heads, key_dim]
    v: Tensor
    scale: float
    block_table: Tensor | None = None
    seq_lens: Tensor | None = None
    seq_starts: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    k_scale: Tensor | None = None  # [kv_heads], with any stride
    v_scale: Tensor | None = None
    out_scale: float = 1.0
    return_lse: bool = False  # for a back end; `launch` is given the tensor to write


@cache
def _geometry(problem: AttentionProblem) -> Heads:
    return problem.geometry()


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """All but the last, as three. That of a dimension of size 1 is never used, and could spoil the alignment."""
    strides = [stride * (size > 1) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    return (0,) * (3 - len(strides)) + tuple(strides)


def _can_prefetch(cache: Tensor, device: Device) -> bool:
    """A tile must be one aligned run of memory."""
    is_dense = cache.shape[2] == 1 and cache.stride(1) == cache.shape[3]
    return is_dense and suits_tma(cache[:, :, 0]) and not device.is_interpreter


def _tiling(args: AttentionArguments, config: SplitConfig | RaggedConfig, swap: bool = False) -> Tiling:
    return Tiling(
        block_m=config.block_m,
        block_n=config.block_n,
        swap=swap,
        capped=args.softcap is not None,
        q_unit=math.gcd(8, *_strides(args.q)),
        kv_unit=math.gcd(16, *_strides(args.k), *_strides(args.v)),
        k_stride_d=args.k.stride(3),
        v_stride_d=args.v.stride(3),
    )


def _shared(args: AttentionArguments, out: Tensor, lse: Tensor | None) -> dict[str, Any]:
    """The arguments that both kernels take."""
    return {
        "q": args.q,
        "k": args.k,
        "v": args.v,
        "table": args.block_table,
        "lengths": args.seq_lens,
        "sinks": args.sinks,
        "k_scale": args.k_scale,
        "v_scale": args.v_scale,
        "out": out,
        "lse": lse,
        "q_strides": _strides(args.q),
        "k_strides": _strides(args.k),
        "v_strides": _strides(args.v),
        "k_scale_stride": 0 if args.k_scale is None else args.k_scale.stride(0),
        "v_scale_stride": 0 if args.v_scale is None else args.v_scale.stride(0),
        "scale": args.scale,
        "out_scale": args.out_scale,
        "cap": args.softcap or 1.0,
        "table_stride": 0 if args.block_table is None else args.block_table.stride(0),
        "pages": min(args.k.shape[0], _MOST_PAGES),
    }


def _capacity(args: AttentionArguments) -> int:
    return min(args.k.shape[1] * (1 if args.block_table is None else args.block_table.shape[1]), LONGEST)


def launch(
    problem: AttentionProblem, args: AttentionArguments, config: Config, device: Device, out: Tensor, lse: Tensor | None
) -> None:
    """`out` and `lse` are contiguous."""
    if isinstance(config, SplitConfig):
        _launch_split(_geometry(problem), args, config, device, out, lse)
    else:
        assert isinstance(config, RaggedConfig)
        _launch_ragged(_geometry(problem), args, config, out, lse)


@cacheable
def _launch_split(
    heads: Heads, args: AttentionArguments, config: SplitConfig, device: Device, out: Tensor, lse: Tensor | None
) -> None:
    batch, rows = args.q.shape[0], heads.queries * heads.kv_heads * heads.group
    programs_a_slot = heads.kv_heads * cdiv(heads.queries * heads.group, config.block_m)
    aim = max(1, config.programs * device.processors // programs_a_slot)
    slots = aim + batch
    part_out = scratch(out, (slots, rows, heads.value_dim), torch.float32)
    part_lse = scratch(out, (slots, rows), torch.float32)
    tiling = _tiling(args, config, config.swap)
    if config.in_page:
        tiling = replace(tiling, in_page=True, k_stride_token=_strides(args.k)[1], v_stride_token=_strides(args.v)[1])
    if config.prefetch and _can_prefetch(args.k, device):
        tiling = replace(tiling, prefetch=True)

    plan: dict[str, Any] = {
        "starts": args.seq_starts,
        "batch": batch,
        "capacity": _capacity(args),
        "aim": aim,
        "least_tiles": config.least_tiles,
        "part_out": part_out,
        "part_lse": part_lse,
        "H": heads,
        "OVERLAP": config.overlap,
    }
    start(
        split.attend_parts,
        slots * programs_a_slot,
        **_shared(args, out, lse),
        **plan,
        T=tiling,
        warps=config.warps,
        stages=config.stages,
        overlap=config.overlap,
    )
    tile = ceil_power_of_two(rows * heads.value_dim / merge.DEPTH.value, 512, 2048)
    mergers = 2 * cdiv(rows * heads.value_dim, tile * merge.DEPTH.value)
    start(
        merge.merge_parts,
        slots * mergers,
        **plan,
        lengths=args.seq_lens,
        out=out,
        lse=lse,
        mergers=mergers,
        BLOCK_N=config.block_n,
        TILE=tile,
        SPAN=ceil_power_of_two(heads.value_dim, 16),
        warps=4,
        overlap=config.overlap,
    )


@cacheable
def _launch_ragged(
    heads: Heads, args: AttentionArguments, config: RaggedConfig, out: Tensor, lse: Tensor | None
) -> None:
    assert args.cu_seqlens_q is not None
    tokens, sequences = args.q.shape[0], args.cu_seqlens_q.shape[0] - 1
    tiles = tokens * heads.group // config.block_m + sequences + 1
    start(
        ragged.attend_ragged,
        tiles * heads.kv_heads,
        **_shared(args, out, lse),
        q_offsets=args.cu_seqlens_q,
        k_offsets=args.cu_seqlens_k,
        sequences=sequences,
        tokens=tokens,
        capacity=_capacity(args),
        tiles=tiles,
        head_group=math.gcd(config.head_group, heads.kv_heads),
        H=heads,
        T=_tiling(args, config),
        warps=config.warps,
        stages=config.stages,
    )
