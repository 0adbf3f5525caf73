"""Times our attention kernels, as they are served, beside vLLM's and FlashAttention. docs/benchmarks.md.

python benchmarks/attention.py [SHAPE ...] [--csv FILE]
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import vllm
from attention_cases import DECODE_CASES, SHAPES, VARLEN_CASES, attention_draws, ours
from attention_peers import decode_peers, varlen_peers
from timing import Row, announce, head_to_head, print_ratio, times, write_csv

import autotune
from autotune import VarlenProblem
from autotune import device as devices
from autotune.measure import correctness
from autotune.measure.roofline import PeakRates, measure_peak_rates
from autotune.measure.timer import Timer
from autotune.target import Site


def measure(shape: str, rates: PeakRates) -> list[Row]:
    problem, device, rows = SHAPES[shape], devices.select("cuda"), []
    target, site = autotune.AttentionTarget(problem), Site(device, torch.device(device.torch_name), seed=1234)
    timer, is_ragged = Timer(site.tensors), isinstance(problem, VarlenProblem)
    print(shape)
    for case, lengths in (VARLEN_CASES if is_ragged else DECODE_CASES).items():
        draws, longest = attention_draws(problem, case, lengths, site), max(lengths)
        default = problem.default_config(longest if is_ragged else len(lengths), device)
        entrants = {
            "ours": partial(ours, problem, longest, None),
            "default": partial(ours, problem, longest, default),
            **(varlen_peers(problem.geometry(), longest) if is_ragged else decode_peers(problem.geometry(), draws[0])),
        }
        expected, cost = target.reference(draws[0], default), target.cost(draws[0])
        for entrant in entrants.values():  # the peers too: one that was called wrongly could be fast for it
            correctness.check(entrant(draws[0]).view(expected.value.shape), expected)
        row = {"shape": shape, "case": case, "bytes": int(cost.bytes), "limit_us": rates.time_us(cost)}
        rows.append(row | head_to_head(timer, entrants, draws))
        print(f"{case:>9}  {times(rows[-1])}", flush=True)
    print_ratio(rows, "our default", "default")
    print_ratio(rows, "FlashAttention-3", "fa3")
    if is_ragged:
        print_ratio(rows, "PyTorch's FlashAttention-2", "fa2")
    else:
        print_ratio(rows, "vLLM's better Triton kernel", "split_kv", "unified")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join(SHAPES)}")
    parser.add_argument("--csv", type=Path)
    flags, device, rows = parser.parse_args(), devices.select("cuda"), []
    rates = measure_peak_rates(device)
    announce(device, f"vLLM {vllm.__version__}; {rates}")
    for shape in flags.shapes or SHAPES:
        rows += measure(shape, rates)
        write_csv(flags.csv, rows)


if __name__ == "__main__":
    main()
