"""The router that vLLM makes for a rule, without us and with us."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.routing.hook import RouterSteps, name_of
from autotune.routing.kernel import RouteCall
from autotune.routing.problem import RouteProblem
from autotune.target import Site


def _build(p: RouteProblem, bias: Tensor | None) -> Any:
    return create_fused_moe_router(
        top_k=p.topk,
        global_num_experts=p.experts,
        use_grouped_topk=p.groups is not None,
        num_expert_group=p.groups,
        topk_group=p.topk_groups,
        scoring_func=p.scoring,
        e_score_correction_bias=bias,
    )


def candidates(p: RouteProblem) -> Candidates:
    lone_layer.start(torch.bfloat16)
    return lone_layer.only(name_of(_build(p, torch.zeros(p.experts) if p.bias else None)), torch.bfloat16)


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: RouteProblem

    def load(self, args: RouteCall, site: Site) -> LoadedStep:
        if self not in site.kept:
            lone_layer.start(torch.bfloat16)
            router = _build(self.problem, args.bias)
            ours = RouterSteps(self.plugin, router, len(args.logits)).compute_routing
            site.kept[self] = ours if self.is_ours else router._compute_routing
        return LoadedStep(args, lambda: site.kept[self](args.logits, args.logits, None))
