"""Seeded MoE inputs, made so that faults show.

With plain random weights all scales are alike, and two swapped ones move a row by under 1%. Here block scales,
rows, and groups within a row each differ in magnitude by a factor of over 16.
"""

import torch
from torch import Tensor

from autotune.kernels.moe.layout import MoEArguments
from autotune.kernels.moe.problem import MoEProblem
from autotune.problem import cdiv
from autotune.targets.base import Case, Site

ROUTINGS = ("uniform", "skewed")
LOADS = {**{name: (name,) for name in ROUTINGS}, "both": ROUTINGS}  # what each name of --routing times
_SPREAD_BITS = 4.5
_CHUNK_ELEMENTS = 1 << 25


def _spread(shape: tuple[int, ...], site: Site, generator: torch.Generator | None) -> Tensor:
    """Factors whose root mean square is about 1."""
    return 2.5 * torch.exp2(-_SPREAD_BITS * torch.rand(shape, device=site.tensors, generator=generator))


def _staggered(grid: tuple[int, int, int], site: Site, generator: torch.Generator | None) -> Tensor:
    """The same, but neighbours along any axis differ by over a half, so that no near miss of an index is lucky."""
    expert, row, column = torch.meshgrid(*(torch.arange(size, device=site.tensors) for size in grid), indexing="ij")
    jitter = 0.2 * torch.rand(grid, device=site.tensors, generator=generator)
    return 2.5 * torch.exp2(-_SPREAD_BITS * ((0.382 * (expert + row) + 0.45 * column + jitter) % 1))


def _half(problem: MoEProblem) -> torch.dtype:
    return torch.float16 if problem.dtype == "fp16" else torch.bfloat16


def _weights(
    problem: MoEProblem, rows: int, columns: int, block: tuple[int, int] | None, name: str, site: Site
) -> tuple[Tensor, Tensor | None]:
    if (problem, name) in site.kept:
        return site.kept[problem, name]
    generator, dtype, deviation, most = site.generator(name), _half(problem), columns**-0.5, 6.0
    if problem.dtype == "fp8":
        dtype, deviation = getattr(torch, site.device.arch.fp8_dtype or "float8_e4m3fn"), 32.0
    elif problem.weight_bytes == 1:  # an engine's integers, not yet packed
        dtype, deviation, most = torch.int8, 2.5 if "int4" in problem.dtype else 40.0, 3.0
        block = (1, vars(problem)["group_size"] or columns)
    w = torch.empty((problem.experts, rows, columns), dtype=dtype, device=site.tensors)
    if site.has_values:
        for chunk in w.view(-1).split(_CHUNK_ELEMENTS):
            values = torch.randn(chunk.shape, device=site.tensors, generator=generator)
            chunk.copy_(values.clamp_(-most, most).mul_(deviation))
    scale = None
    if dtype.itemsize == 1:
        block = block or (1 if problem.scales == "channel" else rows, columns)
        grid = (problem.experts, cdiv(rows, block[0]), cdiv(columns, block[1]))
        scale = torch.empty(grid, device=site.tensors)
        if site.has_values:
            scale = _staggered(grid, site, generator) / (deviation * columns**0.5)
    site.kept[problem, name] = w, scale
    return w, scale


def _rows(problem: MoEProblem, tokens: int, site: Site) -> Tensor:
    """All draws of a size share their rows, as a layer finds its input fresh in L2. Only the latest are kept."""
    label, x = site.kept.get("rows", (None, None))
    if label != (problem, tokens):
        generator, groups = site.generator("rows", tokens), cdiv(problem.hidden, 32)
        values = torch.randn((tokens, groups, 32), device=site.tensors, generator=generator)
        values *= _spread((tokens, 1, 1), site, generator)
        values *= _spread((tokens, cdiv(groups, 4), 1), site, generator).repeat_interleave(4, 1)[:, :groups]
        x = values.flatten(1)[:, : problem.hidden].to(_half(problem)).contiguous()
        site.kept["rows"] = (problem, tokens), x
    return x


def _route(problem: MoEProblem, case: Case, site: Site, recorded: Tensor | None) -> tuple[Tensor, Tensor]:
    shared = vars(problem).get("shared_experts") or 0  # an engine's: they stand last, and every token has them
    generator, experts = site.generator(case), problem.routed_experts - shared
    scores = torch.empty((case.size, experts), device=site.tensors).exponential_(generator=generator)
    if case.kind == "skewed":  # the n-th most popular expert is drawn 1/n as often as the first
        scores *= 1 + torch.randperm(experts, device=site.tensors, generator=generator)
    elif case.kind == "crowded":  # all tokens choose the same experts
        scores = scores[:1].expand(case.size, experts)
    ids = scores.topk(problem.topk - shared, largest=False).indices
    if recorded is not None:  # tokens of one layer, each once while they last
        layer = recorded[case.draw % len(recorded)].to(site.tensors)
        order = torch.randperm(len(layer), device=site.tensors, generator=generator)
        ids = layer[order.repeat(cdiv(case.size, len(layer)))[: case.size]]
    last = torch.arange(experts, experts + shared, device=site.tensors).expand(case.size, shared)
    ids = torch.cat([ids, last], 1).int()
    shares = 0.5 + torch.rand(ids.shape, device=site.tensors, generator=generator)
    return shares / shares.sum(1, keepdim=True), ids


def make_inputs(
    problem: MoEProblem, case: Case, site: Site, activation: str = "silu", recorded: Tensor | None = None
) -> MoEArguments:
    """Kinds: the two routings, "crowded", and "padded" (ids out of range, over NaN).

    Args:
        recorded: [layers, tokens, topk]: a real model's ids, to draw from instead.
    """
    w1, w1_scale = _weights(
        problem, problem.parts * problem.intermediate, problem.hidden, problem.block_shape, "w1", site
    )
    w2, w2_scale = _weights(problem, problem.hidden, problem.intermediate, problem.down_block_shape, "w2", site)
    if site.has_values:
        x, (shares, ids) = _rows(problem, case.size, site), _route(problem, case, site, recorded)
    else:
        x = w1.new_empty((case.size, problem.hidden), dtype=_half(problem))
        shares, ids = (x.new_empty((case.size, problem.topk), dtype=dtype) for dtype in (torch.float32, torch.int32))
    if case.kind == "padded":
        x = x.clone()
        x[1::3], shares[1::3], ids[1::3] = torch.nan, torch.nan, -1
        shares[::2, -1], ids[::2, -1] = torch.nan, problem.routed_experts
    a1_scale = a2_scale = expert_map = None
    if problem.static_scales:
        a1_scale, a2_scale = (torch.full((1,), scale, device=site.tensors) for scale in (0.03, 0.11))
    if problem.global_experts:
        places = [place if place < problem.experts else -1 for place in reversed(range(problem.global_experts))]
        expert_map = torch.tensor(places, dtype=torch.int32, device=site.tensors)
    return MoEArguments(x, w1, w2, shares, ids, w1_scale, w2_scale, a1_scale, a2_scale, expert_map, activation)
