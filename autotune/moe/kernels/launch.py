"""Launches the MoE layer. Nothing here reads from the device, so a call can be captured in a CUDA graph."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune import device as devices
from autotune.compat.kernel_steps import TensorDescriptor, suits_tma
from autotune.moe.config import DirectConfig, HopperConfig, TiledConfig
from autotune.moe.kernels import direct, packed_direct, routing, tiled, unpack
from autotune.moe.kernels.layout import (
    MoEArguments,
    Quantised,
    Routing,
    Scales,
    Weights,
    describe_activation,
    describe_weights,
)
from autotune.moe.problem import MoEProblem
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.runtime.launching import cacheable, scratch, start


def launch(problem: MoEProblem, args: MoEArguments, config: Config, out: Tensor, interleaved: bool = False) -> None:
    """Only the last kernel writes `out`, after the last read of `x`, so the two may be one tensor."""
    block = problem.format.blocks(problem)[0]
    w1 = describe_weights(args.w1, args.w1_scale, problem.intermediate, block, problem.dtype, interleaved)
    w2 = describe_weights(args.w2, args.w2_scale, problem.hidden, block, problem.dtype)
    if isinstance(config, HopperConfig) and (interleaved or not _suits_hopper(args)):
        config = problem.default_config(len(args.x), _device_of(args.x))
    if isinstance(config, DirectConfig):
        _launch_direct(problem, args, w1, w2, config, out)
    else:
        assert isinstance(config, TiledConfig | HopperConfig)
        _launch_tiled(problem, args, w1, w2, config, out)


def _routing(problem: MoEProblem) -> Routing:
    return Routing(problem.topk, problem.experts, problem.routed_experts)


def _scales(scale: Tensor | Scales | None) -> dict[str, Any]:
    parts = scale if isinstance(scale, Scales) else (scale, None, None)
    return dict(zip(("w_scale", "w_overall", "w_zero"), parts, strict=True))


def _direct_blocks(config: DirectConfig, gemm: str) -> dict[str, Any]:
    block_n, block_k, warps = (getattr(config, f"{gemm}_{choice}") for choice in ("block_n", "block_k", "warps"))
    runs = block_k // unpack.RUN.value
    teams = max(1, min(block_n, 32 * warps // runs))
    lanes = packed_direct.Lanes(runs, teams, block_n // teams)
    return {"BLOCK_N": block_n, "BLOCK_K": block_k, "L": lanes, "OVERLAP": config.overlap, "warps": warps}


@cacheable
def _launch_direct(
    problem: MoEProblem, args: MoEArguments, w1: Weights, w2: Weights, config: DirectConfig, out: Tensor
) -> None:
    x, tokens = args.x, args.x.shape[0]
    pairs, route = tokens * problem.topk, _routing(problem)
    h = scratch(x, (pairs, problem.intermediate), torch.float32 if w1.code else x.dtype)

    start(
        packed_direct.packed_gate_up if w1.code else direct.direct_gate_up,
        pairs * cdiv(w1.n, config.up_block_n),
        x=x,
        w=args.w1,
        **_scales(args.w1_scale),
        bias=args.w1_bias,
        a1_scale=args.a1_scale,
        a2_scale=args.a2_scale,
        ids=args.topk_ids,
        expert_map=args.expert_map,
        h=h,
        x_stride=x.stride(0),
        R=route,
        W=w1,
        Q=problem.format.quantised_rows(problem, args.w1, 0),
        A=describe_activation(problem.activation_function),
        **_direct_blocks(config, "up"),
        overlap=config.overlap,
    )
    start(
        packed_direct.packed_down if w1.code else direct.direct_down,
        tokens * cdiv(w2.n, config.down_block_n),
        h=h,
        w=args.w2,
        **_scales(args.w2_scale),
        bias=args.w2_bias,
        ids=args.topk_ids,
        expert_map=args.expert_map,
        topk_weights=args.topk_weights,
        out=out,
        out_stride=out.stride(0),
        R=route,
        W=w2,
        **_direct_blocks(config, "down"),
        overlap=config.overlap,
    )


def _tiling(
    config: TiledConfig, gemm: str, w: Tensor, matrix: Weights, rows: Quantised, x: Tensor, paired: bool = False
) -> tuple[Tensor, tiled.Tiling, tiled.Tiling | None]:
    """The weights as the GEMM ("up" or "down") takes them, how it is tiled, and how a tile of few rows is."""
    block_n, block_k, stages, swap, tma, tail = (
        getattr(config, f"{gemm}_{choice}") for choice in ("block_n", "block_k", "stages", "swap", "tma", "tail")
    )
    step_k = min(block_k, rows.group or 256)  # 256 is the longest side of a TMA box
    tma = tma and suits_tma(w) and not matrix.code and (paired or matrix.row_step == 1)
    span = block_n * (config.down_walk if gemm == "down" else 1)
    tiling = tiled.Tiling(config.block_m, block_n, block_k, step_k, stages, swap, tma, config.overlap, paired, span)
    if matrix.code:
        text = unpack.ptx_text(matrix.code, "bf16" if x.dtype == torch.bfloat16 else "f16") * (config.unpack == "ptx")
        # With a longer step, the compiler sends the unpacked weights through shared memory.
        tiling = replace(tiling, block_k=max(block_k, unpack.STEP), step_k=unpack.STEP, unpack=config.unpack, ptx=text)
    elif tma and paired:
        (experts, n, k), (by_expert, by_row, _) = w.shape, w.stride()
        shape, strides = [experts, n // 2, 2, k], [by_expert, matrix.row_step * by_row, matrix.up_row * by_row, 1]
        w = TensorDescriptor(w, shape, strides, [1, block_n, 2, step_k])
    elif tma:
        w = TensorDescriptor.from_tensor(w, [1, block_n, step_k])
    return w, tiling, replace(tiling, block_m=tail, swap=swap or tail < 64) if tail else None


class _Work(NamedTuple):
    """What the two GEMMs read and write, once the pairs are sorted."""

    xq: Tensor
    x_scale: Tensor | None
    qx: Quantised
    h: Tensor
    h_scale: Tensor | None
    qh: Quantised
    y: Tensor
    order: Tensor
    tiles: Tensor
    most_tiles: int


def _start_tiled(
    problem: MoEProblem, args: MoEArguments, matrices: tuple[Weights, Weights], config: TiledConfig, work: _Work
) -> None:
    xq, x_scale, qx, h, h_scale, qh, y, order, tiles, most_tiles = work
    (w1, w2), x, hidden, overlap = matrices, args.x, problem.hidden, config.overlap
    weights, tiling, tail = _tiling(config, "up", args.w1, w1, qx, x, config.up_paired and not problem.ungated)
    group, producers = config.up_group, cdiv(h.shape[1], tiling.block_n)
    start(
        tiled.gate_up,
        cdiv(most_tiles, group) * group * producers,
        x=xq,
        x_scale=x_scale,
        w=weights,
        **_scales(args.w1_scale),
        bias=args.w1_bias,
        order=order,
        tiles=tiles,
        h=h,
        h_scale=h_scale,
        x_stride=xq.stride(0),
        group=group,
        TOPK=problem.topk,
        W=w1,
        T=tiling,
        TAIL=tail,
        QX=qx,
        QH=qh,
        A=describe_activation(problem.activation_function),
        warps=config.up_warps,
        stages=tiling.stages,
        overlap=overlap,
    )

    weights, tiling, tail = _tiling(config, "down", args.w2, w2, qh, x)
    group, blocks = config.down_group, cdiv(hidden, tiling.span)
    start(
        tiled.down,
        cdiv(most_tiles, group) * group * blocks,
        h=h,
        h_scale=h_scale,
        w=weights,
        **_scales(args.w2_scale),
        bias=args.w2_bias,
        order=order,
        tiles=tiles,
        y=y,
        group=group,
        producers=producers,
        W=w2,
        T=tiling,
        TAIL=tail,
        QH=qh,
        warps=config.down_warps,
        stages=tiling.stages,
        overlap=overlap,
    )


def _device_of(x: Tensor) -> devices.Device:
    return devices.gpu(x.get_device()) if x.is_cuda else devices.INTERPRETER


def _suits_hopper(args: MoEArguments) -> bool:
    """It copies 16 bytes at once, as TMA does. Of a stride that is no constant, Triton knows only if 16 divides it."""
    return all(map(suits_tma, (args.x, args.w1, args.w2))) and args.x.stride(0) % 16 == 0


def _start_on_hopper(
    problem: MoEProblem, args: MoEArguments, matrices: tuple[Weights, Weights], config: HopperConfig, work: _Work
) -> None:
    from autotune.moe.kernels.hopper import Gemm, gemm_on_hopper  # importing Gluon takes a while

    ups: dict[str, Any] = {
        "x": work.xq,
        "x_scale": work.x_scale,
        "w": args.w1,
        "w_scale": args.w1_scale,
        "bias": args.w1_bias,
    }
    downs: dict[str, Any] = {
        "x": work.h,
        "x_scale": work.h_scale,
        "w": args.w2,
        "w_scale": args.w2_scale,
        "bias": args.w2_bias,
    }
    ups |= {"out": work.h, "out_scale": work.h_scale, "x_stride": work.xq.stride(0)}
    downs |= {"out": work.y, "out_scale": None, "x_stride": work.h.stride(0)}
    for named, matrix, group in zip((ups, downs), matrices, (config.up_group, config.down_group), strict=True):
        blocks, step_k = matrix.n // (128 if named is ups else 256), 128 // args.w1.itemsize
        start(
            gemm_on_hopper,
            min(work.most_tiles * blocks, _device_of(args.x).processors),
            **named,
            order=work.order,
            tiles=work.tiles,
            W=matrix,
            G=Gemm(named is ups, problem.topk, group, blocks, step_k, config.stages, work.qx.largest),
            A=describe_activation(problem.activation_function),
            OVERLAP=config.overlap,
            warps=4,
            overlap=config.overlap,
        )


@cacheable
def _launch_tiled(
    problem: MoEProblem, args: MoEArguments, w1: Weights, w2: Weights, config: TiledConfig | HopperConfig, out: Tensor
) -> None:
    x, ids, expert_map, overlap = args.x, args.topk_ids, args.expert_map, config.overlap
    (tokens, hidden), route = x.shape, _routing(problem)
    pairs, sorters, bins = tokens * problem.topk, config.sort_programs, ceil_power_of_two(problem.experts, 32)
    qx = problem.format.quantised_rows(problem, args.w1, problem.input_group)
    qh = problem.format.quantised_rows(problem, args.w1, problem.inner_group(config))
    # The host cannot know the routing, so the grid covers the most tiles that any routing needs.
    most_tiles = (pairs + min(pairs, problem.experts) * (config.block_m - 1)) // config.block_m

    counts = scratch(x, (2 * sorters, bins), torch.int32)
    order = scratch(x, (pairs,), torch.int32)
    table_rows = most_tiles + max(config.up_group, config.down_group)
    tiles = scratch(x, (table_rows, routing.TILE_FIELDS.value), torch.int32)
    h = scratch(x, (pairs, w1.n_padded), x.dtype if w1.code else args.w1.dtype)
    y = scratch(x, (pairs, hidden))
    xq, x_scale, h_scale, quantisers = x, args.a1_scale, args.a2_scale, 0
    if w1.code and isinstance(config, TiledConfig):
        qx = Quantised(unpack.STEP, interlaced=config.unpack != "scaled")
    if qx.group:
        xq = scratch(x, (tokens, w1.k_padded), h.dtype)
        quantisers = cdiv(tokens * cdiv(hidden, qx.group), routing.QUANTISE_GROUPS.value)
        if qx.largest and not qx.static:
            x_scale = scratch(x, (tokens, cdiv(hidden, qx.group)), torch.float32)
            h_scale = scratch(x, (pairs, cdiv(problem.intermediate, qh.group)), torch.float32)

    sort: dict[str, Any] = {
        "ids": ids,
        "expert_map": expert_map,
        "counts": counts,
        "order": order,
        "tiles": tiles,
        "tokens": tokens,
        "R": route,
        "BINS": bins,
        "PROGRAMS": sorters,
        "BLOCK_M": config.block_m,
        "OVERLAP": overlap,
    }
    rows: dict[str, Any] = {"x": x, "xq": xq, "x_scale": x_scale, "x_stride": x.stride(0), "Q": qx, "HIDDEN": hidden}
    start(routing.count_and_quantise, sorters + quantisers, **sort, **rows, warps=8, overlap=overlap)
    if sorters > 1:
        start(routing.place, sorters, **sort, warps=8, overlap=overlap)

    work = _Work(xq, x_scale, qx, h, h_scale, qh, y, order, tiles, most_tiles)
    if isinstance(config, HopperConfig):
        _start_on_hopper(problem, args, (w1, w2), config, work)
    else:
        _start_tiled(problem, args, (w1, w2), config, work)

    start(
        routing.weighted_sum,
        tokens * cdiv(hidden, routing.SUM_BLOCK.value),
        y=y,
        ids=ids,
        expert_map=expert_map,
        topk_weights=args.topk_weights,
        out=out,
        out_stride=out.stride(0),
        R=route,
        HIDDEN=hidden,
        OVERLAP=overlap,
        warps=4,
        overlap=overlap,
    )
