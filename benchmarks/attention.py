"""Times our attention kernels, as they are served, beside vLLM's and FlashAttention. docs/benchmarks.md.

python benchmarks/attention.py [SHAPE ...] [--csv FILE]
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import vllm
from attention_peers import decode_peers, varlen_peers
from timing import Row, announce, head_to_head, print_ratio, times, write_csv

import autotune
from autotune import DecodeProblem, MLAProblem, VarlenProblem
from autotune import device as devices
from autotune.attention.inputs import Batch, pooled_inputs
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import AttentionProblem
from autotune.measure import correctness
from autotune.measure.roofline import PeakRates, measure_peak_rates
from autotune.measure.timer import Timer
from autotune.target import Site

SHAPES = {
    "llama3-8b": DecodeProblem(32, 8, 128, page_size=16),
    "qwen3-30b": DecodeProblem(32, 4, 128, page_size=16),
    "qwen3-next": DecodeProblem(16, 2, 256, page_size=544),
    "deepseek-v3-tp8": MLAProblem(16, 512, 64, 64),
    "mistral-small-4-tp2": MLAProblem(16, 256, 64, 64),
    "varlen-72": VarlenProblem(16, 16, 72),
    "varlen-128-causal": VarlenProblem(16, 16, 128, causal=True),
}
EVEN = ((1, 1024), (1, 8192), (1, 65536), (8, 1024), (8, 8192), (32, 4096), (128, 1024), (128, 4096))
DECODE_CASES = {f"{batch}x{keys}": [keys] * batch for batch, keys in EVEN} | {"mixed": [32768] + [512] * 31}
VARLEN_CASES = {
    "16x1024": [1024] * 16,
    "4x4096": [4096] * 4,
    "64-4096": [64 + (4096 - 64) * (11 * nth % 32) // 31 for nth in range(32)],  # evenly spaced, and shuffled
}
POOL_BYTES = 6 << 30


def ours(problem: AttentionProblem, longest: int, config: object, args: AttentionArguments) -> torch.Tensor:
    shared, pages = {"scale": args.scale, "config": config}, (args.block_table, args.seq_lens)
    if isinstance(problem, MLAProblem):
        return autotune.mla_decode(args.q, args.k[:, :, 0], *pages, latent=problem.latent, **shared)
    if isinstance(problem, VarlenProblem):
        offsets = args.cu_seqlens_q, args.cu_seqlens_k, longest, longest
        return autotune.varlen_attention(args.q, args.k[0], args.v[0], *offsets, causal=problem.causal, **shared)
    return autotune.decode_attention(args.q, args.k, args.v, *pages, **shared)


def measure(shape: str, rates: PeakRates) -> list[Row]:
    problem, device, rows = SHAPES[shape], devices.select("cuda"), []
    target, site = autotune.AttentionTarget(problem), Site(device, torch.device(device.torch_name), seed=1234)
    timer, is_ragged = Timer(site.tensors), isinstance(problem, VarlenProblem)
    print(shape)
    for case, lengths in (VARLEN_CASES if is_ragged else DECODE_CASES).items():
        batch, longest = Batch(lengths, lengths if is_ragged else None), max(lengths)
        count = 4 if is_ragged else 8 if sum(lengths) > 50_000 else 64
        draws = [pooled_inputs(problem, batch, POOL_BYTES, site, (case, draw)) for draw in range(count)]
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
