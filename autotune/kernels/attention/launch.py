"""Launches the attention kernels. Nothing here reads from the device, so a call can be captured in a CUDA graph."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.device import Device
from autotune.kernels.attention import merge, ragged, split
from autotune.kernels.attention.config import RaggedConfig, SplitConfig
from autotune.kernels.attention.problem import AttentionProblem, Heads
from autotune.kernels.attention.softmax import Tiling
from autotune.kernels.common import suits_tma
from autotune.kernels.recording import scratch, start
from autotune.problem import Config, cdiv, ceil_power_of_two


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


def _shared(args: AttentionArguments, config: SplitConfig | RaggedConfig, swap: bool) -> tuple[tuple[Any, ...], Tiling]:
    """The run of scalar arguments that both kernels take, and their tiling."""
    q, k, v, table = _strides(args.q), _strides(args.k), _strides(args.v), args.block_table
    tiling = Tiling(
        config.block_m, config.block_n, swap, args.softcap is not None,
        math.gcd(8, *q), math.gcd(16, *k, *v), args.k.stride(3), args.v.stride(3),
    )  # fmt: skip
    if isinstance(config, SplitConfig) and config.in_page:
        tiling = replace(tiling, in_page=True, k_stride_token=k[1], v_stride_token=v[1])
    scale_strides = (0 if scale is None else scale.stride(0) for scale in (args.k_scale, args.v_scale))
    table_stride = 0 if table is None else table.stride(0)
    return (q, k, v, *scale_strides, args.scale, args.out_scale, args.softcap or 1.0, table_stride), tiling


def _capacity(args: AttentionArguments) -> int:
    return min(args.k.shape[1] * (1 if args.block_table is None else args.block_table.shape[1]), 1 << 29)


def launch(
    problem: AttentionProblem, args: AttentionArguments, config: Config, device: Device, out: Tensor, lse: Tensor | None
) -> None:
    """`out` and `lse` are contiguous."""
    if isinstance(config, SplitConfig):
        _launch_split(_geometry(problem), args, config, device, out, lse)
    else:
        assert isinstance(config, RaggedConfig)
        _launch_ragged(_geometry(problem), args, config, out, lse)


def _launch_split(
    heads: Heads, args: AttentionArguments, config: SplitConfig, device: Device, out: Tensor, lse: Tensor | None
) -> None:
    batch, rows = args.q.shape[0], heads.queries * heads.kv_heads * heads.group
    programs_a_slot = heads.kv_heads * cdiv(heads.queries * heads.group, config.block_m)
    aim = max(1, config.programs * device.processors // programs_a_slot)
    slots, plan = aim + batch, (batch, _capacity(args), aim, config.least_tiles)
    part_out = scratch(out, (slots, rows, heads.value_dim), torch.float32)
    part_lse = scratch(out, (slots, rows), torch.float32)
    scalars, tiling = _shared(args, config, config.swap)
    if config.prefetch and _can_prefetch(args.k, device):
        tiling = replace(tiling, prefetch=True)

    start(
        split.attend_parts, (slots * programs_a_slot,),
        args.q, args.k, args.v, args.block_table, args.seq_lens, args.seq_starts, args.sinks, args.k_scale,
        args.v_scale, out, lse, part_out, part_lse, *scalars, *plan, heads, tiling, config.overlap,
        warps=config.warps, stages=config.stages, overlap=config.overlap,
    )  # fmt: skip
    tile = ceil_power_of_two(rows * heads.value_dim / merge.DEPTH.value, 512, 2048)
    mergers = 2 * cdiv(rows * heads.value_dim, tile * merge.DEPTH.value)
    start(
        merge.merge_parts, (slots * mergers,),
        args.seq_lens, args.seq_starts, out, lse, part_out, part_lse, *plan, mergers, heads, config.block_n,
        tile, ceil_power_of_two(heads.value_dim, 16), config.overlap,
        warps=4, overlap=config.overlap,
    )  # fmt: skip


def _launch_ragged(
    heads: Heads, args: AttentionArguments, config: RaggedConfig, out: Tensor, lse: Tensor | None
) -> None:
    assert args.cu_seqlens_q is not None
    tokens, sequences = args.q.shape[0], args.cu_seqlens_q.shape[0] - 1
    tiles = tokens * heads.group // config.block_m + sequences + 1
    scalars, tiling = _shared(args, config, False)
    start(
        ragged.attend_ragged, (tiles * heads.kv_heads,),
        args.q, args.k, args.v, args.block_table, args.cu_seqlens_q, args.cu_seqlens_k, args.seq_lens, args.sinks,
        args.k_scale, args.v_scale, out, lse, *scalars, sequences, tokens, _capacity(args), tiles,
        math.gcd(config.head_group, heads.kv_heads), heads, tiling,
        warps=config.warps, stages=config.stages,
    )  # fmt: skip
