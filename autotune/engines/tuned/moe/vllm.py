"""vLLM's Triton MoE kernel: its config, its files, and what it cannot run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

from autotune.device import Architecture, Device
from autotune.engines.tuned.entries import Entry
from autotune.engines.tuned.moe.config import structure_for
from autotune.engines.tuned.moe.names import MoEName, file_stem
from autotune.engines.tuned.moe.problem import EngineProblem
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError
from autotune.problem import Config

VllmConfig = structure_for("VllmConfig", __name__, "vllm", gemms=("",), tma=True)  # one entry serves both GEMMs


def _bytes_in_flight(weight_bytes: float, arch: Architecture, config: Any) -> float:
    """Estimates the weights that one SM has on their way from memory, over all the blocks that fit it."""
    (entry,) = config.to_entries()
    rows, columns, depth = (entry.get(f"BLOCK_SIZE_{axis}", 32) for axis in "MNK")
    stages, threads = entry.get("num_stages", 2), 32 * entry.get("num_warps", 4)
    ahead = max(1, stages - 1)
    shared = (rows + columns) * depth * weight_bytes * (stages if arch.has_wide_mma and rows >= 64 else ahead)
    registers = min(255, rows * columns * (2 if weight_bytes == 1 else 1) / threads + 48)
    blocks = min((arch.shared_bytes + 1024) // (shared + 1024), 65536 // (registers * threads), 2048 // threads)
    return max(1, blocks) * ahead * columns * depth * weight_bytes


@dataclass(frozen=True)
class VllmProblem(EngineProblem):
    host: ClassVar = VLLM
    structures: ClassVar = (VllmConfig,)
    other_keys: ClassVar = ("triton_version",)
    forcing_flag = "--moe-backend triton"
    dtypes_asked = (None, "fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32")
    splits_unevenly = True

    engine: str = "vllm"

    def file_paths(self, device_name: str) -> list[Path]:
        stem = file_stem(self.experts, self.intermediate, VLLM.device_slug(device_name), self.dtype_name)
        block = ",block_shape=[{},{}]".format(*self.block_shape) if self.block_shape else ""
        return [Path(f"{stem}{block}.json")]

    @classmethod
    def name_fault(cls, name: MoEName) -> str | None:
        if name.dtype == "nvfp4_emulation":
            raise InputError("vLLM reads this file for its emulation of NVFP4 on gfx950, a kernel that we cannot run.")
        if name.is_down and not (name.dtype == "fp8_w8a8" and name.block_shape):
            return "asks for a _down file only for block fp8"
        return super().name_fault(name)

    @classmethod
    def named_entry_fault(cls, entry: Entry, name: MoEName) -> str | None:
        if name.dtype not in ("int4_w4a16", "int8_w8a16"):
            return super().named_entry_fault(entry, name)
        # For grouped integers it fills in the tile's sizes, and launches another kernel.
        return (
            "USE_TMA is no key of its int4 kernel, and would crash the engine"
            if "USE_TMA" in entry and "4" in name.dtype
            else None
        )

    def _launched_block_k(self, block_k: int) -> int:
        return min((block_k, *(self.block_shape or ())))

    def preferred_backends(self, device: Device) -> str | None:
        is_hopper_block = device.arch.name == "sm_90" and self.block_shape is not None and not self.global_experts
        if is_hopper_block or self.block_shape not in (None, (128, 128)):
            return None
        return "FlashInfer, DeepGEMM or CUTLASS" if self.format.is_multiplied_as_stored else "Marlin"

    def refusal(self, device: Device) -> str | None:
        activation = self.activation_function
        if activation.limit and activation.name.startswith("gelu"):
            return f"vLLM cannot clamp {activation.name}. Drop --swiglu-limit."
        return super().refusal(device)

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        return cache(partial(_bytes_in_flight, self.weight_bytes, device.arch))
