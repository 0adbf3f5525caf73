"""A router as a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotune.backend import CallTarget, OwnKernels
from autotune.device import Device
from autotune.routing.kernel import RouteCall, launch, results_of
from autotune.routing.problem import RouteProblem
from autotune.target import Case, Cost, Expected, Site

_CLEAR = 2e-5  # Two scores that differ by less may rightly be taken in either order.


def _best(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the ids of each row's best, and the least gap between two of those or to the next."""
    ordered, ids = (values + 0).sort(dim=1, descending=True, stable=True)
    gaps = (-ordered[:, : count + 1].diff(dim=1)).nan_to_num(torch.inf)
    return ids[:, :count], torch.nn.functional.pad(gaps, (0, 1), value=torch.inf).amin(1)


def reference(call: RouteCall) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weights, the ids, and by how much each token's closest decision was made."""
    logits = call.logits.double()
    scorings = {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid()}
    scores = scorings.get(call.scoring, torch.nn.functional.softplus(logits).sqrt())
    ranked = logits if call.bias is None else scores + call.bias
    grouped = ranked.unflatten(1, (call.groups, -1))
    standing = grouped.topk(min(1 if call.bias is None else 2, grouped.shape[2])).values.sum(2)
    groups, group_gap = _best(standing, call.topk_groups)
    is_out = torch.ones_like(standing, dtype=torch.bool).scatter(1, groups, False)
    ids, gap = _best(grouped.masked_fill(is_out[:, :, None], -torch.inf).flatten(1), call.topk)
    weights = scores.gather(1, ids)
    weights = call.scale * weights / (weights.sum(1, keepdim=True) if call.renormalize else 1)
    return weights.float(), ids, torch.minimum(gap, group_gap)


class _Kernels(OwnKernels):
    problem: RouteProblem
    results_of = results_of
    start = launch

    def feasible(self, config: Any, bucket: int, device: Device) -> bool:
        return config.warps == 1 or self.problem.experts >= 128 * config.warps


@dataclass(frozen=True)
class RouteTarget(CallTarget):
    problem: RouteProblem
    own_kernels = _Kernels

    def usual_trials(self, buckets: int) -> int:
        return 3

    def memory_bytes(self, size: int) -> int:
        return 256 * size * self.problem.experts

    def call(self, case: Case, site: Site) -> RouteCall:
        """A token whose choice would hang on rounding gets the logits of the one with the clearest choice."""
        p = self.problem
        bias = site.randn(p.experts, label="bias") / 8 if p.bias else None
        logits = site.randn(case.size + 8, p.experts, label=case)
        call = RouteCall(logits, p.topk, p.scoring, bias, p.groups or 1, p.topk_groups or 1)
        if site.has_values:
            gaps = reference(call)[2]
            logits[gaps < _CLEAR] = logits[gaps.argmax()].clone()
        return call._replace(logits=logits[: case.size])

    def expected(self, call: RouteCall) -> Sequence[Expected]:
        weights, ids, _ = reference(call)
        return [Expected(weights, 1e-4), Expected(ids.float(), 0)]

    def cost(self, inputs: Any) -> Cost:
        return Cost(self.backend.plain(inputs).logits.nbytes, 0)
