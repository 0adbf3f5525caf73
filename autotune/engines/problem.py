"""An MoE layer as an engine's Triton kernel runs it. Each engine's package has a subclass."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from autotune.device import Device
from autotune.engines.config import to_entries
from autotune.engines.engine import LARGEST_STEP, Engine
from autotune.moe.formats import FORMATS
from autotune.moe.problem import MOST_EXPERTS, MoEProblem
from autotune.problem import Config

if TYPE_CHECKING:
    from autotune.engines.backend import EngineMoE


@dataclass(frozen=True)
class EngineProblem(MoEProblem):
    dtypes: ClassVar[tuple[str, ...]] = tuple(name for name, each in FORMATS.items() if not each.is_packed)
    host: ClassVar[Engine]

    group_size: int | None = None  # integer weights under one scale; None for a whole row
    shared_experts: int | None = None  # fused into the layer, and counted in `experts` and `topk`
    engine: str = ""

    def __post_init__(self) -> None:
        self.require_positive("shared_experts", most=MOST_EXPERTS)
        super().__post_init__()

    @property
    def dtype_name(self) -> str | None:
        return self.format.engine_name

    @property
    def engine_block(self) -> list[int] | None:
        return [0, self.group_size] if self.group_size else list(self.block_shape) if self.block_shape else None

    @property
    def weight_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        packed = self.format.per_byte
        w1 = self.experts, self.parts * self.intermediate, self.hidden // packed
        return w1, (self.experts, self.hidden, self.intermediate // packed)

    @property
    def backend(self) -> type[EngineMoE]:
        raise NotImplementedError

    def version(self) -> str:
        return self.host.version()

    def adapter(self) -> Any:
        return self.host.adapter()

    def file_paths(self, device_name: str) -> list[Path]:
        return self.host.file_paths(self, device_name)

    def entries(self, config: Config) -> list[dict[str, Any]]:
        return to_entries(config)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.buckets_up_to(LARGEST_STEP)

    def stand_in(self) -> None:
        return None

    def default_config(self, size: int, device: Device) -> Config:
        """The engine's own, which need not fit the device."""
        return self.adapter().default_config(self, size)

    def obstacle(self, config: Config, device: Device) -> str | None:
        return None

    def _launched_block_k(self, block_k: int) -> int:
        return block_k

    def least_shared_bytes(self, config: Config) -> int:
        """The pipeline holds all of its stages but one at least, and the compiler has the last word."""
        needs, row_bytes = [], 1 if self.format.quantises_rows else 2
        for entry in to_entries(config):
            tile = entry["BLOCK_SIZE_M"] * row_bytes + entry.get("BLOCK_SIZE_N", 32) * self.format.bits / 8
            block_k = self._launched_block_k(entry.get("BLOCK_SIZE_K", 32))
            needs.append(int(tile * block_k * max(1, entry.get("num_stages", 2) - 1)))
        return max(needs)
