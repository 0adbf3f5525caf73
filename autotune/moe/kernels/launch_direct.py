"""Starts the two kernels of the structure `direct`."""

from typing import Any

import torch
from torch import Tensor

from autotune.moe.arguments import MoEArguments
from autotune.moe.config import DirectConfig
from autotune.moe.kernels import direct, packed_direct, unpack
from autotune.moe.kernels.layout import Routing, Weights, describe_activation, scale_arguments
from autotune.moe.problem import MoEProblem
from autotune.problem import cdiv
from autotune.runtime.launching import scratch, start


def _blocks(config: DirectConfig, gemm: str, matrix: Weights) -> dict[str, Any]:
    block_n, block_k, warps, registers = (
        getattr(config, f"{gemm}_{choice}") for choice in ("block_n", "block_k", "warps", "registers")
    )
    blocks = {"BLOCK_N": block_n, "BLOCK_K": block_k, "PDL": config.overlap, "warps": warps, "registers": registers}
    if not matrix.code:
        return blocks
    runs = block_k // unpack.RUN.value
    teams = max(1, min(block_n, 32 * warps // runs))
    return {**blocks, "TEAMS": packed_direct.Lanes(runs, teams, block_n // teams)}


def launch_direct(
    problem: MoEProblem, args: MoEArguments, w1: Weights, w2: Weights, config: DirectConfig, out: Tensor
) -> None:
    x, tokens = args.x, args.x.shape[0]
    pairs, route = tokens * problem.topk, Routing.of(problem)
    h = scratch(x, (pairs, problem.intermediate), torch.float32 if w1.code else x.dtype)

    start(
        packed_direct.packed_gate_up if w1.code else direct.direct_gate_up,
        pairs * cdiv(w1.n, config.up_block_n),
        x=x,
        w=args.w1,
        **scale_arguments(args.w1_scale),
        bias=args.w1_bias,
        a1_scale=args.a1_scale,
        a2_scale=args.a2_scale,
        ids=args.topk_ids,
        expert_map=args.expert_map,
        h=h,
        x_stride=x.stride(0),
        ROUTING=route,
        MATRIX=w1,
        QUANT=problem.format.quantised_rows(problem, args.w1, 0),
        ACT=describe_activation(problem.activation_function),
        **_blocks(config, "up", w1),
        TOGETHER=config.together,
        overlap=config.overlap,
    )
    start(
        packed_direct.packed_down if w1.code else direct.direct_down,
        tokens * cdiv(w2.n, config.down_block_n),
        h=h,
        w=args.w2,
        **scale_arguments(args.w2_scale),
        bias=args.w2_bias,
        ids=args.topk_ids,
        expert_map=args.expert_map,
        topk_weights=args.topk_weights,
        out=out,
        out_stride=out.stride(0),
        addend=args.addend,
        scale=1.0 if args.scale is None else float(args.scale),
        ROUTING=route,
        MATRIX=w2,
        **_blocks(config, "down", w2),
        TOGETHER=config.together,
        overlap=config.overlap,
    )
