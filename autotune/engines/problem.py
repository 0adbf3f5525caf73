"""An MoE layer as an engine runs it."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from packaging.version import Version

from autotune.device import Device
from autotune.engines.config import SglangConfig, VllmConfig, to_entries
from autotune.errors import AutotuneError, InputError, summary
from autotune.kernels.moe.problem import MoEProblem
from autotune.machine import installed_version
from autotune.problem import Config

INTEGER_DTYPES = ("int8_w8a16", "int4_w4a16")


@dataclass(frozen=True)
class EngineProblem(MoEProblem):
    dtypes: ClassVar[tuple[str, ...]] = (*MoEProblem.dtypes, *INTEGER_DTYPES)
    title: ClassVar[str]
    oldest: ClassVar[str]  # the version that the adapter was written for
    variable: ClassVar[str]  # names the folder of tuned files

    group_size: int | None = None  # integer weights under one scale; None for a whole row
    shared_experts: int | None = None  # fused into the layer, and counted in `experts` and `topk`
    engine: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("group_size", "shared_experts")
        if self.dtype == "int4_w4a16" and self.group_size is None:
            object.__setattr__(self, "group_size", 128)
        if self.group_size and self.dtype not in INTEGER_DTYPES:
            raise InputError(f"--dtype {self.dtype} has no groups. Drop --group-size.")
        if self.group_size and (self.hidden % self.group_size or self.intermediate % self.group_size):
            raise InputError(
                f"--group-size {self.group_size} must divide --hidden {self.hidden} and --intermediate "
                f"{self.intermediate}. Use a smaller group."
            )

    @property
    def weight_bytes(self) -> int:
        """As we hold them for the reference; the engine's int4 takes half."""
        return 2 if self.dtype in ("bf16", "fp16") else 1

    @property
    def dtype_name(self) -> str | None:
        return {"bf16": None, "fp16": None, "fp8": "fp8_w8a8"}.get(self.dtype, self.dtype)

    @property
    def engine_block(self) -> list[int] | None:
        return [0, self.group_size] if self.group_size else list(self.block_shape) if self.block_shape else None

    @property
    def weight_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        packed = 2 if self.dtype == "int4_w4a16" else 1
        w1 = self.experts, self.parts * self.intermediate, self.hidden // packed
        return w1, (self.experts, self.hidden, self.intermediate // packed)

    def version(self) -> str:
        if (version := installed_version(self.engine)) is None:
            raise InputError(
                f"--engine {self.engine} tunes the installed {self.title}'s kernel, and there is none. Run this in "
                f"{self.title}'s environment, or drop --engine to tune ours."
            )
        return version

    def adapter(self) -> Any:
        """The module that imports the engine, which takes seconds."""
        version = self.version()
        if Version(Version(version).base_version) < Version(self.oldest):
            raise InputError(f"{self.title} {version} is not supported. Upgrade it to {self.oldest} or later.")
        try:
            return import_module(f"autotune.engines.{self.engine}")
        except Exception as error:
            raise AutotuneError(
                f"{self.title} {version}'s MoE kernel could not be imported ({summary(error)}). Check that "
                f"{self.title} itself starts here; this version of autotune was made for {self.oldest}."
            ) from None

    def default_config(self, size: int, device: Device) -> Config:
        """The engine's own, which need not fit the device."""
        return self.adapter().default_config(self, size)

    def obstacle(self, config: Config, device: Device) -> str | None:
        return None

    def least_shared_bytes(self, config: Config) -> int:
        """The pipeline holds all of its stages but one at least, and the compiler has the last word."""
        needs, row_bytes = [], 1 if self.dtype == "fp8" else 2
        for entry in to_entries(config):
            block_k = entry.get("BLOCK_SIZE_K", 32)
            if self.block_shape and self.engine == "vllm":
                block_k = min(block_k, *self.block_shape)
            weight_bytes = 0.5 if self.dtype == "int4_w4a16" else self.weight_bytes
            tile = entry["BLOCK_SIZE_M"] * row_bytes + entry.get("BLOCK_SIZE_N", 32) * weight_bytes
            needs.append(int(tile * block_k * max(1, entry.get("num_stages", 2) - 1)))
        return max(needs)


@dataclass(frozen=True)
class VllmProblem(EngineProblem):
    structures: ClassVar[tuple[type[Config], ...]] = (VllmConfig,)
    title: ClassVar[str] = "vLLM"
    oldest: ClassVar[str] = "0.35"
    variable: ClassVar[str] = "VLLM_TUNED_CONFIG_FOLDER"

    engine: str = "vllm"


@dataclass(frozen=True)
class SglangProblem(EngineProblem):
    structures: ClassVar[tuple[type[Config], ...]] = (SglangConfig,)
    title: ClassVar[str] = "SGLang"
    oldest: ClassVar[str] = "1.0"
    variable: ClassVar[str] = "SGLANG_MOE_CONFIG_DIR"

    engine: str = "sglang"

    @property
    def down_block_shape(self) -> tuple[int, int] | None:
        """For a shard that cuts a block, SGLang refines only the side that TP cuts: w1's rows, and w2's columns."""
        block = self.block_shape
        return (block[1], block[0]) if block and 32 <= block[0] < block[1] else block


ENGINES: dict[str, type[EngineProblem]] = {"vllm": VllmProblem, "sglang": SglangProblem}
