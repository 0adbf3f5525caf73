"""The RMS norm as a target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.backend import Backend, CallTarget, OwnKernels
from autotune.device import Device
from autotune.norm.kernel import LARGEST_FP8, LEAST_PEAK, NormCall, launch, results_of
from autotune.norm.problem import FP8_GROUP, NormProblem, fp8_refusal
from autotune.problem import ceil_power_of_two
from autotune.runtime.checks import DTYPES
from autotune.target import ROUNDING, Case, Cost, Expected, Site

_FP8_TIES = 0.02  # A value on the border between two fp8 values may rightly take either.


def _quantised(rows: Tensor, has_powers: bool) -> tuple[Tensor, Tensor]:
    groups = rows.unflatten(1, (-1, FP8_GROUP))
    scales = groups.abs().amax(2, keepdim=True).clamp_min(LEAST_PEAK.value) / LARGEST_FP8.value
    scales = scales.log2().ceil().exp2() if has_powers else scales
    return (groups / scales).to(torch.float8_e4m3fn).float().flatten(1), scales.squeeze(2).T


def reference(call: NormCall) -> list[Tensor]:
    """Returns the call's results in float32."""
    summed = call.scale * call.x.float()
    for term in (call.addend, call.residual):
        summed = summed if term is None else summed + term
    normed = torch.rms_norm(summed, summed.shape[-1:], call.weight.float() + call.offset, call.eps)
    if call.gate is not None:
        gate = call.gate.float()
        normed = normed * gate.sigmoid() * (gate if call.gate_activation == "silu" else 1)
    sums = [] if call.residual is None else [summed]
    if call.fp8_scales is None:
        return [normed, *sums]
    rows, scales = _quantised(normed, call.fp8_scales == "powers")
    return [rows, *sums, scales]


def seeded_call(problem: NormProblem, case: Case, site: Site) -> NormCall:
    """The rows differ in size, so that a factor from another row shows."""
    shape = case.size, *filter(None, [problem.heads]), problem.width
    dtype = DTYPES[problem.dtype]
    sizes = site.randn(*shape[:-1], 1, label=case).exp()
    x, other = ((sizes * site.randn(*shape, label=(case, name))).to(dtype) for name in ("x", "other"))
    weight = (1 + site.randn(problem.width, label="gains") / 4).to(dtype)
    call = NormCall(x, weight, **{"gate" if problem.gated else "residual": other})  # type: ignore[arg-type]
    return call._replace(fp8_scales="powers" if case.kind == "powers" else "exact") if problem.fp8 else call


def overwritten(backend: Backend, inputs: Any) -> Sequence[Tensor]:
    """An engine's own norm may write its results over its rows and its residual."""
    call = backend.plain(inputs)
    return (call.x, call.residual) if getattr(backend, "is_in_place", False) and call.residual is not None else ()


class _Kernels(OwnKernels):
    problem: NormProblem
    results_of = results_of
    start = launch

    def refusal(self, device: Device) -> str | None:
        return f"--fp8 {why}" if self.problem.fp8 and (why := fp8_refusal(device)) else None

    def feasible(self, config: Any, bucket: int, device: Device) -> bool:
        elements = config.rows * ceil_power_of_two(self.problem.width) / (32 * config.warps)  # of a thread
        is_filled = (elements >= 4 or config.warps == 1) and (config.rows == 1 or config.rows <= bucket)
        return is_filled and (elements <= 32 or (config.rows, config.warps) == (1, 16))


@dataclass(frozen=True)
class NormTarget(CallTarget):
    problem: NormProblem
    own_kernels = _Kernels
    is_steady: ClassVar[bool] = True

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("powers",) if self.problem.fp8 else ()

    def usual_trials(self, buckets: int) -> int:
        return 8

    def memory_bytes(self, size: int) -> int:
        return 64 * size * (self.problem.heads or 1) * self.problem.width

    def miniature(self) -> "NormTarget":
        p = self.problem
        return replace(self, problem=replace(p, width=min(p.width, 256), heads=p.heads and min(p.heads, 4)))

    def call(self, case: Case, site: Site) -> NormCall:
        return seeded_call(self.problem, case, site)

    def updated(self, inputs: Any) -> Sequence[Tensor]:
        return overwritten(self.backend, inputs)

    def expected(self, call: NormCall) -> Sequence[Expected]:
        (rows, *others), tolerance = reference(call), ROUNDING[call.x.dtype]
        return [
            Expected(rows, _FP8_TIES if call.fp8_scales else tolerance),
            *(Expected(each, tolerance) for each in others),
        ]

    def cost(self, inputs: Any) -> Cost:
        return Cost(self.backend.plain(inputs).x.nbytes * ((3 if self.problem.gated else 4) - self.problem.fp8 / 2), 0)
