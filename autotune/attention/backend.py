"""Our kernels as a back end of attention, and which of their configs are worth compiling."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from autotune.attention.config import HopperConfig, RaggedConfig, SplitConfig
from autotune.attention.kernels.launch import AttentionArguments, launch, result_type
from autotune.attention.problem import AttentionProblem
from autotune.backend import Backend
from autotune.device import Device
from autotune.problem import Config, ceil_power_of_two
from autotune.store.folders import shipped


@dataclass(frozen=True)
class TritonAttention(Backend):
    problem: AttentionProblem
    is_foreign: ClassVar[bool] = False
    is_repeatable: ClassVar[bool] = True

    @property
    def space_file(self) -> Path:
        return shipped("search_spaces") / f"{self.problem.op}.toml"

    def refusal(self, device: Device) -> str | None:
        if self.problem.cache_bytes == 1 and device.arch.fp8_dtype is None:
            return (
                f"--kv-dtype fp8 needs a GPU with fp8, which {device.name} ({device.arch.name}) lacks. Drop the flag."
            )
        return None

    def launch(self, loaded: AttentionArguments, config: Config, device: Device) -> Tensor | tuple[Tensor, Tensor]:
        out = loaded.q.new_empty((*loaded.q.shape[:-1], loaded.v.shape[-1]), dtype=result_type(loaded.q))
        lse = out.new_empty(out.shape[:-1], dtype=torch.float32) if loaded.return_lse else None
        launch(self.problem, loaded, config, device, out, lse)
        return out if lse is None else (out, lse)

    def _is_feasible_on_hopper(self, config: HopperConfig, device: Device) -> bool:
        """A thread holds its share of the sums, of a tile's scores, and of the weights of the tile before."""
        heads = self.problem.hopper_geometry()
        width = sum(piece.block for piece in heads.value_pieces)
        if self.problem.shared_bytes(config, device) > device.arch.shared_bytes or config.head_group > heads.kv_heads:
            return False
        if config.is_swapped:
            rows = ceil_power_of_two(heads.group * heads.queries, 16)
            return config.block_m == rows and rows * width * (3 - self.problem.cache_bytes) <= 16384
        if self.problem.op == "decode" and heads.group * heads.queries <= 16:  # The swapped tiles do that better.
            return False
        if config.block_m == 192 and self.problem.cache_bytes == 1:  # Beside a widener, three groups spill registers.
            return False
        held = width / (4 if heads.values_in_keys else 2) + 0.75 * config.block_n
        return held <= (128 if config.block_m == 192 else 192 if self.problem.cache_bytes == 2 else 176)

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        heads = self.problem.geometry()
        if isinstance(config, HopperConfig):
            return self._is_feasible_on_hopper(config, device)
        assert isinstance(config, SplitConfig | RaggedConfig)
        width = sum(piece.block for piece in heads.value_pieces)
        registers = config.block_m * (width + config.block_n) / (32 * config.warps)
        if (
            registers > min(208, 1600 / config.warps)
            or (device.arch.has_dependent_launch and not config.overlap)  # it saves 2 to 3 us at any size
            or self.problem.shared_bytes(config, device) > device.arch.shared_bytes
        ):
            return False
        if isinstance(config, RaggedConfig):
            fills_its_warps = config.block_m >= 16 * config.warps or width > 128
            return (
                fills_its_warps
                and config.head_group <= heads.kv_heads
                and config.block_m <= max(64, 2 * bucket * heads.group)
            )
        # These hold addresses and operands.
        load_registers = config.block_n * heads.loaded_width * (1 + config.twins) / (32 * config.warps)
        return (
            config.block_m <= ceil_power_of_two(heads.group * heads.queries * (1 + config.twins), 16)
            and 16 <= load_registers <= 320
            and not (config.swap and (config.warps < 4 or not device.arch.has_wide_mma))
        )
