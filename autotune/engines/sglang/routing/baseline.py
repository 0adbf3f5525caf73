"""The function that SGLang calls for a router's rule, without us and with us."""

from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name

from sglang.srt.plugins.hook_registry import HookRegistry

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.sglang import lone_layer
from autotune.engines.sglang.routing import GATE, GROUPED
from autotune.engines.sglang.routing.hook import DEFAULT
from autotune.routing.kernel import RouteCall
from autotune.routing.problem import RouteProblem
from autotune.target import Site


def candidates(p: RouteProblem) -> Candidates:
    return lone_layer.only(DEFAULT)


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: RouteProblem

    def load(self, args: RouteCall, site: Site) -> LoadedStep:
        if self not in site.kept:
            site.kept[self] = True
            lone_layer.start()
            HookRegistry.apply_hooks()  # A server does so once all plugins have given theirs.
        logits, bias, topk = args.logits, args.bias, args.topk
        if self.problem.groups is None:
            return LoadedStep(args, partial(resolve_name(GATE), logits, bias, topk, args.scoring))
        grouped = resolve_name(GROUPED)
        return LoadedStep(args, partial(grouped, logits, logits, bias, topk, True, args.groups, args.topk_groups))
