"""Times the whole MoE layer, routing ids in and summed output out, beside the real vLLM's. docs/benchmarks.md.

python benchmarks/moe_layer.py [SHAPE ...] [--routing uniform] [--csv FILE]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

import torch
import triton
from racing import Row, print_ratio, race, times, write_csv
from vllm_moe import VERSION, VllmLayer

import autotune
from autotune import device as devices
from autotune.kernels.moe.layout import MoEArguments
from autotune.measure import gate
from autotune.measure.roofline import measure_limits
from autotune.measure.timer import Timer
from autotune.targets.base import Case, Expected, Site
from autotune.targets.moe_inputs import ROUTINGS
from autotune.targets.moe_reference import Numerics, reference

SHAPES = {
    "qwen3-next-fp8": autotune.MoEProblem(512, 2048, 512, 10, "fp8"),
    "qwen3-next-fp8-tp4": autotune.MoEProblem(512, 2048, 128, 10, "fp8"),
    "deepseek-v3-fp8-tp8": autotune.MoEProblem(256, 7168, 256, 8, "fp8"),
    "qwen3-30b-bf16": autotune.MoEProblem(128, 2048, 768, 8, "bf16"),
    "mixtral-bf16-tp2": autotune.MoEProblem(8, 4096, 7168, 2, "bf16"),
}


def measure(shape: str, routing: str) -> list[Row]:
    problem, device = SHAPES[shape], devices.select("cuda")
    target, site = autotune.MoETarget(problem, routing), Site(device, torch.device(device.torch_name), seed=1234)
    limits, timer = measure_limits(device), Timer(site.tensors)
    peer = VllmLayer(problem, target.inputs(Case(1, routing), site))
    print(f"{shape}, {routing} routing; {device.name}, Triton {triton.__version__}, vLLM {VERSION}; {limits}")

    def ours(args: MoEArguments, config: object = None) -> torch.Tensor:
        return autotune.fused_moe(**args._asdict(), block_shape=problem.block_shape, config=config)

    rows = []
    for tokens in problem.buckets:
        draws = [target.inputs(Case(tokens, routing, draw), site) for draw in range(32 if tokens <= 16 else 8)]
        layers: dict[str, Callable[[MoEArguments], torch.Tensor]] = {
            "ours": ours,
            "default": partial(ours, config=problem.default_config(tokens, device)),
            "vllm": peer,
        }
        limit_us = mean(limits.time_us(target.cost(args)) for args in draws)
        row = {"shape": shape, "routing": routing, "tokens": tokens, "limit_us": limit_us}
        gate.check(ours(draws[0]), target.reference(draws[0], autotune.lookup(problem, tokens)))
        exact = Expected(reference(draws[0], problem.block_shape, Numerics()).value, 0)
        for name, layer in layers.items():
            row[f"{name}_error"] = gate.row_errors(layer(draws[0]), exact).mean().item()
        rows.append(row | race(timer, layers, draws))
        print(
            f"{tokens:5}  {times(rows[-1])}  error {row['ours_error']:.4f}, vLLM's {row['vllm_error']:.4f}", flush=True
        )
    print_ratio(rows, "our default", "default")
    print_ratio(rows, "what vLLM serves", "vllm")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join(SHAPES)}")
    parser.add_argument("--routing", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    parser.add_argument("--csv", type=Path)
    flags, rows = parser.parse_args(), []
    for shape in flags.shapes or SHAPES:
        for routing in flags.routing:
            rows += measure(shape, routing)
            write_csv(flags.csv, rows)


if __name__ == "__main__":
    main()
