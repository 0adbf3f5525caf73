"""An engine's own Triton MoE kernel as a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.backend import Backend
from autotune.engines.config import gemms_of
from autotune.engines.problem import EngineProblem
from autotune.moe.target import MoETarget


@dataclass(frozen=True)
class EngineTarget(MoETarget):
    problem: EngineProblem

    def _make_backend(self) -> Backend:
        return (self.runs_on or self.problem.backend)(self.problem, self.timed_kinds)

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("crowded",)

    def usual_trials(self, buckets: int) -> int:
        return (28 + 2 * buckets) * len(gemms_of(self.problem.structures[0]))

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        packed = p.experts * p.expert_elements * 2 if p.group_size else 0
        return super().memory_bytes(size) + packed + 2 * size * p.topk * max(p.hidden, 2 * p.intermediate)
