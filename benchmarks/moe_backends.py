"""Times `autotune.Experts`, as it is served, beside each of vLLM's back ends that starts. docs/benchmarks.md.

python benchmarks/moe_backends.py [SHAPE ...] [--backends humming,triton] [--all-buckets] [--fp8-rows] [--csv FILE]

With `--fp8-rows`, 4-bit weights multiply fp8 rows, in ours and in Humming. `wide_rows` is then ours without that.
The back end `flashinfer_gemms` is for bf16, and is that of `flashinfer_gemms.py`.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from flashinfer_gemms import FlashInferGemms
from shapes import MOE_SHAPES, PACKED_SHAPES
from timing import Row, announce, head_to_head, print_ratio, times, write_csv
from torch import Tensor

import autotune
from autotune import device as devices
from autotune.engines.baseline_moe import load_experts
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.moe import baseline as moe
from autotune.errors import summary
from autotune.measure import correctness
from autotune.measure.roofline import measure_peak_rates
from autotune.measure.timer import Timer
from autotune.moe.arguments import MoEArguments
from autotune.moe.experts import experts_of
from autotune.moe.inputs import make_inputs
from autotune.moe.reference import reference
from autotune.target import Case, Expected, Site

SHAPES = PACKED_SHAPES | MOE_SHAPES
TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
GEMMS = "flashinfer_gemms"
Draw = tuple[MoEArguments, Tensor]  # with the router's scores that lead to its choices
Layer = Callable[[Draw], Tensor]


def draw(problem: autotune.MoEProblem, tokens: int, nth: int, site: Site) -> Draw:
    args = moe.with_one_global_scale(make_inputs(problem, Case(tokens, "uniform", nth), site))
    scores = args.topk_weights.new_full((tokens, problem.routed_experts), -1e4)
    return args, scores.scatter_(1, args.topk_ids.long(), args.topk_weights.log())


def run_ours(experts: autotune.Experts, step: Draw) -> Tensor:
    return experts(step[0].x, step[0].topk_weights, step[0].topk_ids)


def run_theirs(layer: Any, step: Draw) -> Tensor:
    """A back end that routes by itself has its top-k in its time. One that pads the rows has that too."""
    (args, scores), hidden = step, step[0].x.shape[1]
    x = torch.nn.functional.pad(args.x, (0, extra)) if (extra := layer.moe_config.hidden_dim - hidden) else args.x
    if layer.quant_method.is_monolithic:
        return layer.forward_monolithic(x, scores)[:, :hidden]
    return layer.forward_modular(x, args.topk_weights, args.topk_ids)[:, :hidden]


def peers(problem: autotune.MoEProblem, sample: Draw, flags: Sequence[str]) -> dict[str, Layer]:
    """Those that start. The sample is the largest step, since vLLM's workspace must not move under a graph."""
    config, started = lone_layer.start(sample[0].x.dtype), {}
    for flag in flags:
        try:
            layer = moe.build(problem, config, flag).routed_experts
            load_experts(layer, sample[0], problem, moe.is_gpt_oss(problem))
            layer._ensure_moe_quant_config_init()
            if sample[0].expert_map is not None:
                layer._expert_map.copy_(sample[0].expert_map)
            run_theirs(layer, sample)
            started[flag] = partial(run_theirs, layer)
        except Exception as error:
            print(f"{flag} did not start: {summary(error)}", flush=True)
    return started


def measure(shape: str, flags: Sequence[str], sizes: Sequence[int], activation_dtype: str | None) -> list[Row]:
    problem, device, rows = SHAPES[shape], devices.select("cuda"), []
    site = Site(device, torch.device(device.torch_name), seed=1234)
    rates, timer, largest = measure_peak_rates(device), Timer(site.tensors), draw(problem, sizes[-1], 0, site)
    experts, theirs = (
        experts_of(replace(problem, activation_dtype=activation_dtype), largest[0]),
        peers(problem, largest, [flag for flag in flags if flag != GEMMS]),
    )
    ours = {"ours": experts} | ({"wide_rows": experts_of(problem, largest[0])} if activation_dtype else {})
    gemms = FlashInferGemms(problem, largest[0]) if GEMMS in flags and problem.dtype == "bf16" else None
    for tokens in sizes:
        draws = [draw(problem, tokens, nth, site) for nth in range(32 if tokens <= 16 else 8 if tokens <= 256 else 2)]
        if gemms:
            fastest = gemms.fastest(timer, [args for args, _ in draws])
            theirs[GEMMS] = lambda step, run=fastest: run(step[0])
        layers = {name: partial(run_ours, each) for name, each in ours.items()} | theirs
        limit_us = mean(rates.time_us(autotune.MoETarget(problem).cost(args)) for args, _ in draws)
        row: Row = {"shape": shape, "tokens": tokens, "limit_us": limit_us}
        exact = Expected(
            reference(problem, draws[0][0]).value, 0.15 if "fp8" in (problem.dtype, activation_dtype) else 0.03
        )
        for name, layer in layers.items():  # the peers too: one that was called wrongly could be fast for it
            correctness.check(result := layer(draws[0]), exact)
            row[f"{name}_error_ppm"] = round(1e6 * correctness.row_errors(result, exact).mean().item())
        rows.append(row | head_to_head(timer, layers, draws, rounds=7))
        print(f"{shape} {tokens:5}  {times(rows[-1])}", flush=True)
    if theirs:
        print_ratio(rows, f"the fastest of {', '.join(theirs)}", *theirs)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join(SHAPES)}")
    parser.add_argument("--backends", default="triton,humming,deep_gemm,marlin,flashinfer_cutlass")
    parser.add_argument("--all-buckets", action="store_true", help="the 18 that are tuned, and 8192")
    parser.add_argument("--fp8-rows", action="store_const", const="fp8")
    parser.add_argument("--csv", type=Path)
    flags, rows = parser.parse_args(), []
    if flags.fp8_rows:
        os.environ["VLLM_HUMMING_INPUT_QUANT_CONFIG"] = '{"dtype": "float8e4m3"}'
    announce(devices.select("cuda"))
    for shape in flags.shapes or PACKED_SHAPES:
        sizes = SHAPES[shape].buckets_up_to(TOKENS[-1]) if flags.all_buckets else TOKENS
        with torch.no_grad():
            rows += measure(shape, flags.backends.split(","), sizes, flags.fp8_rows)
        write_csv(flags.csv, rows)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
