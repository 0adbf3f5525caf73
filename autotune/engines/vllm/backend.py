"""vLLM's Triton MoE kernel: its problem, its config and its back end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

from autotune.device import Architecture, Device
from autotune.engines.backend import EngineMoE
from autotune.engines.config import structure_for, to_entries
from autotune.engines.problem import EngineProblem
from autotune.engines.vllm.engine import VLLM
from autotune.problem import Config

VllmConfig = structure_for("VllmConfig", __name__, "vllm", gemms=("",), tma=True)  # one entry serves both GEMMs


@dataclass(frozen=True)
class VllmProblem(EngineProblem):
    host: ClassVar = VLLM
    structures: ClassVar[tuple[type[Config], ...]] = (VllmConfig,)

    engine: str = "vllm"

    @property
    def backend(self) -> type[VllmMoE]:
        return VllmMoE

    def _launched_block_k(self, block_k: int) -> int:
        return min((block_k, *(self.block_shape or ())))


def _bytes_in_flight(weight_bytes: float, arch: Architecture, config: Config) -> float:
    """Roughly, the weights that one multiprocessor has on their way from memory, over all the blocks that fit it."""
    (entry,) = to_entries(config)
    rows, columns, depth = (entry.get(f"BLOCK_SIZE_{axis}", 32) for axis in "MNK")
    stages, threads = entry.get("num_stages", 2), 32 * entry.get("num_warps", 4)
    ahead = max(1, stages - 1)
    shared = (rows + columns) * depth * weight_bytes * (stages if arch.has_wide_mma and rows >= 64 else ahead)
    registers = min(255, rows * columns * (2 if weight_bytes == 1 else 1) / threads + 48)
    blocks = min((arch.shared_bytes + 1024) // (shared + 1024), 65536 // (registers * threads), 2048 // threads)
    return max(1, blocks) * ahead * columns * depth * weight_bytes


class VllmMoE(EngineMoE):
    forcing_flag = "--moe-backend triton"

    def preferred_backends(self, device: Device) -> str | None:
        p = self.problem
        is_hopper_block = device.arch.name == "sm_90" and p.block_shape is not None and not p.global_experts
        if is_hopper_block or p.block_shape not in (None, (128, 128)):
            return None
        return "FlashInfer, DeepGEMM or CUTLASS" if p.format.is_multiplied_as_stored else "Marlin"

    def refusal(self, device: Device) -> str | None:
        activation = self.problem.activation_function
        if activation.limit and activation.name.startswith("gelu"):
            return f"vLLM cannot clamp {activation.name}. Drop --swiglu-limit."
        return super().refusal(device)

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        return cache(partial(_bytes_in_flight, self.problem.weight_bytes, device.arch))
