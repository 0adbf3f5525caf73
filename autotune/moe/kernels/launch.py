"""Launches the MoE layer. Nothing here reads from the device, so a call can be captured in a CUDA graph."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autotune.compat.kernel_steps import suits_tma
from autotune.device import Device
from autotune.moe.arguments import MoEArguments, Quantised
from autotune.moe.config import DirectConfig, HopperConfig, HopperFp8Config, TiledConfig
from autotune.moe.defaults import default_tiled
from autotune.moe.kernels import routing
from autotune.moe.kernels.launch_direct import launch_direct
from autotune.moe.kernels.launch_gemms import Work, rounded, start_in_fp8, start_on_hopper, start_tiled, suits_hopper
from autotune.moe.kernels.layout import Routing, Weights, describe_weights
from autotune.moe.packing import STEP
from autotune.moe.problem import MoEProblem
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.runtime.launching import cacheable, scratch, start


def matrices_of(
    problem: MoEProblem, args: MoEArguments, interleaved: bool = False, turn: int = 0
) -> tuple[Weights, Weights]:
    block = problem.format.blocks(problem)[0]
    w1 = describe_weights(args.w1, args.w1_scale, problem.intermediate, block, problem.dtype, interleaved)
    return replace(w1, turn=turn), describe_weights(args.w2, args.w2_scale, problem.hidden, block, problem.dtype)


@cacheable
def launch(
    problem: MoEProblem,
    args: MoEArguments,
    config: Config,
    out: Tensor,
    device: Device,
    interleaved: bool = False,
    turn: int = 0,
) -> None:
    """Only the last kernel writes `out`, after the last read of `x`, so the two may be one tensor.

    `interleaved` and `turn` give the order of w1's rows, as `layout.Weights` has it.
    """
    w1, w2 = matrices_of(problem, args, interleaved, turn)
    if type(config) is HopperConfig and (interleaved or not suits_hopper(args)):
        config = default_tiled(problem, len(args.x), device)
    if isinstance(config, DirectConfig):
        launch_direct(problem, args, w1, w2, config, out)
    else:
        assert isinstance(config, TiledConfig | HopperConfig)
        _launch_sorted(problem, args, w1, w2, config, out, device)


def most_scratch_bytes(problem: MoEProblem, tokens: int) -> int:
    """No config needs more for a step of up to this many tokens."""
    hidden, inner = problem.hidden + 128, problem.intermediate + 128  # with padding, and a pair's place in the sort
    of_pair = max(2 * (hidden + inner), 4 * inner)  # sorted or direct; an fp8 row with its scales is less than halves
    if problem.activation_dtype:  # The activated rows are then held in fp8 too.
        of_pair += inner
    counts_and_gaps = 1024 * (problem.experts + 32)
    return tokens * (problem.topk * of_pair + 2 * hidden) + counts_and_gaps


def _ahead(w: Tensor, megabytes: int) -> dict[str, Any]:
    """Returns the sort's arguments for prefetching, which needs each expert's weights in one aligned block."""
    if not (megabytes and w.is_contiguous() and suits_tma(w)):
        return {"w": None, "EXPERT_BYTES": 0, "PREFETCHERS": 0}
    programs = (megabytes << 20) // routing.PREFETCH_BYTES.value
    return {"w": w, "EXPERT_BYTES": w.nbytes // len(w), "PREFETCHERS": programs}


def _launch_sorted(
    problem: MoEProblem,
    args: MoEArguments,
    w1: Weights,
    w2: Weights,
    config: TiledConfig | HopperConfig,
    out: Tensor,
    device: Device,
) -> None:
    x, ids, expert_map, overlap = args.x, args.topk_ids, args.expert_map, config.overlap
    (tokens, hidden), route = x.shape, Routing.of(problem)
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
    if config.rounds:
        xq, x_scale = rounded(x, w1.k, None, overlap)
    elif w1.code and isinstance(config, TiledConfig):
        qx = Quantised(STEP, interlaced=config.unpack != "scaled")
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
        "ROUTING": route,
        "BINS": bins,
        "PROGRAMS": sorters,
        "BLOCK_M": config.block_m,
        "EVEN_UNIT": config.row_unit,
        "PDL": overlap,
    }
    rows: dict[str, Any] = {
        "x": x,
        "xq": xq,
        "x_scale": x_scale,
        "x_stride": x.stride(0),
        "QUANT": qx,
        "HIDDEN": hidden,
    }
    ahead = _ahead(args.w1, config.prefetch_mb)
    programs = sorters + ahead["PREFETCHERS"] + quantisers
    start(routing.count_and_quantise, programs, **sort, **rows, **ahead, warps=8, overlap=overlap)
    if sorters > 1:
        start(routing.place, sorters, **sort, warps=8, overlap=overlap)

    work = Work(xq, x_scale, qx, h, h_scale, qh, y, order, tiles, most_tiles)
    if isinstance(config, HopperFp8Config):
        start_in_fp8(problem, args, (w1, w2), config, work, device)
    elif isinstance(config, HopperConfig):
        start_on_hopper(problem, args, (w1, w2), config, work, device)
    else:
        start_tiled(problem, args, (w1, w2), config, work)

    start(
        routing.weighted_sum,
        tokens * cdiv(hidden, routing.SUM_BLOCK.value),
        y=y,
        ids=ids,
        expert_map=expert_map,
        topk_weights=args.topk_weights,
        out=out,
        out_stride=out.stride(0),
        addend=args.addend,
        scale=1.0 if args.scale is None else float(args.scale),
        ROUTING=route,
        HIDDEN=hidden,
        PDL=overlap,
        warps=4,
        overlap=overlap,
    )
