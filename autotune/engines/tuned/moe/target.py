"""An engine's own Triton MoE kernel as a target."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.backend import Backend
from autotune.device import Device
from autotune.engines.tuned.moe.backend import EngineMoE
from autotune.engines.tuned.moe.problem import EngineProblem
from autotune.engines.tuned.target import TunedTarget
from autotune.moe.target import MoETarget


@dataclass(frozen=True)
class EngineTarget(TunedTarget, MoETarget):
    problem: EngineProblem

    def _make_backend(self) -> Backend:
        return (self.runs_on or EngineMoE)(self.problem, self.timed_kinds)

    @property
    def kernel_name(self) -> str:
        is_coarse = self.problem.block_shape and self.problem.adapter().has_power_of_two_scales()
        return super().kernel_name + (", E8M0 scales" if is_coarse else "")

    def doubt(self, device: Device) -> str | None:
        p = self.problem
        preferred = None if device.arch.is_amd else p.preferred_backends(device)
        return preferred and (
            f"for this layer on {device.name}, {p.host.title} first tries {preferred}, which read no such file. It "
            f"counts only if your log shows the Triton back end or its warning. {p.forcing_flag} forces that, but may "
            "be slower."
        )

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("crowded",)

    def usual_trials(self, buckets: int) -> int:
        return (28 + 2 * buckets) * len(self.problem.structures[0].keys)

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        packed = p.experts * p.expert_elements * 2 if p.group_size else 0
        return super().memory_bytes(size) + packed + 2 * size * p.topk * max(p.hidden, 2 * p.intermediate)
