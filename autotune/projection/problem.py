"""The sizes and the format of a projection, and which configs can run it."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from autotune.device import Device
from autotune.errors import InputError, printable
from autotune.machine import hopper_obstacle
from autotune.problem import Config, Problem, cdiv, ceil_power_of_two
from autotune.projection.config import DirectConfig, HopperConfig, StreamedConfig, TiledConfig
from autotune.runtime.registers import programs_that_fit

CHUNK_BYTES = 128  # of a row of weights, that one warp of `hopper` multiplies in a step
_MOST_STEPS = 64  # of `hopper`, whose loop is unrolled
_SPARE_REGISTERS = 40  # that a thread of `streamed` needs beside its sums and its widened weights


def is_block(given: object) -> bool:
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    return is_pair and all(type(side) is int and side > 0 for side in given) and given[1] % 32 == 0  # type: ignore[attr-defined, index]


@dataclass(frozen=True)
class LinearProblem(Problem):
    """`n` outputs from `k` inputs, for each of `heads` matrices. The defaults are Qwen3-30B-A3B's q, k and v."""

    op: ClassVar = "linear"
    structures: ClassVar = (TiledConfig, DirectConfig, HopperConfig, StreamedConfig)
    buckets: ClassVar = (1, 2, 4, 8, 16, 32, 64)
    most_useful: ClassVar = 64
    told_kinds: ClassVar = ("normed",)

    n: int = 5120
    k: int = 2048
    dtype: str = "bf16"  # of the weights
    block_shape: tuple[int, ...] | None = None
    scales: str | None = None  # of fp8 without blocks: "channel" or "tensor"
    input_dtype: str | None = None  # beside fp8, if it is not bf16
    heads: int | None = None
    transposed: bool = False  # The outputs of the weights lie side by side in memory, and not their inputs.
    float32_out: bool = False

    def __post_init__(self) -> None:
        self.require_positive("n", "k", "heads", most=1 << 24)
        self.require_switches("transposed", "float32_out")
        self.require_one_of("dtype", ("bf16", "fp16", "fp8"))
        if self.input_dtype is not None:
            self.require_one_of("input_dtype", ("bf16", "fp16") if self.is_fp8 else (self.dtype,))
        if self.input_dtype == "bf16" or not self.is_fp8:
            object.__setattr__(self, "input_dtype", None)
        if not self.is_fp8 and (self.block_shape or self.scales):
            raise InputError(f"--dtype {self.dtype} has no scales. Drop --block-shape and --scales, or use fp8.")
        if self.is_fp8:
            self._settle_scales()

    def _settle_scales(self) -> None:
        if self.heads:
            raise InputError("--heads goes only with 16-bit weights. Drop it, or use --dtype bf16.")
        if self.scales is not None:
            self.require_one_of("scales", ("channel", "tensor"))
            if self.block_shape is not None:
                raise InputError(f"--scales {self.scales} has no blocks. Drop it, or drop --block-shape.")
        elif is_block(block := self.block_shape or (128, 128)):
            object.__setattr__(self, "block_shape", tuple(block))
        else:
            raise InputError(
                f"--block-shape {printable(block)} cannot run: it needs two sizes, the second a multiple of 32. "
                "Use, for example, --block-shape 128x128."
            )

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "fp8"

    @property
    def weight_bytes(self) -> int:
        return 1 if self.is_fp8 else 2

    @property
    def row_dtype(self) -> str:
        return (self.input_dtype or "bf16") if self.is_fp8 else self.dtype

    @property
    def scale_block(self) -> tuple[int, ...]:
        """The outputs and the inputs under one scale."""
        return self.block_shape or (1 if self.scales == "channel" else self.n, self.k)

    def _fits_scales(self, inputs: int) -> bool:
        """Tells whether so many inputs, which are multiplied at once, always lie under one scale."""
        return self.block_shape is None or self.block_shape[1] % inputs == 0

    def steps(self, config: HopperConfig | StreamedConfig) -> int:
        """Returns those of one program."""
        if isinstance(config, StreamedConfig):
            return cdiv(self.k, config.block_k * config.splits)
        return cdiv(self.k * self.weight_bytes, CHUNK_BYTES * config.warps)

    def _stage_bytes(self, config: TiledConfig | StreamedConfig) -> int:
        return config.block_k * (2 * config.block_m + self.weight_bytes * config.block_n)

    def shared_bytes(self, config: Config) -> int:
        if isinstance(config, TiledConfig):
            return config.stages * self._stage_bytes(config)
        if isinstance(config, StreamedConfig):
            sums = 4 * config.block_m * config.block_n * config.groups
            return min(config.stages, self.steps(config)) * self._stage_bytes(config) + sums + 1024
        if not isinstance(config, HopperConfig):
            return 0
        stages = min(config.stages, self.steps(config)) * config.in_shared
        return config.warps * config.block_n * max(stages * CHUNK_BYTES, 4 * config.block_m)

    def residents(self, config: StreamedConfig, device: Device) -> int:
        """Returns the programs that an SM holds at once, by their shared memory and their registers."""
        sums, widened = config.block_n * config.block_m // 128, config.block_n * config.block_k // 256
        needed = config.groups * (_SPARE_REGISTERS + sums + self.is_fp8 * (sums + widened)) + config.loader_registers
        return max(1, min(3, programs_that_fit(needed), device.arch.shared_bytes // self.shared_bytes(config)))

    def _streamed_obstacle(self, config: StreamedConfig, device: Device) -> str | None:
        if self.heads or self.transposed or self.k % 16:
            return "streamed needs one matrix whose inputs lie side by side, in multiples of 16"
        if not self._fits_scales(config.block_k):
            return f"streamed needs scales for multiples of {config.block_k} inputs"
        if config.stages < self.steps(config) and config.stages % config.groups:
            return "its groups must divide its stages"
        return "its stages do not fit shared memory" if self.shared_bytes(config) > device.arch.shared_bytes else None

    def obstacle(self, config: Config, device: Device) -> str | None:
        if isinstance(config, TiledConfig) and not self._fits_scales(config.block_k):
            return "block_k must divide the inputs under one scale"
        if isinstance(config, StreamedConfig):
            return hopper_obstacle(device) or self._streamed_obstacle(config, device)
        if not isinstance(config, HopperConfig):
            return None
        obstacles = {
            "hopper needs weights whose inputs lie side by side, in multiples of 16": self.transposed or self.k % 16,
            f"hopper needs scales for multiples of {CHUNK_BYTES} inputs": not self._fits_scales(CHUNK_BYTES),
            f"its warps are too few to take these inputs in {_MOST_STEPS} steps": self.steps(config) > _MOST_STEPS,
            "its stages do not fit shared memory": self.shared_bytes(config) > device.arch.shared_bytes,
        }
        return hopper_obstacle(device) or next((why for why, applies in obstacles.items() if applies), None)

    def usual_splits(self, config: TiledConfig, device: Device) -> int:
        """Returns the splits that give each SM about one program, of which none has fewer than 512 inputs."""
        tiles = cdiv(self.n, config.block_n) * (self.heads or 1)
        return ceil_power_of_two(min(0.8 * device.processors / tiles, self.k / 1000), 1, 16)

    def portable_config(self, size: int, device: Device) -> Config:
        if size <= 2 and not self.transposed:
            return self._direct(device)
        block_m = ceil_power_of_two(size, 16, 128)
        is_wide = size > 64 or self.n * (self.heads or 1) >= 64 * device.processors
        block_k = math.gcd(128 if size <= 64 else 64, self.block_shape[1] if self.block_shape else 0)
        config = TiledConfig(block_m, 128 if size > 128 else 64 if is_wide else 32, block_k, 8 if size > 128 else 4)
        fitting = (replace(config, block_k=k, stages=stages) for k in (block_k, 32) for stages in (4, 3, 2))
        return next(each for each in fitting if self.shared_bytes(each) <= 0.85 * device.arch.shared_bytes)

    def _direct(self, device: Device) -> DirectConfig:
        block_k = ceil_power_of_two(self.k, 128, 2048 if self.k % 2048 == 0 else 1024)
        outputs = self.n * (self.heads or 1)
        block_n = ceil_power_of_two(min(outputs / (8 * device.processors), (16 << 10) / self.k), 2, 16)
        if device.is_interpreter:  # The interpreter pays by the program.
            block_n = 32
        return DirectConfig(block_n, block_k, ceil_power_of_two(block_k / 256, high=4))

    def _hopper(self, size: int, device: Device) -> HopperConfig:
        is_narrow = cdiv(self.n, 16) * (self.heads or 1) <= device.processors  # Then an SM has only one program.
        chunks = cdiv(self.k * self.weight_bytes, CHUNK_BYTES)
        warps = ceil_power_of_two(chunks / 2, high=(16 if size <= 8 else 8) if is_narrow else 4)
        return HopperConfig(ceil_power_of_two(size, 8, 32), 16, warps, 4, in_shared=size <= 8 and not is_narrow)

    def _streamed(self, size: int, device: Device) -> StreamedConfig:
        """One wave of programs is the fastest. If there are more, an SM holds two at once."""
        spare = device.processors // cdiv(self.n, StreamedConfig.block_n)
        groups = 2 if self.is_fp8 and (spare or size <= 32) and self.k > StreamedConfig.block_k else 1
        config = StreamedConfig(ceil_power_of_two(size, 16), groups, 2 + groups, max(1, min(spare, self.k >> 10, 16)))
        room = device.arch.shared_bytes * (1 if spare else 0.49)
        depths = (stages for stages in (16, 12, 8, 6, 4, 3) if stages % groups == 0 and stages < self.steps(config) + 4)
        deepest_first = (replace(config, stages=stages) for stages in depths)
        return next((each for each in deepest_first if self.shared_bytes(each) <= room), config)

    def default_config(self, size: int, device: Device) -> Config:
        is_large = 2 * cdiv(self.n, 64) >= device.processors if self.is_fp8 else self.n * self.k >= 3 << 19
        if (8 if is_large else 16) < size <= 64 and not self.obstacle(many := self._streamed(size, device), device):
            return many
        if 1 < size <= 16 and not self.obstacle(few := self._hopper(size, device), device):
            return few
        config = self.portable_config(size, device)
        if isinstance(config, TiledConfig) and 16 < size <= 64 and device.arch.has_warpgroup_mma:
            wide = replace(config, block_n=64)
            is_one_wave = cdiv(self.n, wide.block_n) * (self.heads or 1) <= device.processors
            return replace(wide, stages=6 if is_one_wave else 4, splits=self.usual_splits(wide, device))
        return config
