"""The attention layers and batches that the benchmarks time."""

from types import ModuleType

import torch

import autotune
from autotune import DecodeProblem, MLAProblem, VarlenProblem
from autotune.attention.inputs import Batch, pooled_inputs
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import AttentionProblem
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
POOL_BYTES = 2 << 30


def ours(
    problem: AttentionProblem,
    longest: int,
    config: object,
    args: AttentionArguments,
    package: ModuleType = autotune,
    longest_k: int = 0,
) -> torch.Tensor:
    shared, pages = {"scale": args.scale, "config": config}, (args.block_table, args.seq_lens)
    options = {name: getattr(args, name) for name in ("q_scale", "k_scale", "v_scale", "softcap", "sinks")}
    options |= {"window": vars(problem).get("window")}
    if isinstance(problem, MLAProblem):
        options = {"q_scale": args.q_scale, "kv_scale": args.k_scale}
    shared |= {name: value for name, value in options.items() if value is not None}
    if isinstance(problem, MLAProblem):
        return package.mla_decode(args.q, args.k[:, :, 0], *pages, latent=problem.latent, **shared)
    if problem.op == "sparse-mla":
        return package.sparse_mla(args.q[:, 0], args.k[:, :, 0], args.block_table, latent=problem.latent, **shared)
    if isinstance(problem, VarlenProblem):
        k, v = (args.k, args.v) if problem.page_size else (args.k[0], args.v[0])
        offsets = args.cu_seqlens_q, args.cu_seqlens_k, longest, longest_k or longest
        return package.varlen_attention(
            args.q, k, v, *offsets, causal=problem.causal, block_table=args.block_table, **shared
        )
    return package.decode_attention(args.q, args.k, args.v, *pages, **shared)


def attention_draws(problem: AttentionProblem, case: str, lengths: list[int], site: Site) -> list[AttentionArguments]:
    """Short batches take more draws to leave the L2 cache cold."""
    is_ragged = isinstance(problem, VarlenProblem)
    count = 4 if is_ragged else 8 if sum(lengths) > 50_000 else 64
    batch = Batch(lengths, lengths if is_ragged else None)
    return [pooled_inputs(problem, batch, POOL_BYTES, site, (case, draw)) for draw in range(count)]
