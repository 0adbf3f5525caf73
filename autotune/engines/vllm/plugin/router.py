"""Our choice of experts in place of vLLM's softmax router, in those steps of our MoE kernel where it was faster."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from autotune import device as devices
from autotune.engines.choosing import Choice
from autotune.engines.declining import is_capturing, or_else_theirs
from autotune.engines.vllm.plugin import layers
from autotune.log import log
from autotune.moe.kernels.router import choose_experts

MOST_TOKENS = 32  # in a larger step, the router's time hardly counts
_LAYER = "An MoE layer's router"


class OurRouter:
    """Is called as a router's `_compute_routing` is, and takes every step."""

    def __init__(self, router: Any) -> None:
        self._router, self._device = router, devices.select()

    def choose(self, logits: Tensor, is_padding: Tensor | None) -> tuple[Tensor, Tensor]:
        return choose_experts(logits, self._router.top_k, self._router.renormalize, is_padding, self._device)

    def __call__(self, hidden_states: Tensor, router_logits: Tensor, *others: Any, **named: Any) -> tuple[Tensor, ...]:
        return self.choose(router_logits, get_moe_padding_mask(len(router_logits)))


class Routing:
    """Stands in for one router's `_compute_routing`."""

    def __init__(self, router: Any, experts: Choice, sizes: frozenset[int]) -> None:
        self._ours, self._theirs = OurRouter(router), router._compute_routing
        self._experts, self._sizes = experts, sizes
        self._is_cold, self._has_started = True, False

    def _warm(self, logits: Tensor) -> None:
        self._is_cold = False
        with or_else_theirs(_LAYER, "vLLM"):
            row = logits.new_zeros((1, logits.shape[1]))
            for is_padding in (None, row.new_zeros(1, dtype=torch.bool)):
                self._ours.choose(row, is_padding)
            self._has_started = True

    def __call__(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: torch.dtype | None, **others: Any
    ) -> tuple[Tensor, ...]:
        if self._is_cold and not is_capturing():
            self._warm(router_logits)
        tokens = len(router_logits)
        is_plain = indices_type in (None, torch.int32) and router_logits.is_contiguous()
        if self._has_started and is_plain and tokens in self._sizes and self._experts.is_ours(tokens):
            return self._ours(hidden_states, router_logits)
        return self._theirs(hidden_states, router_logits, indices_type, **others)


@cache
def _sizes_won(experts: Choice) -> frozenset[int]:
    """The experts' choice is a forced one if ours took the whole layer, so the comparison is looked up apart."""
    measured = layers.choice(experts.problem, experts.default, False)
    sizes = [size for size in range(1, MOST_TOKENS + 1) if experts.is_ours(size) and measured.router_wins(size)]
    if sizes:
        layer = experts.problem.in_words()
        log.warning("autotune: %s also gets our router where that was faster, up to size %d.", layer, sizes[-1])
    return frozenset(sizes)


def build_runner(build: Callable[..., None], runner: Any, *args: Any, **named: Any) -> None:
    build(runner, *args, **named)
    with or_else_theirs(_LAYER, "vLLM"):
        router, method = runner.router, runner.routed_experts.quant_method
        # The plugin leaves its choice on the method if it takes a whole layer, and else on the class of the experts.
        choice = getattr(method, "choice", None) or getattr(getattr(method, "experts_cls", None), "choice", None)
        is_softmax = type(router) is FusedTopKRouter and router.scoring_func == "softmax"
        if isinstance(choice, Choice) and is_softmax and (sizes := _sizes_won(choice)):
            router._compute_routing = Routing(router, choice, sizes)
