"""Times the whole MoE layer, routing ids in and summed output out, beside the real vLLM's. docs/benchmarks.md.

python benchmarks/moe_layer.py [SHAPE ...] [--routing uniform] [--csv FILE]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from grouped_mm import GroupedMM
from shapes import MOE_SHAPES, grid_leaders, moe_draws
from timing import Row, announce, head_to_head, host_times_us, print_ratio, times, write_csv
from torch import Tensor

import autotune
from autotune import device as devices
from autotune.measure import correctness
from autotune.measure.roofline import measure_peak_rates
from autotune.measure.timer import Timer
from autotune.moe.arguments import MoEArguments
from autotune.moe.inputs import ROUTINGS
from autotune.moe.reference import reference
from autotune.target import Case, Expected, Site

Layer = Callable[[MoEArguments], Tensor]
ROUNDS = 9


def scratch_bytes(layer: Layer, args: MoEArguments) -> int:
    """The memory that a call takes beyond its result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_bytes = layer(args).nbytes
    return torch.cuda.max_memory_allocated() - before - result_bytes


def measure(shape: str, routing: str) -> list[Row]:
    problem, device = MOE_SHAPES[shape], devices.select("cuda")
    target, site = autotune.MoETarget(problem, routing), Site(device, torch.device(device.torch_name), seed=1234)
    rates, timer = measure_peak_rates(device), Timer(site.tensors)
    theirs = autotune.VllmProblem(**vars(problem))
    peer = theirs.adapter().Layer(theirs, target.inputs(Case(1, routing), site))
    announce(device, f"vLLM {theirs.version()}; {shape}, {routing} routing; {rates}")

    def ours(args: MoEArguments, config: object = None) -> Tensor:
        return autotune.fused_moe(**args._asdict(), block_shape=problem.block_shape, config=config)

    leaders, rows = grid_leaders(shape), []
    for tokens in problem.buckets_up_to(8192):
        draws = moe_draws(target, tokens, routing, site)
        layers: dict[str, Layer] = {
            "ours": ours,
            "default": partial(ours, config=problem.default_config(tokens, device)),
            "vllm": peer,
            "vllm_default": partial(peer, config=theirs.default_config(tokens, device)),
        }
        if problem.dtype == "bf16":
            layers["grouped_mm"] = partial(GroupedMM(problem).launch, config=autotune.Config(), device=device)
        limit_us = mean(rates.time_us(target.cost(args)) for args in draws)
        row = {"shape": shape, "routing": routing, "tokens": tokens, "limit_us": limit_us}
        correctness.check(ours(draws[0]), target.reference(draws[0], autotune.lookup(problem, tokens)))
        exact = Expected(reference(problem, draws[0]).value, 0)
        for name, layer in layers.items():
            row[f"{name}_error"] = correctness.row_errors(layer(draws[0]), exact).mean().item()
        for name, host_us in zip(("ours", "vllm"), host_times_us((ours, peer), draws[0]), strict=True):
            row[f"{name}_host_us"], row[f"{name}_scratch_bytes"] = host_us, scratch_bytes(layers[name], draws[0])
        nearest = leaders[min(tokens, max(leaders))]
        grid = {f"grid{nth}": partial(peer, config=config) for nth, config in enumerate(nearest)}
        for layer in grid.values():
            layer(draws[0])
        row |= head_to_head(timer, layers | grid, draws, ROUNDS)
        row["vllm_grid_us"], row["vllm_grid_spread_us"] = min(
            (row.pop(f"{name}_us"), row.pop(f"{name}_spread_us")) for name in grid
        )
        rows.append(row)
        print(f"{tokens:5}  {times(rows[-1])}", flush=True)
    standard = [row for row in rows if row["tokens"] in problem.buckets]
    print_ratio(standard, "our default", "default")
    print_ratio(standard, "what vLLM serves", "vllm")
    print_ratio(standard, "vLLM's best", "vllm", "vllm_default", "vllm_grid")
    if problem.dtype == "bf16":
        print_ratio(standard, "torch._grouped_mm", "grouped_mm")
    for cost, among in (("error", rows), ("host_us", rows), ("scratch_bytes", rows[-1:])):
        print(f"{cost}: at most {max(row[f'ours_{cost}'] / row[f'vllm_{cost}'] for row in among):.3f}x vLLM's")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join(MOE_SHAPES)}")
    parser.add_argument("--routing", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    parser.add_argument("--csv", type=Path)
    flags, rows = parser.parse_args(), []
    for shape in flags.shapes or MOE_SHAPES:
        for routing in flags.routing:
            rows += measure(shape, routing)
            write_csv(flags.csv, rows)


if __name__ == "__main__":
    main()
