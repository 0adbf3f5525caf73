"""Starts the two grouped GEMMs, in Triton or in Gluon, on pairs that are sorted already."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.compat.kernel_steps import TensorDescriptor, suits_tma
from autotune.device import Device
from autotune.moe.arguments import MoEArguments, Quantised, Scales
from autotune.moe.config import HopperConfig, HopperFp8Config, TiledConfig
from autotune.moe.kernels import rounding, tiled, unpack
from autotune.moe.kernels.layout import Weights, describe_activation, scale_arguments
from autotune.moe.packing import STEP
from autotune.moe.problem import MoEProblem
from autotune.problem import cdiv, ceil_power_of_two
from autotune.runtime.launching import scratch, start


class Work(NamedTuple):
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


def rounded(rows: Tensor, width: int, tiles: Tensor | None, overlap: bool) -> tuple[Tensor, Tensor]:
    """Returns the first `width` columns in fp8, as 4-bit weights meet them, and each row's scale."""
    count, padded = len(rows), cdiv(width, STEP) * STEP
    result, scales = scratch(rows, (count, padded), torch.float8_e4m3fn), scratch(rows, (count,), torch.float32)
    block = ceil_power_of_two(padded, STEP, rounding.ELEMENTS)
    start(
        rounding.round_rows,
        cdiv(count, rounding.ELEMENTS // block),
        x=rows,
        rounded=result,
        scales=scales,
        tiles=tiles,
        count=count,
        x_stride=rows.stride(0),
        WIDTH=width,
        PADDED=padded,
        BLOCK_M=rounding.ELEMENTS // block,
        BLOCK=block,
        PDL=overlap,
        warps=4,
        overlap=overlap,
    )
    return result, scales


def _tiling(
    config: TiledConfig, gemm: str, w: Tensor, matrix: Weights, rows: Quantised, x: Tensor, paired: bool = False
) -> tuple[Tensor, tiled.Tiling, tiled.Tiling | None]:
    """Returns the weights as the GEMM ("up" or "down") takes them, how it is tiled, and how a tile of few rows is."""
    block_n, block_k, stages, swap, tma, tail = (
        getattr(config, f"{gemm}_{choice}") for choice in ("block_n", "block_k", "stages", "swap", "tma", "tail")
    )
    step_k = min(block_k, rows.group or 256)  # 256 is the longest side of a TMA box
    tma = tma and suits_tma(w) and not matrix.code and (paired or matrix.row_step == 1)
    if matrix.turn:  # A block must hold whole turns to be paired, or to be one box.
        paired, tma = paired and block_n >= matrix.turn, tma and block_n >= matrix.turn and w.is_contiguous()
    span = block_n * (config.down_walk if gemm == "down" else 1)
    tiling = tiled.Tiling(config.block_m, block_n, block_k, step_k, stages, swap, tma, config.overlap, paired, span)
    if matrix.code:
        half = "bf16" if x.dtype == torch.bfloat16 and not config.rounds else "f16"
        text = unpack.ptx_text(matrix.code, half) * (config.unpack == "ptx")
        # With a longer step, the compiler sends the unpacked weights through shared memory.
        tiling = replace(tiling, block_k=max(block_k, STEP), step_k=STEP, unpack=config.unpack, ptx=text)
    elif tma and matrix.turn:
        box = [block_n // matrix.turn, (1 + paired) * matrix.turn, step_k]
        w = TensorDescriptor.from_tensor(w.view(-1, 2 * matrix.turn, matrix.k), box)
    elif tma and paired:
        (experts, n, k), (by_expert, by_row, _) = w.shape, w.stride()
        shape, strides = [experts, n // 2, 2, k], [by_expert, matrix.row_step * by_row, matrix.up_row * by_row, 1]
        w = TensorDescriptor(w, shape, strides, [1, block_n, 2, step_k])
    elif tma:
        w = TensorDescriptor.from_tensor(w, [1, block_n, step_k])
    return w, tiling, replace(tiling, block_m=tail, swap=swap or tail < 64) if tail else None


def start_tiled(
    problem: MoEProblem, args: MoEArguments, matrices: tuple[Weights, Weights], config: TiledConfig, work: Work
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
        **scale_arguments(args.w1_scale),
        bias=args.w1_bias,
        order=order,
        tiles=tiles,
        h=h,
        h_scale=h_scale,
        x_stride=xq.stride(0),
        group=group,
        TOPK=problem.topk,
        MATRIX=w1,
        TILING=tiling,
        TAIL=tail,
        X_QUANT=qx,
        H_QUANT=qh,
        ACT=describe_activation(problem.activation_function),
        warps=config.up_warps,
        stages=tiling.stages,
        overlap=overlap,
    )

    if config.rounds:
        h, h_scale = rounded(h, w2.k, tiles, overlap)
    weights, tiling, tail = _tiling(config, "down", args.w2, w2, qh, x)
    group, blocks = config.down_group, cdiv(hidden, tiling.span)
    start(
        tiled.down,
        cdiv(most_tiles, group) * group * blocks,
        h=h,
        h_scale=h_scale,
        w=weights,
        **scale_arguments(args.w2_scale),
        bias=args.w2_bias,
        order=order,
        tiles=tiles,
        y=y,
        group=group,
        producers=producers,
        MATRIX=w2,
        TILING=tiling,
        TAIL=tail,
        H_QUANT=qh,
        warps=config.down_warps,
        stages=tiling.stages,
        overlap=overlap,
    )


def suits_hopper(args: MoEArguments) -> bool:
    """It copies 16 bytes at once, as TMA does. Of a stride that is no constant, Triton knows only if 16 divides it."""
    if not all(map(suits_tma, (args.x, args.w1, args.w2))) or args.x.stride(0) % 16:
        return False
    has_wide_scales = all(scale is None or scale.dtype == torch.float32 for scale in (args.w1_scale, args.w2_scale))
    return has_wide_scales and all(w.stride(0) % w.stride(1) == 0 for w in (args.w1, args.w2))


def start_on_hopper(
    problem: MoEProblem,
    args: MoEArguments,
    matrices: tuple[Weights, Weights],
    config: HopperConfig,
    work: Work,
    device: Device,
) -> None:
    from autotune.moe.kernels.hopper import describe, gemm_on_hopper  # importing Gluon takes a while
    from autotune.moe.kernels.hopper_items import Gemm

    def start_gemm(is_up: bool, matrix: Weights, group: int, x: Tensor, w: Tensor, **tensors: Any) -> None:
        weights = describe(w)
        set_rows, step_k = weights.block_shape
        blocks = matrix.n // (set_rows if is_up else 2 * set_rows)
        start(
            gemm_on_hopper,
            min(work.most_tiles * blocks, device.processors),
            x=x,
            x_stride=x.stride(0),
            w=weights,
            **tensors,
            order=work.order,
            tiles=work.tiles,
            MATRIX=matrix,
            GROUP=group,
            GEMM=Gemm(is_up, problem.topk, blocks, step_k, work.qx.largest),
            ACT=describe_activation(problem.activation_function),
            PDL=config.overlap,
            warps=4,
            overlap=config.overlap,
        )

    start_gemm(
        is_up=True,
        matrix=matrices[0],
        group=config.up_group,
        x=work.xq,
        x_scale=work.x_scale,
        w=args.w1,
        w_scale=args.w1_scale,
        bias=args.w1_bias,
        out=work.h,
        out_scale=work.h_scale,
    )
    start_gemm(
        is_up=False,
        matrix=matrices[1],
        group=config.down_group,
        x=work.h,
        x_scale=work.h_scale,
        w=args.w2,
        w_scale=args.w2_scale,
        bias=args.w2_bias,
        out=work.y,
        out_scale=None,
    )


def start_in_fp8(
    problem: MoEProblem,
    args: MoEArguments,
    matrices: tuple[Weights, Weights],
    config: HopperFp8Config,
    work: Work,
    device: Device,
) -> None:
    from autotune.moe.kernels.hopper_fp8.kernel import gemm_in_fp8  # importing Gluon takes a while
    from autotune.moe.kernels.hopper_items import Gemm

    def start_gemm(is_up: bool, matrix: Weights, group: int, scales: Scales, **tensors: Any) -> None:
        blocks = cdiv(matrix.rows, 2 * config.up_block_n)
        start(
            gemm_in_fp8,
            min(work.most_tiles * blocks, device.processors),
            **tensors,
            **scale_arguments(scales),
            order=work.order,
            tiles=work.tiles,
            MATRIX=matrix,
            group=group,
            GEMM=Gemm(is_up, problem.topk, blocks, STEP, torch.finfo(work.xq.dtype).max),
            ACT=describe_activation(problem.activation_function),
            PDL=config.overlap,
            warps=4,
            overlap=config.overlap,
        )

    w1, w2 = matrices
    first = {"x": work.xq, "x_scale": work.x_scale, "w": args.w1, "bias": args.w1_bias, "out": work.h}
    start_gemm(True, w1, config.up_group, args.w1_scale, **first)
    h, h_scale = rounded(work.h, w2.k, work.tiles, config.overlap)
    start_gemm(
        False, w2, config.down_group, args.w2_scale, x=h, x_scale=h_scale, w=args.w2, bias=args.w2_bias, out=work.y
    )
