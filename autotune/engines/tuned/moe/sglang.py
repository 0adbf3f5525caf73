"""SGLang's Triton MoE kernel: its config, its files, and what it cannot run."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

from autotune.device import Device
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.tuned.entries import Entry
from autotune.engines.tuned.moe.config import structure_for
from autotune.engines.tuned.moe.names import MoEName, file_stem
from autotune.engines.tuned.moe.problem import EngineProblem

SglangConfig = structure_for("SglangConfig", __name__, "sglang", gemms=("up_", "down_"), tma=False)


@dataclass(frozen=True)
class SglangProblem(EngineProblem):
    host: ClassVar = SGLANG
    structures: ClassVar = (SglangConfig,)
    forcing_flag = "--moe-runner-backend triton"
    dtypes_asked = (None, "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32")
    packs_width = True
    names_channels = True

    engine: str = "sglang"

    @property
    def down_block_shape(self) -> tuple[int, int] | None:
        """For a shard that cuts a block, SGLang refines only the side that TP cuts: w1's rows, and w2's columns."""
        block = self.block_shape
        return (block[1], block[0]) if block and 32 <= block[0] < block[1] else block

    def file_paths(self, device_name: str) -> list[Path]:
        stem = file_stem(self.experts, self.weight_shapes[1][2], SGLANG.device_slug(device_name), self.dtype_name)
        stem += f",block_shape={list(self.block_shape)}" if self.block_shape else ""
        stem += ",per_channel_quant=True" if self.scales == "channel" else ""
        folder = Path("configs", "triton_" + metadata.version("triton").split("+")[0].replace(".", "_"))
        return [folder / f"{stem}.json", folder / f"{stem}_down.json"]

    @classmethod
    def name_fault(cls, name: MoEName) -> str | None:
        if name.block_shape and name.dtype not in ("fp8_w8a8", "int8_w8a8"):
            return "never asks for a block_shape with this dtype"
        return super().name_fault(name)

    @classmethod
    def named_entry_fault(cls, entry: Entry, name: MoEName) -> str | None:
        if "SPLIT_K" in entry:
            return "SPLIT_K is a key of vLLM's kernel, and would crash SGLang"
        if name.block_shape and entry.get("BLOCK_SIZE_K", 0) > name.block_shape[1]:
            return (
                f"BLOCK_SIZE_K {entry['BLOCK_SIZE_K']} is longer than a scale's {name.block_shape[1]} inputs, so "
                "SGLang would silently give wrong numbers"
            )
        return super().named_entry_fault(entry, name)

    def preferred_backends(self, device: Device) -> str | None:
        if self.group_size:
            return "Marlin"
        return "FlashInfer" if device.arch.has_tensor_memory and self.format.quantises_rows else None

    def refusal(self, device: Device) -> str | None:
        activation = self.activation_function
        # Its kernel for this clamp asserts DeepSeek-V4's limit.
        if (
            activation.limit
            and activation.name not in ("swigluoai", "swiglustep")
            and (activation.name, activation.limit) != ("silu", 10)
        ):
            return f"SGLang cannot clamp {activation.name} at {activation.limit:g}. Use --swiglu-limit 10 with silu."
        return super().refusal(device)

    def is_right_with(self, config: Any) -> bool:
        """It loads one scale for each step, so a step longer than a scale's block would be wrong."""
        pairs = zip(config.to_entries(), (self.block_shape, self.down_block_shape), strict=True)
        return all(block is None or entry.get("BLOCK_SIZE_K", 32) <= block[1] for entry, block in pairs)
