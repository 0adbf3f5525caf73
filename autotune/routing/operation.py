"""`autotune route`, and what the other commands need to know of routers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from typer import Option

from autotune.models.experts import expert_count, experts_per_token, has_experts
from autotune.models.files import Model, size
from autotune.models.split import Split
from autotune.operation import SizedOperation
from autotune.problem import Problem
from autotune.routing.problem import SCORINGS, RouteProblem

_SCORING = ("scoring_func", "score_func", "score_function", "moe_router_activation_func", "moe_router_activation")
_BIAS = ("use_routing_bias", "use_moe_router_bias", "use_expert_bias", "moe_router_enable_expert_bias")
# The code of these families has their rule, so their configs need not tell it.
_SIGMOID_WITH_BIAS = (
    *("afmoe", "beam", "exaone_moe", "glm4_moe", "glm4_moe_lite", "glm4v_moe_text", "hy_v3", "hy_v4", "laguna"),
    *("lfm2_moe", "mimo_v2_flash", "minicpm5_moe", "minimax_m3_vl_text", "nemotron_h", "step3p5"),
)
_SOFTMAX_WITH_BIAS = ("ernie4_5_moe",)
# These weight their experts otherwise.
_OWN_ROUTERS = ("llama4", "llama4_text", "gemma4", "gemma4_text", "longcat_flash", "phimoe", "zaya")


@dataclass(frozen=True)
class RouteFlags:
    """Tune a router's choice of experts: that of --model, or one with these sizes."""

    experts: Annotated[int | None, Option(help="Routed experts.  [default: 128]")] = None
    topk: Annotated[int | None, Option(help="Experts for each token.  [default: 8]")] = None
    scoring: Annotated[str | None, Option(help="softmax, sigmoid or sqrtsoftplus.  [default: softmax]")] = None
    bias: Annotated[bool, Option("--bias", help="A bias counts in the choice.")] = False
    groups: Annotated[int | None, Option(help="Of experts.")] = None
    topk_groups: Annotated[int | None, Option(help="The groups that a token may choose from.")] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None


class Route(SizedOperation):
    name = "route"
    layer_name = "the router"
    function = "route"
    flags = RouteFlags
    problem = RouteProblem
    target_path = "autotune.routing.target:RouteTarget"
    has_run: ClassVar = {"sm_90": ("any",)}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        return {RouteProblem(): (1,), RouteProblem(256, 8, "sigmoid", True, 8, 4): (1,)}

    def of_model(self, model: Model, split: Split) -> Iterator[Problem]:
        text, experts, topk = model.text, expert_count(model), experts_per_token(model)
        is_known = model.is_of(*_SIGMOID_WITH_BIAS)
        scoring = next(filter(None, map(text.get, _SCORING)), "sigmoid" if is_known else "softmax")
        if has_experts(model) and experts and topk and scoring in SCORINGS and not model.is_of(*_OWN_ROUTERS):
            is_usual = is_known or model.is_of(*_SOFTMAX_WITH_BIAS)
            has_bias = is_usual or text.get("topk_method") == "noaux_tc" or any(map(text.get, _BIAS))
            groups = size(text, ("n_group", "num_expert_group")), size(text, ["topk_group"])
            yield RouteProblem(experts, topk, scoring, has_bias, *(groups if all(groups) else ()))


ROUTE = Route()
