"""Our MoE layer as a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError
from autotune.kernels.moe.config import DirectConfig, TiledConfig
from autotune.kernels.moe.launch import launch
from autotune.kernels.moe.layout import MoEArguments
from autotune.kernels.moe.problem import ACTIVATIONS, MoEProblem
from autotune.problem import Config, ceil_power_of_two, suggest
from autotune.targets.base import Case, Cost, Expected, Site, Target
from autotune.targets.moe_inputs import LOADS, make_inputs
from autotune.targets.moe_reference import Numerics, local_experts, reference
from autotune.targets.recorded import RecordedRouting

_REGISTERS = 255  # of a thread
_BLOCK_REGISTERS = 65_536


@dataclass(frozen=True)
class MoETarget(Target):
    problem: MoEProblem
    routing: str | RecordedRouting = "uniform"  # or the path of recorded ids
    activation: str = "silu"
    is_repeatable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.problem.ungated and self.activation == "silu":
            object.__setattr__(self, "activation", "relu2")
        if self.activation not in ACTIVATIONS:
            raise InputError(
                f"--activation {self.activation} is not supported. {suggest(self.activation, ACTIVATIONS)}"
            )
        problem = self.problem
        if problem.ungated != (self.activation == "relu2"):
            raise InputError("Experts without a gate have the activation relu2, and only they. Give both, or neither.")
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

    @property
    def timed_kinds(self) -> Sequence[str]:
        return LOADS[self.routing] if isinstance(self.routing, str) else ("recorded",)

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("crowded", "padded")

    def refusal(self, device: Device) -> str | None:
        if self.problem.dtype == "fp8" and device.arch.fp8_dtype is None:
            return (
                f"--dtype fp8 needs fp8 matrix units, which {device.name} ({device.arch.name}) lacks. Use --dtype bf16."
            )
        return None

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        expert = p.expert_elements
        activations = 2 * size * (p.topk * (p.hidden + p.intermediate) + 3 * p.hidden)
        return p.experts * expert * p.weight_bytes + activations + 8 * (expert + size * p.hidden)  # and the reference

    def miniature(self) -> MoETarget:
        p = self.problem
        small = replace(
            p,
            experts=min(p.experts, 8),
            hidden=min(p.hidden, 256),
            intermediate=min(p.intermediate, 128),
            topk=min(p.topk, 2) if p.experts > 8 else p.topk,
            global_experts=p.global_experts and min(p.global_experts, 16),
        )
        return replace(self, problem=small, routing=self.routing if isinstance(self.routing, str) else "skewed")

    @property
    def rehearsal_buckets(self) -> Sequence[int]:
        return (1, 8)

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        if isinstance(config, DirectConfig):
            return self._direct_feasible(config, bucket, device)
        assert isinstance(config, TiledConfig)
        return self._suits_load(config, bucket, device) and self._fits(config, device)

    def _direct_feasible(self, config: DirectConfig, tokens: int, device: Device) -> bool:
        p = self.problem
        if tokens > 1 and (tokens > 32 or p.rows_per_expert(tokens) > 0.5):  # it reads an expert once for each row
            return False
        if device.is_interpreter:  # which pays by the program
            return min(config.up_block_n, config.down_block_n) >= 16
        for block_n, block_k, warps, k, blocks in (
            (config.up_block_n, config.up_block_k, config.up_warps, p.hidden, 2),
            (config.down_block_n, config.down_block_k, config.down_warps, p.intermediate, p.topk),
        ):
            registers = blocks * block_k * (block_n * p.weight_bytes + 1) / (4 * 32 * warps)
            has_a_run_a_thread = warps == 1 or block_k >= 8 * 32 * warps
            if block_k > ceil_power_of_two(k, 256) or registers > 200 or not has_a_run_a_thread:
                return False
        return True

    def _suits_load(self, config: TiledConfig, tokens: int, device: Device) -> bool:
        rows, pairs = self.problem.rows_per_expert(tokens), tokens * self.problem.topk
        busy = rows * (1 if self.routing == "uniform" else 4)
        return (
            min(rows / 3, 64) <= config.block_m <= max(16, 6 * busy)
            and (config.sort_programs == 1 or pairs > 512)
            and (config.sort_programs > 1 or pairs <= 8192)
            and (max(config.up_tail, config.down_tail) == 0 or 2 * busy > config.block_m)
            and (config.block_m >= 64 or not config.up_paired)
            and (max(config.up_group, config.down_group) == 1 or 3 * busy > config.block_m)
        )

    def _fits(self, config: TiledConfig, device: Device) -> bool:
        p = self.problem
        if p.shared_bytes(config, device) > device.arch.shared_bytes:
            return False
        if config.down_walk > 1 and config.down_walk * config.down_block_n > ceil_power_of_two(p.hidden):
            return False
        if config.up_paired and p.ungated:
            return False
        scaled = p.dtype == "fp8"  # each product is then held beside the sums, to be scaled
        for gemm, n, k, sums in (("up", p.intermediate, p.hidden, p.parts), ("down", p.hidden, p.intermediate, 1)):
            block_n, block_k, warps, swap = (
                getattr(config, f"{gemm}_{name}") for name in ("block_n", "block_k", "warps", "swap")
            )
            products = scaled * (sums if config.up_paired else 1)
            registers = (sums + products) * config.block_m * block_n / (32 * warps)
            if registers > min(_REGISTERS, _BLOCK_REGISTERS / (32 * warps)) - 48:
                return False
            if block_n > ceil_power_of_two(n, 64) or block_k > ceil_power_of_two(k, 64):
                return False
            if config.block_m * block_n < 128 * warps or (device.arch.has_warpgroup_mma and swap and block_n < 64):
                return False
        return True

    def numerics(self, config: Config) -> Numerics:
        if self.problem.dtype != "fp8" or self.problem.static_scales or not isinstance(config, TiledConfig):
            return Numerics()
        return Numerics(self.problem.input_group, self.problem.inner_group(config))

    def inputs(self, case: Case, site: Site) -> MoEArguments:
        is_recorded = isinstance(self.routing, RecordedRouting) and case.kind == "recorded" and site.has_values
        if is_recorded and self.routing not in site.kept:
            site.kept[self.routing] = self.routing.ids()  # type: ignore[union-attr]
        return make_inputs(self.problem, case, site, self.activation, site.kept[self.routing] if is_recorded else None)

    def launch(self, inputs: MoEArguments, config: Config, device: Device) -> Tensor:
        out = inputs.x.new_empty(inputs.x.shape)
        launch(self.problem, inputs, config, out)
        return out

    def reference(self, inputs: MoEArguments, config: Config) -> Expected:
        return reference(inputs, self.problem.block_shape, self.numerics(config))

    def cost(self, inputs: MoEArguments) -> Cost:
        p, chosen = self.problem, local_experts(inputs)
        chosen = chosen[chosen >= 0]
        expert = p.expert_elements
        moved = len(chosen.unique()) * expert * p.weight_bytes + 2 * inputs.x.nbytes
        return Cost(moved, 2 * len(chosen) * expert, p.dtype == "fp8")
