"""SGLang's Triton MoE kernel: its problem, its config and its back end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from autotune.device import Device
from autotune.engines.backend import EngineMoE
from autotune.engines.config import structure_for, to_entries
from autotune.engines.problem import EngineProblem
from autotune.engines.sglang.engine import SGLANG
from autotune.problem import Config

SglangConfig = structure_for("SglangConfig", __name__, "sglang", gemms=("up_", "down_"), tma=False)


@dataclass(frozen=True)
class SglangProblem(EngineProblem):
    host: ClassVar = SGLANG
    structures: ClassVar[tuple[type[Config], ...]] = (SglangConfig,)

    engine: str = "sglang"

    @property
    def backend(self) -> type[SglangMoE]:
        return SglangMoE

    @property
    def down_block_shape(self) -> tuple[int, int] | None:
        """For a shard that cuts a block, SGLang refines only the side that TP cuts: w1's rows, and w2's columns."""
        block = self.block_shape
        return (block[1], block[0]) if block and 32 <= block[0] < block[1] else block


class SglangMoE(EngineMoE):
    forcing_flag = "--moe-runner-backend triton"

    def preferred_backends(self, device: Device) -> str | None:
        if self.problem.group_size:
            return "Marlin"
        return "FlashInfer" if device.arch.has_tensor_memory and self.problem.format.quantises_rows else None

    def refusal(self, device: Device) -> str | None:
        activation = self.problem.activation_function
        # Its kernel for this clamp asserts DeepSeek-V4's limit.
        if (
            activation.limit
            and activation.name not in ("swigluoai", "swiglustep")
            and (activation.name, activation.limit) != ("silu", 10)
        ):
            return f"SGLang cannot clamp {activation.name} at {activation.limit:g}. Use --swiglu-limit 10 with silu."
        return super().refusal(device)

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        """It loads one scale for each step, so a step longer than a scale's block would be wrong."""
        blocks = self.problem.block_shape, self.problem.down_block_shape
        pairs = zip(to_entries(config), blocks, strict=True)
        fits = all(block is None or entry.get("BLOCK_SIZE_K", 32) <= block[1] for entry, block in pairs)
        return fits and super().feasible(config, bucket, device)
