"""A shared expert's activation as a target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from autotune.activation.kernel import ActivateCall, launch, results_of
from autotune.activation.problem import ActivateProblem
from autotune.backend import CallTarget, OwnKernels
from autotune.device import Device
from autotune.runtime.checks import DTYPES
from autotune.target import ROUNDING, Case, Cost, Expected, Site


def reference(call: ActivateCall) -> Tensor:
    rows = call.activation.reference(call.x.float())
    if call.gate_input is None or call.gate_weight is None:
        return rows
    return rows * (call.gate_input.float() @ call.gate_weight.float()).sigmoid()[:, None]


class _Kernels(OwnKernels):
    problem: ActivateProblem
    results_of = results_of
    start = launch

    def feasible(self, config: Any, bucket: int, device: Device) -> bool:
        elements = max(config.block, self.problem.gate_width or 0) / (32 * config.warps)  # of a thread
        return config.block < max(512, 2 * self.problem.width) and (4 <= elements <= 32 or config.warps == 8)


@dataclass(frozen=True)
class ActivateTarget(CallTarget):
    problem: ActivateProblem
    own_kernels = _Kernels

    def usual_trials(self, buckets: int) -> int:
        return 6

    def memory_bytes(self, size: int) -> int:
        return 64 * size * (self.problem.width + (self.problem.gate_width or 0))

    def miniature(self) -> "ActivateTarget":
        p = self.problem
        return replace(self, problem=replace(p, width=min(p.width, 320), gate_width=p.gate_width and 96))

    def call(self, case: Case, site: Site) -> ActivateCall:
        p, dtype = self.problem, DTYPES[self.problem.dtype]
        x = site.randn(case.size, p.width * (2 - p.ungated), label=case, dtype=dtype)
        call = ActivateCall(x, name="relu2" if p.ungated else "silu")
        if not p.gate_width:
            return call
        weight = (site.randn(p.gate_width, label="gate") * p.gate_width**-0.5).to(dtype)
        return call._replace(
            gate_input=site.randn(case.size, p.gate_width, label=case, dtype=dtype), gate_weight=weight
        )

    def expected(self, call: ActivateCall) -> Sequence[Expected]:
        return [Expected(reference(call), ROUNDING[call.x.dtype])]

    def cost(self, inputs: Any) -> Cost:
        p = self.problem
        return Cost(2 * len(self.backend.plain(inputs).x) * (p.width * (3 - p.ungated) + (p.gate_width or 0)), 0)
