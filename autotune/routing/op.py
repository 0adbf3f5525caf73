"""`autotune.route`."""

import torch
from torch import Tensor

from autotune.errors import InputError, printable
from autotune.routing.kernel import RouteCall, launch, results_of
from autotune.routing.problem import RouteProblem
from autotune.runtime import serving
from autotune.runtime.calling import Checked, checked, wrap
from autotune.runtime.checks import FLOATS, as_arguments, require, require_number, require_together, with_dense_rows
from autotune.runtime.warmup import warmable


@warmable(RouteProblem, "logits", "is_padding")
def route(
    logits: Tensor,
    topk: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    is_padding: Tensor | None = None,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts. A tie goes to the lower id.

    Args:
        logits: [tokens, experts].
        scoring: "softmax", "sigmoid" or "sqrtsoftplus".
        bias: [experts]. It is added to the scores for the choice, and does not count in the weights.
        groups, topk_groups: Only the experts of the best so many groups can be chosen. With a bias, a group's score is
            the sum of its best two; else it is its best.
        renormalize: A token's weights add up to 1, before `scale` multiplies them.
        is_padding: [tokens], bool. Such a token gets the id -1 and the weight 0 throughout.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the weights.

    Returns:
        The weights in float32 and the ids in int32, each [tokens, topk], with the best expert first.
    """
    call = RouteCall(logits, topk, scoring, bias, groups, topk_groups, renormalize, scale, is_padding)
    weights, ids = run(call, config, out)
    return weights, ids


def problem_of(call: RouteCall) -> RouteProblem:
    require("logits", call.logits, ("tokens", "experts"), FLOATS)
    experts = call.logits.shape[1]
    with as_arguments(experts="logits' experts"):
        return RouteProblem(experts, call.topk, call.scoring, call.bias is not None, call.groups, call.topk_groups)


def _check(call: RouteCall) -> Checked:
    problem = problem_of(call)
    require_number("scale", call.scale)
    if not isinstance(call.renormalize, bool):
        raise InputError(f"renormalize is {printable(call.renormalize)}. It must be True or False.")
    if call.bias is not None:
        require("bias", call.bias, (problem.experts,), FLOATS)
    if call.is_padding is not None:
        require("is_padding", call.is_padding, (len(call.logits),), (torch.bool,))
    tensors = {"logits": call.logits, "bias": call.bias, "is_padding": call.is_padding}
    require_together(**tensors)
    dense = {name: with_dense_rows(each) for name, each in tensors.items() if each is not None}
    return checked(problem, call._replace(**dense), launch)  # type: ignore[arg-type]


run = wrap("route", RouteCall, _check, results_of)
