"""The MoE layer as a target: its workload, reference and cost, on any back end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from autotune.backend import Backend, BackendMaker, OperationTarget
from autotune.errors import InputError
from autotune.log import log
from autotune.moe.backend import TritonMoE
from autotune.moe.flags import MoEFlags
from autotune.moe.inputs import LOADS, make_inputs
from autotune.moe.problem import MoEProblem
from autotune.moe.recorded_routing import RecordedRouting
from autotune.moe.reference import MOST_CHUNKS, local_experts, reference
from autotune.problem import Config
from autotune.store.config_file import ConfigFile
from autotune.target import Case, Cost, Expected, Site

_USUAL_WORK = 2 << 30  # of timing a config, as bytes to read
_ROWS_FOR_A_BYTE = 135  # multiplying a weight by so many rows takes about as long as reading a byte
TargetT = TypeVar("TargetT", bound="MoETarget")


@dataclass(frozen=True)
class MoETarget(OperationTarget):
    problem: MoEProblem
    routing: str | RecordedRouting = "uniform"  # or the path of recorded ids
    runs_on: BackendMaker | None = field(default=None, kw_only=True)  # by default, the problem's own back end
    keeps_workload: bool = field(default=False, kw_only=True)  # A stored file's goes before `routing`.

    def __post_init__(self) -> None:
        problem = self.problem
        if problem.routed_experts < problem.experts:
            raise InputError(
                f"--global-experts {problem.global_experts} is below --experts {problem.experts}. Raise it."
            )
        if problem.topk > problem.routed_experts:
            raise InputError(
                f"--topk {problem.topk} is more than the {problem.routed_experts} experts that a token can choose "
                f"from. Use --topk {problem.routed_experts} or less, or more --experts."
            )
        if not isinstance(self.routing, RecordedRouting) and self.routing not in LOADS:
            object.__setattr__(self, "routing", RecordedRouting.open(self.routing, problem))

    def on(self, backend: BackendMaker) -> MoETarget:
        return replace(self, runs_on=backend)

    def in_a_server(self) -> MoETarget:
        return replace(self, routing="both") if self.keeps_workload else self

    def continuing(self, file: ConfigFile, buckets: Sequence[int]) -> MoETarget:
        stored = file.workloads() if self.keeps_workload else {}
        replaced = {stored[bucket] for bucket in buckets if bucket in stored}
        if "recorded" in replaced:
            raise InputError(
                f"{file.path} was tuned on recorded routing. Give that file with --routing again, or replace the "
                "result with --routing uniform."
            )
        kinds = {kind for workload in replaced or stored.values() for kind in workload.split("+")}
        kinds = {"skewed" if kind == "recorded" else kind for kind in kinds}
        routing = next((name for name, own in LOADS.items() if set(own) == kinds), self.routing)
        if routing != self.routing:
            log.warning("note: %s was tuned with --routing %s, which is kept.", file.path.name, routing)
        return replace(self, routing=routing)

    def _make_backend(self) -> Backend:
        return (self.runs_on or TritonMoE)(self.problem, self.timed_kinds)

    @property
    def timed_kinds(self) -> Sequence[str]:
        return LOADS[self.routing] if isinstance(self.routing, str) else ("recorded",)

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("crowded", "padded")

    def usual_trials(self, buckets: int) -> int:
        """The 4-bit kernels have fewer choices and take longer to compile. A large layer takes longer to time."""
        p = self.problem
        usual = 40 + 16 * buckets if p.format.is_packed else 80 + 32 * buckets
        for_each_weight = max(p.weight_bytes, p.rows_per_expert(2048) / _ROWS_FOR_A_BYTE)
        work = p.experts * p.expert_elements * for_each_weight * len(self.timed_kinds)
        return round(usual * min(1, max(0.25, _USUAL_WORK / work)))

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        expert = p.expert_elements
        activations = 2 * size * (p.topk * (p.hidden + p.intermediate) + 3 * p.hidden)
        weights = p.experts * expert * (1.4 if p.format.is_packed else p.weight_bytes)  # in two layouts, with scales
        for_reference = 8 * (max(1, p.experts // MOST_CHUNKS) * expert + size * p.hidden)
        return int(weights) + activations + for_reference

    def miniature(self) -> MoETarget:
        p = self.problem
        small = replace(
            p,
            experts=min(p.experts, 8),
            hidden=min(p.hidden, 256),
            group_size=p.group_size and math.gcd(p.group_size, 128),
            intermediate=min(p.intermediate, 128),
            topk=min(p.topk, 2) if p.experts > 8 else p.topk,
            global_experts=p.global_experts and min(p.global_experts, 16),
        )
        return replace(self, problem=small, routing=self.routing if isinstance(self.routing, str) else "skewed")

    @property
    def rehearsal_buckets(self) -> Sequence[int]:
        return (1, 8)

    def inputs(self, case: Case, site: Site) -> Any:
        is_recorded = isinstance(self.routing, RecordedRouting) and case.kind == "recorded" and site.has_values
        if is_recorded and self.routing not in site.kept:
            site.kept[self.routing] = self.routing.ids()  # type: ignore[union-attr]
        return self.backend.load(
            make_inputs(self.problem, case, site, site.kept[self.routing] if is_recorded else None), site
        )

    def reference(self, inputs: Any, config: Config) -> Expected:
        return self.backend.allowed(reference(self.problem, self.backend.plain(inputs), self.numerics(config)))

    def cost(self, inputs: Any) -> Cost:
        p, args = self.problem, self.backend.plain(inputs)
        chosen = local_experts(args)
        chosen = chosen[chosen >= 0]
        moved = len(chosen.unique()) * p.expert_elements * p.format.moved_bits(p) / 8 + 2 * args.x.nbytes
        return Cost(moved, 2 * len(chosen) * p.expert_elements, p.format.quantises_rows or bool(p.activation_dtype))


def with_workload(target: TargetT, flags: MoEFlags | None) -> TargetT:
    """Returns the target with the routing that a command's flags ask for."""
    if flags is None or flags.routing is None:
        return replace(target, keeps_workload=True)
    if flags.routing in LOADS:
        return replace(target, routing=flags.routing)
    return replace(target, routing=RecordedRouting.open(flags.routing, target.problem, flags.layer_counts))
