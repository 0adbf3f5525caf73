"""Our choice of experts in place of vLLM's softmax router, in those steps of our MoE kernel where it was faster."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from autotune import device as devices
from autotune.engines.choosing import Choice
from autotune.engines.engine import Engine
from autotune.engines.fallback import falling_back
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.engines.vllm import registries
from autotune.log import log
from autotune.moe.kernels.router import choose_experts
from autotune.store.comparisons import OURS, ROUTED, Verdict

MOST_TOKENS = 32  # In a larger step, the router's time hardly counts.


@cache
class _RouterChoice(Choice):
    """Takes the steps in which our experts serve, and were faster behind our router than behind vLLM's."""

    def __init__(self, engine: Engine, experts: Choice) -> None:
        self._experts = experts
        super().__init__(engine, experts.problem, devices.select(), experts.default, is_forced=False)

    @property
    def title(self) -> str:
        return RouterSteps.title

    def _verdict(self, size: int, kind: str | None) -> Verdict | None:
        if size > MOST_TOKENS or not self._experts.is_ours(size):
            return "loses"
        return self._compared(size, kind, ROUTED, OURS)

    def announce(self, largest: int, takes_whole: bool | None = None) -> None:
        won = [span.high for span in self.spans(largest) if span.verdict == "wins"]
        if won and not self._is_announced:
            layer = self.problem.in_words()
            log.warning("autotune: %s also gets our router where that was faster, up to size %d.", layer, won[-1])
        self.keep_quiet()


def route(router: Any, logits: Tensor, is_padding: Tensor | None) -> tuple[Tensor, Tensor]:
    return choose_experts(logits, router.top_k, router.renormalize, is_padding, devices.select())


class RouterSteps(Steps[None, Tensor]):
    title = "An MoE layer's router"

    def __init__(self, plugin: Plugin, router: Any, choice: Choice) -> None:
        super().__init__(plugin)
        self._router = router
        self._theirs = router._compute_routing
        self._choice = choice

    def parts(self, step: Tensor) -> Mapping[None, Part]:
        return {None: Part(self._choice, MOST_TOKENS)}

    def warm_up(self, key: None, step: Tensor, sizes: Sequence[int]) -> None:
        row = step.new_zeros((1, step.shape[1]))
        for is_padding in (None, row.new_zeros(1, dtype=torch.bool)):
            route(self._router, row, is_padding)

    def run(self, step: Tensor) -> tuple[Tensor, Tensor] | None:
        if not (step.is_contiguous() and self._choice.is_ours(len(step))):
            return None
        return route(self._router, step, get_moe_padding_mask(len(step)))

    def __call__(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: torch.dtype | None, **others: Any
    ) -> tuple[Tensor, Tensor]:
        """This stands in for the router's `_compute_routing`."""
        ours = self.serve(router_logits) if indices_type in (None, torch.int32) else None
        return ours or self._theirs(hidden_states, router_logits, indices_type, **others)


class _Runner:
    """A mixin for vLLM's `MoERunner`."""

    autotune_plugin: ClassVar[Plugin]

    def __init__(self: Any, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        with falling_back(RouterSteps.title, "vLLM"):
            experts = getattr(self.routed_experts.quant_method, "experts_cls", None)
            part = getattr(experts, "autotune_part", None)  # The MoE hook leaves it there.
            is_softmax = type(self.router) is FusedTopKRouter and self.router.scoring_func == "softmax"
            if part is not None and is_softmax:
                choice = _RouterChoice(self.autotune_plugin.engine, part.choice)
                if choice.ever_wins(MOST_TOKENS):
                    self.router._compute_routing = RouterSteps(self.autotune_plugin, self.router, choice)


def install(plugin: Plugin) -> None:
    if plugin.switch.is_measured:  # No list forces our router.
        registries.extend_layer(MoERunner, _Runner, plugin)
