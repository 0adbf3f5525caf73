"""An MoE layer as an engine's Triton kernel runs it. Each engine has a subclass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from autotune.device import Device
from autotune.engines.tuned.entries import Entry, EntryConfig
from autotune.engines.tuned.moe.names import MoEName
from autotune.engines.tuned.problem import TunedProblem
from autotune.moe.formats import FORMATS
from autotune.moe.problem import MOST_EXPERTS, MoEProblem
from autotune.problem import Config


@dataclass(frozen=True)
class EngineProblem(TunedProblem, MoEProblem):
    structures: ClassVar[tuple[type[EntryConfig]]]
    dtypes: ClassVar[tuple[str, ...]] = tuple(name for name, each in FORMATS.items() if not each.is_packed)
    forcing_flag: ClassVar[str]  # has the engine run this kernel, whatever it would prefer
    dtypes_asked: ClassVar[Sequence[str | None]]  # in the names that its loader can ask for
    packs_width: ClassVar[bool] = False  # N in a file's name counts packed elements, not weights.
    names_channels: ClassVar[bool] = False  # A file's name tells a scale for each channel from one for each tensor.
    splits_unevenly: ClassVar[bool] = False  # Its GPUs may hold different numbers of experts.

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

    @classmethod
    def name_fault(cls, name: MoEName) -> str | None:
        """Says why the engine would never ask for a file of this name."""
        return None if name.dtype in cls.dtypes_asked else f"never asks for dtype={name.dtype}"

    @classmethod
    def named_entry_fault(cls, entry: Entry, name: MoEName) -> str | None:
        """Says why this entry of that file would crash the engine, or be wrong, on any GPU."""
        lacking = next((key for key in ("BLOCK_SIZE_N", "BLOCK_SIZE_K") if key not in entry), None)
        return lacking and f"{lacking} is missing, which would crash the engine"

    def preferred_backends(self, device: Device) -> str | None:
        """Names the back ends that the engine tries before this kernel for this layer, on an NVIDIA GPU."""
        raise NotImplementedError

    def refusal(self, device: Device) -> str | None:
        """Says why the engine's kernel cannot run this layer, with the fix."""
        return self.format.refusal(device)

    def is_right_with(self, config: Any) -> bool:
        """This is false for a config with which the engine's kernel would give wrong numbers."""
        return True

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        return None

    def stand_in(self) -> None:
        return None

    def default_config(self, size: int, device: Device) -> Config:
        """Returns the engine's own default, which need not fit the device."""
        return self.adapter().default_config(self, size)

    def obstacle(self, config: Config, device: Device) -> str | None:
        return None

    def _launched_block_k(self, block_k: int) -> int:
        return block_k

    def least_shared_bytes(self, config: Any) -> int:
        """The pipeline holds all of its stages but one at least, and the compiler has the last word."""
        row_bytes = 1 if self.format.quantises_rows else 2
        needs = []
        for entry in config.to_entries():
            tile = entry["BLOCK_SIZE_M"] * row_bytes + entry.get("BLOCK_SIZE_N", 32) * self.format.bits / 8
            block_k = self._launched_block_k(entry.get("BLOCK_SIZE_K", 32))
            needs.append(int(tile * block_k * max(1, entry.get("num_stages", 2) - 1)))
        return max(needs)
