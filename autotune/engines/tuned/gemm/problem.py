"""The shape of a dense block-fp8 layer, and its config, for each engine."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from autotune import device as devices
from autotune.device import Device
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.tuned.entries import Entry, EntryConfig
from autotune.engines.tuned.files import tritons_fault
from autotune.engines.tuned.gemm.adapter import Adapter
from autotune.engines.tuned.names import device_part
from autotune.engines.tuned.problem import TunedProblem
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError, printable
from autotune.problem import Config, one_of, powers_of_two

_TILE = {"BLOCK_SIZE_M": "block_m", "BLOCK_SIZE_N": "block_n", "BLOCK_SIZE_K": "block_k", "GROUP_SIZE_M": "group"}
_OPTIONS = {"num_warps": "warps", "num_stages": "stages"}
_AMD = ("waves_per_eu", "kpack", "matrix_instr_nonkdim")


@dataclass(frozen=True)
class GemmConfig(EntryConfig):
    """0 stands for a key that is left out."""

    structure: ClassVar[str] = "vllm"
    keys: ClassVar = [{**_TILE, **_OPTIONS, **{key: key for key in _AMD}}]
    needed: ClassVar = tuple(_TILE)

    block_m: int = one_of(*powers_of_two(1, 512), default=64)
    block_n: int = one_of(*powers_of_two(1, 512), default=128)
    block_k: int = one_of(*powers_of_two(16, 1024), default=128)
    group: int = one_of(*range(1, 65), 128, 256, default=32)
    warps: int = one_of(0, *powers_of_two(1, 32), default=0)
    stages: int = one_of(*range(11), default=0)
    waves_per_eu: int = one_of(*range(9), default=0, searched=False)
    kpack: int = one_of(0, 1, 2, default=0, searched=False)
    matrix_instr_nonkdim: int = one_of(0, 4, 16, 32, default=0, searched=False)

    @property
    def needs_hopper(self) -> bool:
        return False


@dataclass(frozen=True)
class SglangGemmConfig(GemmConfig):
    structure: ClassVar[str] = "sglang"
    keys: ClassVar = [{**GemmConfig.keys[0], "SWAP_AB": "swap", "SPLIT_K": "split_k"}]

    swap: bool = one_of(False, True, default=False)
    split_k: int = one_of(*powers_of_two(1, 64), default=1)

    @property
    def needs_hopper(self) -> bool:
        return self.swap or self.split_k > 1


def _is_on(variable: str, default: str = "0") -> bool:
    return os.environ.get(variable, default).lower() in ("1", "true")


@dataclass(frozen=True)
class GemmProblem(TunedProblem):
    op: ClassVar[str] = "gemm"
    buckets: ClassVar[tuple[int, ...]] = powers_of_two(1, 4096)
    forcing_flag: ClassVar[str]
    default_stages: ClassVar[int]
    block_separator: ClassVar[str]  # in a file's name
    own_folder: ClassVar[str]  # in the engine's package

    n: int  # the layer's outputs
    k: int  # its inputs
    block_shape: tuple[int, int] = (128, 128)
    dtype: str = "bf16"  # of the result

    def __post_init__(self) -> None:
        self.require_positive("n", "k", most=1 << 20)
        self.require_one_of("dtype", ("bf16", "fp16"))
        if len(block := self.block_shape) != 2 or not set(block) <= set(powers_of_two(32, 512)):
            raise InputError(
                f"--block-shape {printable('x'.join(map(str, block)))} cannot run: it needs two powers of two from 32 "
                "to 512. Use, for example, --block-shape 128x128."
            )

    def preferred_kernels(self, device: Device) -> str | None:
        """Names the kernels that the engine tries before this one, in today's environment."""
        raise NotImplementedError

    def adapter(self) -> Adapter:
        return Adapter(super().adapter())

    def file_paths(self, device_name: str) -> list[Path]:
        device, block = self.host.device_slug(device_name), self.block_separator.join(map(str, self.block_shape))
        return [Path(f"N={self.n},K={self.k},{device_part(device)},dtype=fp8_w8a8,block_shape=[{block}].json")]

    @property
    def default_entry(self) -> dict[str, Any]:
        return GemmConfig(64, *self.block_shape, 32, 4, self.default_stages).to_entries()[0]

    def default_config(self, size: int, device: Device) -> Config:
        return self.structures[0].from_entries(self.default_entry)

    def obstacle(self, config: Config, device: Device) -> str | None:
        assert isinstance(config, GemmConfig)
        if config.block_k > self.block_shape[1]:
            return (
                f"BLOCK_SIZE_K {config.block_k} is longer than a scale's {self.block_shape[1]} inputs, so "
                f"{self.host.title} would silently give wrong numbers"
            )
        if config.needs_hopper and not device.arch.has_warpgroup_mma:
            return "SWAP_AB and SPLIT_K are keys of the kernel for Hopper, and would crash the engine on this GPU"
        return None

    def entry_fault(self, entry: Entry, device_name: str) -> str | None:
        config = self.structures[0].from_entries(entry)
        assert isinstance(config, GemmConfig)
        if not config.needs_hopper and (idle := {"SWAP_AB", "SPLIT_K"} & set(entry)):
            return f"{min(idle)} must be left out where nothing is swapped or split, or it would crash the engine"
        device = devices.named(device_name if devices.is_known(device_name) else "sm_90")
        return tritons_fault(entry, True, device_name) or self.obstacle(config, device)

    def least_shared_bytes(self, config: Config) -> int:
        assert isinstance(config, GemmConfig)
        return (config.block_m + config.block_n) * config.block_k * max(1, config.stages - 1)


@dataclass(frozen=True)
class VllmGemm(GemmProblem):
    host: ClassVar = VLLM
    structures: ClassVar = (GemmConfig,)
    forcing_flag = "--linear-backend triton"
    default_stages = 2
    block_separator = ","
    own_folder = "model_executor/layers/quantization/utils/configs"

    engine: str = "vllm"

    def preferred_kernels(self, device: Device) -> str | None:
        if device.arch.is_amd:
            return "AITER" if _is_on("VLLM_ROCM_USE_AITER") else None
        if device.arch.name == "sm_89":
            return None if _is_on("VLLM_STRICT_QUANT_SCHEME") else "Marlin"
        return "DeepGEMM, CUTLASS or Marlin"


@dataclass(frozen=True)
class SglangGemm(GemmProblem):
    host: ClassVar = SGLANG
    structures: ClassVar = (SglangGemmConfig,)
    forcing_flag = "--fp8-gemm-backend triton"
    default_stages = 3
    block_separator = ", "
    own_folder = "kernels/ops/gemm/configs"

    engine: str = "sglang"

    def preferred_kernels(self, device: Device) -> str | None:
        arch, is_usual = device.arch, self.block_shape[1] == 128
        if arch.is_amd:
            return "AITER" if is_usual and _is_on("SGLANG_USE_AITER") else None
        if arch.name == "sm_90":
            is_there = _is_on("SGLANG_ENABLE_JIT_DEEPGEMM", "1") and (device.index is None or find_spec("deep_gemm"))
            fits = (is_usual or self.block_shape == (32, 32)) and self.n % 64 == self.k % self.block_shape[1] == 0
            return "DeepGEMM" if is_there and fits else None
        return "DeepGEMM, FlashInfer or CUTLASS" if is_usual and arch.has_tma else None
