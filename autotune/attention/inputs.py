"""Seeded attention inputs: the batches that are timed, and those that have broken production kernels."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import AttentionProblem, Heads
from autotune.attention.reference import seen
from autotune.problem import cdiv
from autotune.runtime.checks import DTYPES
from autotune.target import Site

CAPACITY = 131_072  # tokens in a timed request's block table, as a server captures it
LAYOUTS = ("apart", "head_major", "page_first", "interleaved")
PAGE_STRIDE_BYTES = 2_064_384  # of a cache that interleaves its layers


@dataclass(frozen=True)
class Batch:
    keys: Sequence[int]  # each request's length
    queries: Sequence[int] | None = None  # for ragged attention
    spare_tokens: int = 0  # queries after the last sequence


def _dtypes(problem: AttentionProblem, site: Site) -> tuple[torch.dtype, torch.dtype]:
    """Returns the types of the queries and of the cache."""
    fp8 = getattr(torch, site.device.arch.fp8_dtype or "float8_e4m3fn")
    queries = DTYPES.get(vars(problem)["dtype"], fp8)
    return queries, queries if problem.cache_bytes == 2 else fp8


def _fill(tensor: Tensor, generator: torch.Generator | None) -> Tensor:
    if not tensor.is_meta:
        for chunk in tensor.view(-1).split(1 << 25):
            chunk.copy_(torch.randn(chunk.shape, device=chunk.device, generator=generator))
    return tensor


def token_bytes(problem: AttentionProblem) -> int:
    heads = problem.geometry()
    return heads.kv_heads * (heads.key_dim + (0 if heads.values_in_keys else heads.value_dim)) * problem.cache_bytes


def _empty_cache(
    heads: Heads, pages: int, page_size: int, layout: str, dtype: torch.dtype, site: Site
) -> tuple[Tensor, Tensor]:
    """Both as [pages, page_size, kv_heads, width], whatever their order in memory."""
    widths = (heads.key_dim,) if heads.values_in_keys else (heads.key_dim, heads.value_dim)
    if layout in ("apart", "head_major"):  # all keys, then all values
        blocks = [
            torch.empty((pages, page_size * heads.kv_heads * width), dtype=dtype, device=site.tensors)
            for width in widths
        ]
    else:  # a page's keys, then its values; interleaved, then those of the other layers
        sizes = [page_size * heads.kv_heads * width for width in widths]
        stride = max(sum(sizes), PAGE_STRIDE_BYTES // dtype.itemsize if layout == "interleaved" else 0)
        blocks = list(torch.empty((pages, stride), dtype=dtype, device=site.tensors)[:, : sum(sizes)].split(sizes, 1))
    if layout == "head_major":
        caches = [block.unflatten(1, (heads.kv_heads, page_size, -1)).transpose(1, 2) for block in blocks]
    else:
        caches = [block.unflatten(1, (page_size, heads.kv_heads, -1)) for block in blocks]
    return caches[0], caches[-1][..., : heads.value_dim]


def _assemble(
    problem: AttentionProblem, batch: Batch, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None
) -> AttentionArguments:
    def indices(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=q.device)

    # Scores with a deviation of 2: a few keys then carry each row, so a wrong one shows.
    args = AttentionArguments(q, k, v, 2 * q.shape[-1] ** -0.5, table)
    if problem.cache_bytes == 1:
        scales = torch.linspace(0.7, 1.3, k.shape[2], device=q.device)
        args = args._replace(k_scale=scales, v_scale=scales if problem.geometry().values_in_keys else 4 / scales)
    if problem.query_bytes == 1:
        args = args._replace(q_scale=torch.linspace(1.2, 0.8, k.shape[2], device=q.device))
    if batch.queries is None:
        return args._replace(seq_lens=indices(batch.keys))
    offsets = (indices([0, *accumulate(lengths)]) for lengths in (batch.queries, batch.keys))
    return args._replace(cu_seqlens_q=next(offsets), cu_seqlens_k=next(offsets))


def _query_shape(heads: Heads, batch: Batch) -> tuple[int, ...]:
    tokens = (len(batch.keys), heads.queries) if batch.queries is None else (sum(batch.queries) + batch.spare_tokens,)
    return (*tokens, heads.kv_heads * heads.group, heads.key_dim)


def pooled_inputs(
    problem: AttentionProblem, batch: Batch, pool_bytes: int, site: Site, label: object
) -> AttentionArguments:
    """These are for timing. All batches draw their pages, or their run of packed keys, from one large pool."""
    heads, (q_dtype, kv_dtype), generator = problem.geometry(), _dtypes(problem, site), site.generator(label)
    tokens = pool_bytes // token_bytes(problem)
    if (problem, pool_bytes) not in site.kept:
        pages, page_size = (cdiv(tokens, heads.page_size), heads.page_size) if heads.page_size else (1, tokens)
        k, v = _empty_cache(heads, pages, page_size, "apart", kv_dtype, site)
        site.kept[problem, pool_bytes] = (
            _fill(k, site.generator("k")),
            v if heads.values_in_keys else _fill(v, site.generator("v")),
        )
    k, v = site.kept[problem, pool_bytes]
    shape = _query_shape(heads, batch)
    if (shape, q_dtype) not in site.kept:
        site.kept[shape, q_dtype] = _fill(k.new_empty(shape, dtype=q_dtype), site.generator(shape))
    if not heads.page_size:
        first = random.Random(repr(label)).randrange(tokens - sum(batch.keys) + 1)
        k, v = (cache[:, first : first + sum(batch.keys)] for cache in (k, v))
        return _assemble(problem, batch, site.kept[shape, q_dtype], k, v, None)
    columns = cdiv(max(CAPACITY, *batch.keys), heads.page_size)
    table = k.new_zeros((len(batch.keys), columns), dtype=torch.int32)
    if site.has_values:
        counts = torch.tensor([cdiv(length, heads.page_size) for length in batch.keys], device=k.device)
        places = (counts.cumsum(0) - counts)[:, None] + torch.arange(int(counts.max()), device=k.device)
        ids = 1 + torch.randperm(len(k) - 1, device=k.device, generator=generator)  # to vLLM, page 0 means none
        table[:, : places.shape[1]] = ids[places % len(ids)]
    return _assemble(problem, batch, site.kept[shape, q_dtype], k, v, table)


def far_pages(site: Site, itemsize: int) -> int:
    """Enough interleaved pages for offsets past 2^32 elements, or as many as half of the free memory holds."""
    wanted = ((1 << 32) + (1 << 28)) * itemsize
    # On a CPU, pages that are never touched cost no memory.
    room = torch.cuda.mem_get_info(site.tensors)[0] // 2 if site.tensors.type == "cuda" else wanted
    return min(wanted, room) // PAGE_STRIDE_BYTES


def hostile_inputs(problem: AttentionProblem, batch: Batch, layout: str, site: Site) -> AttentionArguments:
    """These are for checking. Whatever no query sees holds NaN, and pages that none sees are -1 in the table."""
    heads, (q_dtype, kv_dtype), generator = problem.geometry(), _dtypes(problem, site), site.generator(batch, layout)
    shape = _query_shape(heads, batch)
    if not heads.page_size:  # q, k and v are views of one tensor, as a fused projection leaves them
        sizes = [shape[1] * heads.key_dim, heads.kv_heads * heads.key_dim, heads.kv_heads * heads.value_dim]
        keys = sum(batch.keys)
        packed = _fill(
            torch.empty((max(shape[0], keys + 3), sum(sizes)), dtype=q_dtype, device=site.tensors), generator
        )
        q, k, v = packed.split(sizes, 1)
        k[keys:], v[keys:], q[shape[0] - batch.spare_tokens :] = torch.nan, torch.nan, torch.nan
        k, v = (each.unflatten(1, (heads.kv_heads, -1)).to(kv_dtype)[None] for each in (k, v))
        return _assemble(problem, batch, q[: shape[0]].unflatten(1, shape[1:]), k, v, None)

    size, queries = heads.page_size, batch.queries or [heads.queries] * len(batch.keys)
    ranges = [
        seen(heads, end - count, end - 1, 0, end) if count else (0, 0)
        for count, end in zip(queries, batch.keys, strict=True)
    ]
    used = [
        (request, page)
        for request, (low, high) in enumerate(ranges)
        if low < high
        for page in range(low // size, cdiv(high, size))
    ]
    rng, pages = random.Random(repr((site.seed, batch))), len(used) + 3
    is_far = (
        layout == "interleaved"
        and size * token_bytes(problem) <= PAGE_STRIDE_BYTES
        and pages <= far_pages(site, kv_dtype.itemsize)
    )
    if is_far:
        pages = far_pages(site, kv_dtype.itemsize)
    k, v = _empty_cache(
        heads, pages, size, "page_first" if layout == "interleaved" and not is_far else layout, kv_dtype, site
    )
    ids = [pages - 1, *rng.sample(range(1, pages - 1), max(0, len(used) - 1))][: len(used)]
    table = torch.full((len(batch.keys), cdiv(max(batch.keys), size) + 1), -1, dtype=torch.int32)
    is_seen = torch.zeros((len(used) + 1, size, 1, 1), dtype=torch.bool)
    for at, (request, page) in enumerate(used):
        table[request, page] = ids[at]
        is_seen[at, max(0, ranges[request][0] - page * size) : ranges[request][1] - page * size] = True
    touched = torch.tensor([*ids, 0], device=site.tensors)  # page 0 is where a stray index would land
    for cache in (k,) if heads.values_in_keys else (k, v):
        values = torch.randn((len(touched), *cache.shape[1:]), device=site.tensors, generator=generator)
        raw = torch.uint8 if kv_dtype.itemsize == 1 else kv_dtype
        if not is_far:
            cache.fill_(torch.nan)
        cache.view(raw)[touched] = values.masked_fill_(~is_seen.to(site.tensors), torch.nan).to(kv_dtype).view(raw)
    q = _fill(torch.empty(shape, dtype=q_dtype, device=site.tensors), generator)
    return _assemble(problem, batch, q, k, v, table.to(site.tensors))


def with_options(problem: AttentionProblem, args: AttentionArguments) -> AttentionArguments:
    """Adds each option of the operation's function that is no part of the problem."""
    heads, device = problem.geometry(), args.q.device
    args = args._replace(return_lse=True)
    if args.cu_seqlens_q is None:
        assert args.seq_lens is not None
        args = args._replace(seq_starts=args.seq_lens // 3)
    if heads.values_in_keys:
        return args
    return args._replace(softcap=3.0, sinks=torch.linspace(-2, 6, heads.kv_heads * heads.group, device=device))
