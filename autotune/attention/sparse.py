"""Sparse MLA as a target. Its batches are rows of indices, so it has inputs, a reference and a cost of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autotune.attention.inputs import PAGE_STRIDE_BYTES, far_pages
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import SCALED_COLUMNS, SparseMLAProblem
from autotune.attention.target import POOL_BYTES, AttentionTarget
from autotune.problem import cdiv
from autotune.runtime.checks import DTYPES
from autotune.target import Case, Cost, Site

MOST_DECODES = 256  # a timed batch with more tokens is a chunk of one prompt
_CONTEXT = 32_768  # tokens of a request, among which the indexer chooses
_ELEMENTS = 1 << 25  # of keys in float32, at one time


def _random_keys(problem: SparseMLAProblem, count: int, site: Site, generator: torch.Generator | None) -> Tensor:
    """Returns the keys as rows of bytes."""
    rows = torch.randn((count, problem.latent + problem.rope), device=site.tensors, generator=generator)
    if not problem.kv_dtype:
        return rows.to(DTYPES[problem.dtype]).view(torch.uint8)
    scales = 0.5 + torch.rand((count, problem.latent // SCALED_COLUMNS), device=site.tensors, generator=generator)
    parts = (32 * rows[:, : problem.latent]).to(torch.float8_e4m3fn), scales / 32, rows[:, problem.latent :].bfloat16()
    return torch.cat([part.view(torch.uint8) for part in parts if part.numel()], -1)


def _unpacked(problem: SparseMLAProblem, rows: Tensor) -> Tensor:
    """Returns the keys in float32.

    Every kernel rounds a packed latent to bf16 before it multiplies, so this does too.
    """
    if not problem.kv_dtype:
        return rows.float()
    rope_at = problem.key_bytes - 2 * problem.rope
    codes = rows[..., : problem.latent].view(torch.float8_e4m3fn).float().unflatten(-1, (-1, SCALED_COLUMNS))
    latents = (codes * rows[..., problem.latent : rope_at].view(torch.float32)[..., None]).flatten(-2).bfloat16()
    return torch.cat([latents, rows[..., rope_at:].view(torch.bfloat16)], -1).float()


def _assemble(problem: SparseMLAProblem, cache: Tensor, indices: Tensor, site: Site) -> AttentionArguments:
    shape = len(indices), 1, problem.heads, problem.latent + problem.rope
    if shape not in site.kept:
        site.kept[shape] = site.randn(*shape, dtype=DTYPES[problem.dtype])
    keys = (cache if problem.kv_dtype else cache.view(DTYPES[problem.dtype])).unsqueeze(2)
    return AttentionArguments(site.kept[shape], keys, keys[..., : problem.latent], 2 * shape[-1] ** -0.5, indices.int())


def pooled_inputs(problem: SparseMLAProblem, tokens: int, chosen: int, site: Site, label: object) -> AttentionArguments:
    """These are for timing.

    Each token chooses so many keys in its request's pages, which lie anywhere in one large pool.
    """
    size, generator = problem.page_size, site.generator(label)
    pages = cdiv((1 << 20 if site.device.is_interpreter else POOL_BYTES) // problem.key_bytes, size)
    if problem not in site.kept:
        pool = torch.empty((pages * size, problem.key_bytes), dtype=torch.uint8, device=site.tensors)
        filler = site.generator("keys")
        for chunk in pool.split(_ELEMENTS // problem.key_bytes) if site.has_values else ():
            chunk.copy_(_random_keys(problem, len(chunk), site, filler))
        site.kept[problem] = pool.unflatten(0, (pages, size))
    indices = torch.full((tokens, problem.topk), -1, device=site.tensors)
    if site.has_values:
        shape = tokens if tokens <= MOST_DECODES else 1, cdiv(_CONTEXT, size)
        table = torch.randint(pages, shape, device=site.tensors, generator=generator).expand(tokens, -1)
        position = torch.randint(_CONTEXT, (tokens, chosen), device=site.tensors, generator=generator)
        indices[:, :chosen] = table.gather(1, position // size) * size + position % size
    return _assemble(problem, site.kept[problem], indices, site)


def hostile_inputs(problem: SparseMLAProblem, tokens: int, is_interleaved: bool, site: Site) -> AttentionArguments:
    """These are for checking. Keys that no token chose hold NaN, and each row has its own share of holes, up to all."""
    size, generator = problem.page_size, site.generator(tokens, is_interleaved)
    page_bytes, used = size * problem.key_bytes, cdiv(2 * problem.topk, size)
    pages, stride = used + 3, page_bytes
    if is_interleaved and page_bytes <= PAGE_STRIDE_BYTES and pages <= far_pages(site, problem.cache_bytes):
        pages, stride = min(far_pages(site, problem.cache_bytes), (1 << 31) // size), PAGE_STRIDE_BYTES
    cache = torch.empty((pages, stride), dtype=torch.uint8, device=site.tensors)[:, :page_bytes].unflatten(
        1, (size, -1)
    )
    own = torch.linspace(pages - 1, 1, used, device=site.tensors, dtype=torch.float64).long()
    cache[0], cache[own] = 255, 255  # NaN in each type; page 0 is where a stray index would land
    slots = (own[:, None] * size + torch.arange(size, device=site.tensors)).flatten()[::2]
    cache[slots // size, slots % size] = _random_keys(problem, len(slots), site, generator)
    indices = slots[torch.randint(len(slots), (tokens, problem.topk), device=site.tensors, generator=generator)]
    row = torch.arange(tokens, device=site.tensors)[:, None] % 5
    column = torch.arange(problem.topk, device=site.tensors)
    holes = torch.rand(indices.shape, device=site.tensors, generator=generator) < 0.3
    holes = (row == 0) & holes | (row == 1) | (row == 2) & (column < problem.topk - 3) | (row == 3) & (column > 6)
    return _assemble(problem, cache, indices.masked_fill_(holes, -1), site)


def reference(problem: SparseMLAProblem, args: AttentionArguments) -> tuple[Tensor, Tensor]:
    """Returns the result and the log-sum-exp."""
    assert args.block_table is not None
    step, size, results = max(1, _ELEMENTS // (problem.topk * args.q.shape[-1])), problem.page_size, []
    for q, indices in zip(args.q.split(step), args.block_table.long().split(step), strict=True):
        holes, slots = indices < 0, indices.clamp(min=0)
        keys = _unpacked(problem, args.k[slots // size, slots % size, 0]).masked_fill_(holes[..., None], 0)
        scores = torch.einsum("tqhd,tkd->tqhk", q.float() * args.scale, keys)
        log_sum = scores.masked_fill_(holes[:, None, None], -torch.inf).logsumexp(-1)
        weights = scores.sub_(log_sum.nan_to_num(neginf=0.0)[..., None]).exp_()
        results.append((torch.einsum("tqhk,tkd->tqhd", weights, keys[..., : problem.latent]), log_sum))
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])


@dataclass(frozen=True)
class SparseMLATarget(AttentionTarget):
    problem: SparseMLAProblem

    @property
    def timed_kinds(self) -> Sequence[str]:
        """A short context leaves most of a row as padding."""
        return "full", "short"

    @property
    def hard_kinds(self) -> Sequence[str]:
        return "holes", "interleaved", "options"

    @property
    def rehearsal_buckets(self) -> Sequence[int]:
        return 1, 4

    def miniature(self) -> SparseMLATarget:
        smaller = replace(self.problem, heads=min(self.problem.heads, 16), topk=min(self.problem.topk, 128))
        return replace(self, problem=smaller)

    def _arguments(self, case: Case, site: Site) -> AttentionArguments:
        if case.kind in self.timed_kinds:
            chosen = self.problem.topk if case.kind == "full" else cdiv(self.problem.topk, 4)
            return pooled_inputs(self.problem, case.size, chosen, site, case)
        args = hostile_inputs(self.problem, case.size, case.kind == "interleaved", site)
        return args._replace(return_lse=case.kind == "options")

    def _exact(self, args: AttentionArguments) -> tuple[Tensor, Tensor]:
        return reference(self.problem, args)

    def cost(self, inputs: Any) -> Cost:
        args, problem = self.backend.plain(inputs), self.problem
        chosen, width = args.block_table[args.block_table >= 0], 2 * problem.latent + problem.rope
        moved = (
            len(chosen.unique()) * problem.key_bytes + args.block_table.nbytes + 2 * len(args.q) * problem.heads * width
        )
        return Cost(moved, 2 * len(chosen) * problem.heads * width)
