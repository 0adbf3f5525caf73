"""Seeded MoE inputs, made so that faults show.

With plain random weights all scales are alike, and two swapped ones move a row by under 1%. Here block scales,
rows, and groups within a row each differ in magnitude by a factor of over 16.
"""

from typing import Any

import torch
from torch import Tensor

from autotune.moe.arguments import MoEArguments
from autotune.moe.formats.base import SPREAD_BITS
from autotune.moe.problem import MoEProblem
from autotune.problem import cdiv
from autotune.target import Case, Site

ROUTINGS = ("uniform", "skewed")
LOADS = {**{name: (name,) for name in ROUTINGS}, "both": ROUTINGS}  # what each name of --routing times


def _spread(shape: tuple[int, ...], site: Site, generator: torch.Generator | None) -> Tensor:
    """Factors whose root mean square is about 1."""
    return 2.5 * torch.exp2(-SPREAD_BITS * torch.rand(shape, device=site.tensors, generator=generator))


def _weights(problem: MoEProblem, site: Site) -> dict[str, Any]:
    if (problem, "weights") not in site.kept:
        shapes = (problem.parts * problem.intermediate, problem.hidden), (problem.hidden, problem.intermediate)
        made = site.kept[problem, "weights"] = {}
        for name, shape, block in zip(("w1", "w2"), shapes, problem.format.blocks(problem), strict=True):
            made[name], made[f"{name}_scale"] = problem.format.seeded(
                problem, (problem.experts, *shape), block, site, name
            )
            if problem.bias:
                bias = site.randn(problem.experts, shape[0], label=name, dtype=problem.format.input_dtype(problem))
                made[f"{name}_bias"] = bias * problem.activation_function.reach / 4
    return site.kept[problem, "weights"]


def _rows(problem: MoEProblem, tokens: int, site: Site) -> Tensor:
    """All draws of a size share their rows, as a layer finds its input fresh in L2. Only the latest are kept."""
    label, x = site.kept.get("rows", (None, None))
    if label != (problem, tokens):
        generator, groups = site.generator("rows", tokens), cdiv(problem.hidden, 32)
        values = torch.randn((tokens, groups, 32), device=site.tensors, generator=generator)
        values *= _spread((tokens, 1, 1), site, generator)
        values *= _spread((tokens, cdiv(groups, 4), 1), site, generator).repeat_interleave(4, 1)[:, :groups]
        values *= max(1.0, problem.activation_function.reach / 2)  # or no value would come up to a clamp
        x = values.flatten(1)[:, : problem.hidden].to(problem.format.input_dtype(problem)).contiguous()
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


def make_inputs(problem: MoEProblem, case: Case, site: Site, recorded: Tensor | None = None) -> MoEArguments:
    """Kinds: the two routings, "crowded", and "padded" (ids out of range, over NaN).

    Args:
        recorded: [layers, tokens, topk]: a real model's ids, to draw from instead.
    """
    weights = _weights(problem, site)
    if site.has_values:
        x, (shares, ids) = _rows(problem, case.size, site), _route(problem, case, site, recorded)
    else:
        x = weights["w1"].new_empty((case.size, problem.hidden), dtype=problem.format.input_dtype(problem))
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
    return MoEArguments(
        x=x,
        topk_weights=shares,
        topk_ids=ids,
        a1_scale=a1_scale,
        a2_scale=a2_scale,
        expert_map=expert_map,
        activation=problem.activation_function,
        **weights,
    )
