"""Our choice of experts in the place of SGLang's two functions for it. What SGLang does with the ids stays its own."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from autotune.engines.fallback import falling_back, require_none, unknown_settings
from autotune.engines.layers.calls import CallSteps
from autotune.engines.plugin import Plugin
from autotune.engines.sglang import settings
from autotune.engines.sglang.routing import GATE, GROUPED
from autotune.errors import InputError
from autotune.routing import op
from autotune.routing.kernel import RouteCall
from autotune.routing.problem import RouteProblem

DEFAULT = "SGLANG"
# The grouped function's names for what the other one has too.
_RENAMED = {"gating_output": "scores", "correction_bias": "bias"}
_FOLLOWED = """
    hidden_states scores bias topk scoring_func renormalize routed_scaling_factor apply_routed_scaling_factor_on_output
    num_expert_group topk_group
"""


class RouterSteps(CallSteps):
    title = "An MoE layer's router"
    operation = op
    function = op.route


def _call_of(given: Mapping[str, Any]) -> RouteCall:
    """Raises `InputError` if an argument asks for a feature that we lack."""
    if unknown := unknown_settings(given, _FOLLOWED):
        raise InputError(f"it sets {unknown[0]}")
    call = RouteCall(
        logits=given["scores"],
        topk=given["topk"],
        scoring=given.get("scoring_func", "sigmoid"),
        bias=given["bias"],
        groups=given.get("num_expert_group") or 1,
        topk_groups=given.get("topk_group") or 1,
        renormalize=bool(given.get("renormalize", True)),
        scale=(given.get("apply_routed_scaling_factor_on_output") and given.get("routed_scaling_factor")) or 1.0,
    )
    require_none(
        {
            "it has groups and no bias": call.groups > 1 and call.bias is None,
            "it has a softmax and a bias": call.scoring == "softmax" and call.bias is not None,
        }
    )
    return call


@cache
def _steps_of(plugin: Plugin, problem: RouteProblem, *form: object) -> RouterSteps:
    """SGLang's functions are not told their layer. Calls of one `form` share their compiled kernels."""
    settings.require_plain_steps(plugin, "route")
    return RouterSteps(plugin, DEFAULT, settings.most_tokens())


def choose(plugin: Plugin, theirs: Callable[..., Any], *args: Any, **named: Any) -> Any:
    if not torch.compiler.is_compiling():
        with falling_back(RouterSteps.title, "SGLang"):
            given = {**dict(zip(_parameters(theirs), args, strict=False)), **named}
            call = _call_of({_RENAMED.get(name, name): each for name, each in given.items()})
            steps = _steps_of(plugin, op.problem_of(call), call.logits.dtype, call.renormalize, call.scale)
            if len(call.logits) and (results := steps.serve(call)):
                return tuple(results)
    return theirs(*args, **named)


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def install(plugin: Plugin) -> None:
    for name in (GATE, GROUPED):
        HookRegistry.register(name.replace(":", "."), partial(choose, plugin), HookType.AROUND)
