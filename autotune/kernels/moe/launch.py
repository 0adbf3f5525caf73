"""Launches the MoE layer. Nothing here reads from the device, so a call can be captured in a CUDA graph."""

from dataclasses import replace

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.kernels.common import suits_tma
from autotune.kernels.moe import direct, routing, tiled
from autotune.kernels.moe.config import DirectConfig, TiledConfig
from autotune.kernels.moe.layout import MoEArguments, Quantised, Routing, describe_weights
from autotune.kernels.moe.problem import MoEProblem
from autotune.kernels.recording import scratch, start
from autotune.problem import Config, cdiv, ceil_power_of_two


def launch(problem: MoEProblem, args: MoEArguments, config: Config, out: Tensor) -> None:
    """Only the last kernel writes `out`, after the last read of `x`, so the two may be one tensor."""
    if isinstance(config, DirectConfig):
        _launch_direct(problem, args, config, out)
    else:
        assert isinstance(config, TiledConfig)
        _launch_tiled(problem, args, config, out)


def _routing(problem: MoEProblem) -> Routing:
    return Routing(problem.topk, problem.experts, problem.routed_experts)


def _quantised(problem: MoEProblem, args: MoEArguments, group: int) -> Quantised:
    if problem.dtype != "fp8":
        return Quantised()
    return Quantised(group, problem.static_scales, torch.finfo(args.w1.dtype).max)


def _launch_direct(problem: MoEProblem, args: MoEArguments, config: DirectConfig, out: Tensor) -> None:
    x, tokens = args.x, args.x.shape[0]
    pairs, route = tokens * problem.topk, _routing(problem)
    w1 = describe_weights(args.w1, args.w1_scale, problem.intermediate, problem.block_shape)
    w2 = describe_weights(args.w2, args.w2_scale, problem.hidden, problem.block_shape)
    h = scratch(x, (pairs, problem.intermediate))

    start(
        direct.direct_gate_up, (pairs * cdiv(w1.n, config.up_block_n),),
        x, args.w1, args.w1_scale, args.a1_scale, args.a2_scale, args.topk_ids, args.expert_map, h, x.stride(0),
        route, w1, _quantised(problem, args, 0), args.activation, config.up_block_n, config.up_block_k, config.overlap,
        warps=config.up_warps, overlap=config.overlap,
    )  # fmt: skip
    start(
        direct.direct_down, (tokens * cdiv(w2.n, config.down_block_n),),
        h, args.w2, args.w2_scale, args.topk_ids, args.expert_map, args.topk_weights, out, out.stride(0),
        route, w2, config.down_block_n, config.down_block_k, config.overlap,
        warps=config.down_warps, overlap=config.overlap,
    )  # fmt: skip


def _tiling(
    config: TiledConfig, gemm: str, w: Tensor, rows: Quantised, paired: bool = False
) -> tuple[Tensor, tiled.Tiling, tiled.Tiling | None]:
    """The weights as the GEMM ("up" or "down") takes them, how it is tiled, and how a tile of few rows is."""
    block_n, block_k, stages, swap, tma, tail = (
        getattr(config, f"{gemm}_{choice}") for choice in ("block_n", "block_k", "stages", "swap", "tma", "tail")
    )
    step_k = min(block_k, rows.group or 256)  # 256 is the longest side of a TMA box
    tma = tma and suits_tma(w)
    tiling = tiled.Tiling(config.block_m, block_n, block_k, step_k, stages, swap, tma, config.overlap, paired)
    if tma and paired:
        (experts, n, k), (by_expert, by_row, _) = w.shape, w.stride()
        shape, strides = [experts, n // 2, 2, k], [by_expert, by_row, n // 2 * by_row, 1]
        w = TensorDescriptor(w, shape, strides, [1, block_n, 2, step_k])
    elif tma:
        w = TensorDescriptor.from_tensor(w, [1, block_n, step_k])
    return w, tiling, replace(tiling, block_m=tail, swap=swap or tail < 64) if tail else None


def _launch_tiled(problem: MoEProblem, args: MoEArguments, config: TiledConfig, out: Tensor) -> None:
    x, ids, expert_map, overlap = args.x, args.topk_ids, args.expert_map, config.overlap
    (tokens, hidden), route = x.shape, _routing(problem)
    pairs, sorters, bins = tokens * problem.topk, config.sort_programs, ceil_power_of_two(problem.experts, 32)
    w1 = describe_weights(args.w1, args.w1_scale, problem.intermediate, problem.block_shape)
    w2 = describe_weights(args.w2, args.w2_scale, hidden, problem.block_shape)
    qx, qh = _quantised(problem, args, problem.input_group), _quantised(problem, args, problem.inner_group(config))
    # The host cannot know the routing, so the grid covers the most tiles that any routing needs.
    most_tiles = (pairs + min(pairs, problem.experts) * (config.block_m - 1)) // config.block_m

    counts = scratch(x, (2 * sorters, bins), torch.int32)
    order = scratch(x, (pairs,), torch.int32)
    table_rows = most_tiles + max(config.up_group, config.down_group)
    tiles = scratch(x, (table_rows, routing.TILE_FIELDS.value), torch.int32)
    h = scratch(x, (pairs, problem.intermediate), args.w1.dtype)
    y = scratch(x, (pairs, hidden))
    xq, x_scale, h_scale, quantisers = x, args.a1_scale, args.a2_scale, 0
    if qx.group:
        xq = scratch(x, (tokens, hidden), args.w1.dtype)
        quantisers = cdiv(tokens * cdiv(hidden, qx.group), routing.QUANTISE_GROUPS.value)
        if not qx.static:
            x_scale = scratch(x, (tokens, cdiv(hidden, qx.group)), torch.float32)
            h_scale = scratch(x, (pairs, cdiv(problem.intermediate, qh.group)), torch.float32)

    start(
        routing.count_and_quantise, (sorters + quantisers,),
        ids, expert_map, counts, order, tiles, x, xq, x_scale, tokens, x.stride(0),
        route, qx, hidden, bins, sorters, config.block_m, overlap, warps=8, overlap=overlap,
    )  # fmt: skip
    if sorters > 1:
        start(
            routing.place, (sorters,),
            ids, expert_map, counts, order, tiles, tokens,
            route, bins, sorters, config.block_m, overlap, warps=8, overlap=overlap,
        )  # fmt: skip

    weights, tiling, tail = _tiling(config, "up", args.w1, qx, config.up_paired and not problem.ungated)
    group, producers = config.up_group, cdiv(w1.n, tiling.block_n)
    start(
        tiled.gate_up, (cdiv(most_tiles, group) * group * producers,),
        xq, x_scale, weights, args.w1_scale, order, tiles, h, h_scale, xq.stride(0), group,
        problem.topk, w1, tiling, tail, qx, qh, args.activation,
        warps=config.up_warps, stages=tiling.stages, overlap=overlap,
    )  # fmt: skip

    weights, tiling, tail = _tiling(config, "down", args.w2, qh)
    group, blocks = config.down_group, cdiv(hidden, config.down_walk * tiling.block_n)
    start(
        tiled.down, (cdiv(most_tiles, group) * group * blocks,),
        h, h_scale, weights, args.w2_scale, order, tiles, y, group, producers,
        config.down_walk, w2, tiling, tail, qh, warps=config.down_warps, stages=tiling.stages, overlap=overlap,
    )  # fmt: skip

    start(
        routing.weighted_sum, (tokens * cdiv(hidden, routing.SUM_BLOCK.value),),
        y, ids, expert_map, args.topk_weights, out, out.stride(0),
        route, hidden, overlap, warps=4, overlap=overlap,
    )  # fmt: skip
