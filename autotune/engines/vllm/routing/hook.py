"""Our choice of experts in the place of that of vLLM's router."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from autotune.engines.fallback import falling_back, require_none, unknown_settings
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.routing import op
from autotune.routing.kernel import RouteCall
from autotune.runtime.warmup import warm_sizes

# What each class of router may have set. Anything else asks for a feature that we lack.
_COMMON = "top_k global_num_experts eplb_state capture_fn renormalize scoring_func"
_WITH_BIAS = f"{_COMMON} e_score_correction_bias routed_scaling_factor"
_KNOWN = {
    "FusedTopKRouter": _COMMON,
    "FusedTopKBiasRouter": f"{_WITH_BIAS} shared_expert_weight",
    "GroupedTopKRouter": f"{_WITH_BIAS} num_expert_group topk_group skip_padding",
}


def name_of(router: Any) -> str:
    return type(router).__name__.removesuffix("Router")


def _settings_of(router: Any) -> dict[str, Any]:
    """Returns the router's own settings, without those that any module has."""
    of_module = vars(torch.nn.Module())
    settings = {name: each for name, each in vars(router).items() if name not in of_module}
    settings.update(router._parameters, **router._buffers, **router._modules)
    return settings


class RouterSteps(Steps[None, Tensor]):
    title = "An MoE layer's router"

    def __init__(self, plugin: Plugin, router: Any, largest: int) -> None:
        super().__init__(plugin)
        self._router, self._theirs, self._largest = router, router._compute_routing, largest

    def _call(self, logits: Tensor, is_padding: Tensor | None = None) -> RouteCall:
        router = self._router
        return RouteCall(
            logits=logits,
            topk=router.top_k,
            scoring=router.scoring_func,
            bias=getattr(router, "e_score_correction_bias", None),
            groups=getattr(router, "num_expert_group", 1),
            topk_groups=getattr(router, "topk_group", 1),
            renormalize=bool(router.renormalize),
            scale=getattr(router, "routed_scaling_factor", 1.0),
            is_padding=is_padding,
        )

    def parts(self, step: Tensor) -> Mapping[None, Part]:
        kind = type(self._router).__name__
        require_none({f"it is a {kind}": kind not in _KNOWN})
        unknown = sorted(unknown_settings(_settings_of(self._router), f"{_KNOWN[kind]} _compute_routing"))
        call = self._call(step)
        require_none(
            {
                f"it sets {', '.join(unknown)}, which we do not know": unknown,
                "each of its groups is one expert": call.groups == step.shape[1],  # vLLM then ignores the groups.
            }
        )
        return {None: Part(self.plugin.choice(op.problem_of(call), name_of(self._router)), self._largest)}

    def warm_up(self, key: None, step: Tensor, sizes: Sequence[int]) -> None:
        for is_padding in (None, step.new_zeros(len(step), dtype=torch.bool)):
            warm_sizes(op.route, sizes, self._call(step, is_padding)._asdict())

    def run(self, step: Tensor) -> Any:
        if not self.choices[None].is_ours(len(step)):
            return None
        return tuple(op.run(self._call(step, get_moe_padding_mask(len(step))), None, None))

    def compute_routing(self, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, **others: Any) -> Any:
        ours = self.serve(router_logits) if indices_type in (None, torch.int32) and len(router_logits) else None
        return ours or self._theirs(hidden_states, router_logits, indices_type, **others)


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    for runner in model.modules():
        if isinstance(runner, MoERunner):
            with falling_back(RouterSteps.title, "vLLM"):
                require_plain_steps(config, plugin, "route")
                largest = runner.moe_config.max_num_tokens * runner.moe_config.dp_size
                runner.router._compute_routing = RouterSteps(plugin, runner.router, largest).compute_routing


def install(plugin: Plugin) -> None:
    after_loading("Each router", partial(_enter, plugin))
