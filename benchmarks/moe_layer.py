"""Times the whole MoE layer, routing ids in and summed output out, beside the real vLLM's. docs/benchmarks.md.

python benchmarks/moe_layer.py [--shape qwen3-next-fp8] [--routing uniform] [--csv FILE]
"""

import argparse
import csv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import torch
import triton
from vllm_moe import VERSION, VllmLayer

import autotune
from autotune import device as devices
from autotune.kernels.moe.layout import MoEArguments
from autotune.measure import gate
from autotune.measure.roofline import measure_limits
from autotune.measure.timer import Timer, summarise
from autotune.targets.base import Case, Expected, Site
from autotune.targets.moe_reference import Numerics, reference

SHAPES = {
    "qwen3-next-fp8": autotune.MoEProblem(512, 2048, 512, 10, "fp8"),
    "qwen3-next-fp8-tp4": autotune.MoEProblem(512, 2048, 128, 10, "fp8"),
    "deepseek-v3-fp8-tp8": autotune.MoEProblem(256, 7168, 256, 8, "fp8"),
    "qwen3-30b-bf16": autotune.MoEProblem(128, 2048, 768, 8, "bf16"),
    "mixtral-bf16-tp2": autotune.MoEProblem(8, 4096, 7168, 2, "bf16"),
}
ROUNDS = 15


def measure(shape: str, routing: str) -> list[dict[str, float]]:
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
        row = {"tokens": tokens, "limit_us": mean(limits.time_us(target.cost(args)) for args in draws)}
        gate.check(ours(draws[0]), target.reference(draws[0], autotune.lookup(problem, tokens)))
        exact = Expected(reference(draws[0], problem.block_shape, Numerics()).value, 0)
        for name, layer in layers.items():
            row[f"{name}_error"] = gate.row_errors(layer(draws[0]), exact).mean().item()
        recordings = [timer.record([partial(layer, args) for args in draws]) for layer in layers.values()]
        for name, samples in zip(layers, timer.race(recordings, ROUNDS).T, strict=True):
            timing = summarise(samples)
            row[f"{name}_us"], row[f"{name}_spread_us"] = timing.time_us, timing.spread_us
        rows.append(row)
        times = "  ".join(f"{name} {row[f'{name}_us']:7.1f} ±{row[f'{name}_spread_us']:4.1f}" for name in layers)
        print(
            f"{tokens:5}  {times}  limit {row['limit_us']:6.1f}  {row['vllm_us'] / row['ours_us']:.3f}x vLLM  "
            f"error {row['ours_error']:.4f} against {row['vllm_error']:.4f}",
            flush=True,
        )
    for name in ("default", "vllm"):
        ratios = [row[f"{name}_us"] / row["ours_us"] for row in rows]
        print(f"against {name}: geometric mean {geometric_mean(ratios):.3f}x, worst bucket {min(ratios):.3f}x")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-next-fp8")
    parser.add_argument("--routing", choices=("uniform", "skewed"), default="uniform")
    parser.add_argument("--csv", type=Path)
    flags = parser.parse_args()
    rows = measure(flags.shape, flags.routing)
    if flags.csv:
        with flags.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows({name: round(value, 4) for name, value in row.items()} for row in rows)


if __name__ == "__main__":
    main()
