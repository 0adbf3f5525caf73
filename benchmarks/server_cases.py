"""The attention layers of served models, and the batches that a server gives them."""

from collections.abc import Iterator
from dataclasses import replace

from attention_cases import POOL_BYTES

from autotune import DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem
from autotune.attention import sparse
from autotune.attention.inputs import Batch, pooled_inputs, token_bytes
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import MOST_QUERIES, AttentionProblem
from autotune.target import Site

SHAPES = {
    "llama3-8b": DecodeProblem(32, 8, 128, page_size=64),
    "qwen3-next": DecodeProblem(16, 2, 256, page_size=576),
    "glm-4.5-tp4": DecodeProblem(24, 2, 128, page_size=64),
    "gpt-oss": DecodeProblem(64, 8, 64, page_size=64),
    "llama3-70b-tp8": DecodeProblem(8, 1, 128, page_size=64),
    "qwen3-14b": DecodeProblem(40, 8, 128, page_size=16),
    **{f"mla-{heads}": MLAProblem(heads) for heads in (16, 64, 128)},
    **{f"sparse-{heads}": SparseMLAProblem(heads) for heads in (8, 16, 64)},
}
_IN_FP8 = "llama3-8b", "qwen3-next", "glm-4.5-tp4", "gpt-oss", "mla-16", "mla-64", "mla-128"
SHAPES |= {f"{name}+fp8": replace(SHAPES[name], dtype="fp8", kv_dtype="fp8") for name in _IN_FP8}
CASES = {  # the queries and the keys of each request
    "1x4k": [(1, 4096)],
    "1x8k": [(1, 8192)],
    "8x8k": [(1, 8192)] * 8,
    "32x4k": [(1, 4096)] * 32,
    "128x4k": [(1, 4096)] * 128,
    "skewed": [(1, 32768)] + [(1, 512)] * 31,
    "speculative": [(4, 4096)] * 32,
    "prompt-8k": [(8192, 8192)],
    "prompts-8x1k": [(1024, 1024)] * 8,
    "chunk-2k-of-32k": [(2048, 32768)],
    "mixed-2k+64": [(1, 4096)] * 64 + [(2048, 2048)],
    "mixed-short+long": [(1, 32768)] * 4 + [(32, 32)],
    "cached-prefix": [(64, 32768)],
}
SPARSE_TOKENS = (1, 32, 128, 2048)


def cases_of(layer: AttentionProblem) -> Iterator[tuple[str, AttentionProblem, int, Batch | None]]:
    """Each with the problem that the vLLM plugin would ask for, and the size that chooses its config."""
    if isinstance(layer, SparseMLAProblem):
        yield from ((str(tokens), layer, tokens, None) for tokens in SPARSE_TOKENS)
        return
    for case, requests in CASES.items():
        queries, keys = zip(*requests, strict=True)
        if max(queries) <= MOST_QUERIES:
            yield case, replace(layer, queries=queries[0]), len(keys), Batch(keys)
        elif isinstance(layer, DecodeProblem):
            yield case, VarlenProblem(**layer.shape(), causal=True), max(queries), Batch(keys, queries)


def draws_of(problem: AttentionProblem, size: int, batch: Batch | None, site: Site) -> list[AttentionArguments]:
    """They are enough to leave the L2 cache cold."""
    if batch is None:
        return [sparse.pooled_inputs(problem, size, problem.topk, site, draw) for draw in range(max(4, 64 // size))]
    count = max(4, min(32, (400 << 20) // (sum(batch.keys) * token_bytes(problem))))
    return [pooled_inputs(problem, batch, POOL_BYTES, site, draw) for draw in range(count)]
