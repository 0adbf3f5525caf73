"""Starts the two kernels of the structure `direct`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.moe.arguments import MoEArguments
from autotune.moe.config import DirectConfig
from autotune.moe.kernels import direct, packed_direct, unpack
from autotune.moe.kernels.layout import Routing, Weights, describe_activation, scale_arguments
from autotune.moe.problem import MoEProblem
from autotune.problem import cdiv
from autotune.runtime.launching import scratch, start


class Shared(NamedTuple):
    """A shared expert that runs with the routed ones of a single token. It has their shape and format, and no bias."""

    args: MoEArguments  # Only its weights and their scales count, as those of a layer with one expert.
    w1: Weights
    w2: Weights
    gate: Tensor | None  # [hidden], contiguous
    out: Tensor | None  # for its row; without this, that is added to the layer's result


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
    problem: MoEProblem,
    args: MoEArguments,
    w1: Weights,
    w2: Weights,
    config: DirectConfig,
    out: Tensor,
    shared: Shared | None = None,
) -> None:
    x, tokens = args.x, args.x.shape[0]
    pairs, route = tokens * problem.topk + bool(shared), Routing.of(problem)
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
        shared_w=shared and shared.args.w1,
        shared_scale=shared and shared.args.w1_scale,
        shared_gate=shared and shared.gate,
        SHARED=shared and shared.w1,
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
        shared_w=shared and shared.args.w2,
        shared_scale=shared and shared.args.w2_scale,
        shared_out=shared and shared.out,
        SHARED=shared and shared.w2,
        TOGETHER=config.together,
        overlap=config.overlap,
    )
