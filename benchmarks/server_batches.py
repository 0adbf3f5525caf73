"""Times our attention, as it is served, beside FlashAttention-3 and FlashMLA on a server's batches.

python benchmarks/server_batches.py [SHAPE ...] [--tune] [--csv FILE]

A shape that ends in `+fp8` has an fp8 cache and fp8 queries. Its row also has our times with 16-bit queries, over that
cache and over a 16-bit one.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from attention_cases import POOL_BYTES, ours
from attention_peers import Peer, paged_fa3, paged_flashmla, paged_flashmla_fp8, sparse_flashmla
from timing import Row, announce, print_ratio, timed, times, write_csv

import autotune
from autotune import DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem
from autotune import device as devices
from autotune.attention import sparse
from autotune.attention.inputs import Batch, pooled_inputs, token_bytes
from autotune.attention.problem import MOST_QUERIES, AttentionProblem
from autotune.measure import correctness
from autotune.measure.timer import Timer
from autotune.registry import OPERATIONS
from autotune.target import Expected, Site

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


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.float() - exact).norm() / exact.norm())


def measure(problem: AttentionProblem, size: int, batch: Batch | None, site: Site, timer: Timer) -> Row:
    target, heads = OPERATIONS[problem.op].target(problem), problem.geometry()
    peers: dict[str, Peer]
    is_fp8 = problem.query_bytes == 1
    if batch is None:
        draws = [sparse.pooled_inputs(problem, size, problem.topk, site, draw) for draw in range(max(4, 64 // size))]
        peers = {"flashmla": sparse_flashmla}
    else:
        count = max(4, min(32, (400 << 20) // (sum(batch.keys) * token_bytes(problem))))  # to leave L2 cold
        draws = [pooled_inputs(problem, batch, POOL_BYTES, site, draw) for draw in range(count)]
        peers = {} if heads.values_in_keys and is_fp8 else {"fa3": paged_fa3(heads, batch, draws[0])}
        if heads.values_in_keys:
            peers["flashmla"] = paged_flashmla_fp8(draws[0]) if is_fp8 else paged_flashmla()
    served = partial(ours, problem, size, longest_k=max(batch.keys) if batch else 0)
    entrants = {
        "ours": partial(served, None),
        "portable": partial(served, problem.portable_config(size, site.device)),
        **peers,
    }
    expected, errors = target.reference(draws[0], None), {}
    for name, entrant in entrants.items():  # the peers too: one that was called wrongly could be fast for it
        result = entrant(draws[0]).reshape(expected.value.shape)
        correctness.check(result, Expected(expected.value, 0.15) if is_fp8 and name in peers else expected)
        errors[f"{name}_error_ppm"] = round(1e6 * relative_error(result, expected.value))
    recordings = {name: timer.record([partial(each, draw) for draw in draws]) for name, each in entrants.items()}
    alive = []  # A recording does not hold its inputs.
    for name, kv_dtype in {"wide_queries": "fp8", "wide_cache": None}.items() if is_fp8 and batch else ():
        wider = replace(problem, dtype="bf16", kv_dtype=kv_dtype)
        own = [pooled_inputs(wider, batch, POOL_BYTES, site, draw) for draw in range(len(draws))]
        calls = [partial(ours, wider, size, None, draw, longest_k=max(batch.keys)) for draw in own]
        correctness.check(calls[0](), OPERATIONS[problem.op].target(wider).reference(own[0], None))
        recordings[name] = timer.record(calls)
        alive.append(own)
    return timed(timer, recordings, rounds=7) | errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of: {', '.join(SHAPES)}")
    parser.add_argument("--tune", action="store_true", help="first tune each problem, into the user's folder")
    parser.add_argument("--csv", type=Path)
    flags, device, rows = parser.parse_args(), devices.select("cuda"), []
    announce(device)
    for shape in flags.shapes or SHAPES:
        cases, site = list(cases_of(SHAPES[shape])), Site(device, torch.device(device.torch_name), seed=1234)
        for problem in dict.fromkeys(problem for _, problem, _, _ in cases) if flags.tune else ():
            result = autotune.tune(OPERATIONS[problem.op].target(problem))
            print(f"{problem.command()}: {result.trials} configs in {result.seconds:.0f} s", flush=True)
        timer = Timer(site.tensors)
        for case, problem, size, batch in cases:
            rows.append({"shape": shape, "case": case} | measure(problem, size, batch, site, timer))
            print(f"{shape} {case:>16}  {times(rows[-1])}", flush=True)
            write_csv(flags.csv, rows)
        print_ratio(rows[-len(cases) :], "the faster peer", "fa3", "flashmla")
        site.kept.clear()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
