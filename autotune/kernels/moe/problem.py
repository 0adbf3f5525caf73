"""The shape of an MoE layer, and the config that it runs with untuned."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from autotune.device import Device
from autotune.errors import InputError
from autotune.kernels.moe.config import DirectConfig, TiledConfig
from autotune.problem import Config, Problem, cdiv, ceil_power_of_two

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")  # the last has no gate


def _tail_obstacle(config: TiledConfig, gemm: str, device: Device) -> str | None:
    """Chance puts a row in a tail or in a whole tile, so both must round alike: both must use warpgroup products."""
    tail, block_n, warps = (getattr(config, f"{gemm}_{choice}") for choice in ("tail", "block_n", "warps"))
    if tail and not device.arch.has_tails:
        return f"{gemm}_tail needs Hopper's matrix units, which {device.name} lacks"
    if tail and (tail >= config.block_m or min(config.block_m, block_n) < 64 or warps < 4):
        return f"{gemm}_tail must be below block_m, and needs 4 {gemm}_warps, and 64 of block_m and {gemm}_block_n"
    return None


@dataclass(frozen=True)
class MoEProblem(Problem):
    """One GPU's share of an MoE layer. With `dtype="fp8"` and nothing more, scales are 128 x 128 blocks."""

    op: ClassVar[str] = "moe"
    structures: ClassVar[tuple[type[Config], ...]] = (TiledConfig, DirectConfig)
    buckets: ClassVar[tuple[int, ...]] = (
        1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096,
    )  # fmt: skip
    dtypes: ClassVar[tuple[str, ...]] = ("bf16", "fp16", "fp8")

    experts: int = 512
    hidden: int = 2048
    intermediate: int = 512
    topk: int = 10
    dtype: str = "bf16"  # of the weights
    block_shape: tuple[int, int] | None = None  # the weights under one scale: outputs, inputs
    scales: str | None = None  # fp8 without blocks: "channel" or "tensor"
    static_scales: bool = False  # activations come with their scales
    global_experts: int | None = None  # over all GPUs, when this one holds only some
    ungated: bool = False  # w1 has one set of rows, and the activation is relu2

    def __post_init__(self) -> None:
        self.require_positive("experts", "hidden", "intermediate", "topk", "global_experts")
        self.require_one_of("dtype", self.dtypes)
        if self.global_experts == self.experts:
            object.__setattr__(self, "global_experts", None)
        if self.dtype == "fp8":
            self._settle_scales()
        elif self.block_shape or self.scales or self.static_scales:
            raise InputError(f"--dtype {self.dtype} has no scales. Use --dtype fp8, or drop the scale flags.")

    def _settle_scales(self) -> None:
        if self.scales is not None:
            self.require_one_of("scales", ("channel", "tensor"))
            if self.block_shape is not None:
                raise InputError(f"--scales {self.scales} has no blocks. Drop it, or drop --block-shape.")
            return
        block = tuple(self.block_shape or (128, 128))
        if len(block) != 2 or any(type(side) is not int or side < 1 for side in block) or block[1] % 32:
            raise InputError(
                f"--block-shape {'x'.join(map(str, block))} cannot run: it needs two sizes, the second a multiple "
                "of 32. Use, for example, --block-shape 128x128."
            )
        object.__setattr__(self, "block_shape", block)

    @property
    def routed_experts(self) -> int:
        return self.global_experts or self.experts

    @property
    def parts(self) -> int:
        """Of w1: gate and up, or only one."""
        return 1 if self.ungated else 2

    @property
    def expert_elements(self) -> int:
        return (self.parts + 1) * self.intermediate * self.hidden

    @property
    def down_block_shape(self) -> tuple[int, int] | None:
        return self.block_shape

    @property
    def weight_bytes(self) -> int:
        return 1 if self.dtype == "fp8" else 2

    @property
    def input_group(self) -> int:
        """How many inputs of a row share an fp8 scale. A group never straddles two weight scales."""
        return math.gcd(self.block_shape[1], 128) if self.block_shape else 128

    def inner_group(self, config: TiledConfig) -> int:
        """The same for the activated rows, of which one program sees only its own columns."""
        return min(self.input_group, config.up_block_n)

    def rows_per_expert(self, tokens: int) -> float:
        return tokens * self.topk / self.routed_experts

    def obstacle(self, config: Config, device: Device) -> str | None:
        assert isinstance(config, DirectConfig | TiledConfig)
        if config.overlap and not device.arch.has_dependent_launch:
            return f"overlap needs dependent launch, which {device.name} lacks"
        if isinstance(config, TiledConfig):
            if (config.up_tma or config.down_tma) and not device.arch.has_tma:
                return f"up_tma and down_tma need TMA, which {device.name} lacks"
            if self.dtype == "fp8" and config.up_block_n < 32:
                return "fp8 needs an up_block_n of at least 32"
            return _tail_obstacle(config, "up", device) or _tail_obstacle(config, "down", device)
        return None

    def shared_bytes(self, config: TiledConfig, device: Device) -> int:
        """About what the larger of the two GEMMs' pipelines holds. The compiler has the last word."""
        spare = 0 if device.arch.has_warpgroup_mma else 1  # elsewhere, one stage is in registers
        up = (self.parts * config.up_block_n + config.block_m) * config.up_block_k * max(1, config.up_stages - spare)
        down = (config.down_block_n + config.block_m) * config.down_block_k * max(1, config.down_stages - spare)
        return max(up, down) * self.weight_bytes

    def default_config(self, size: int, device: Device) -> Config:
        """Rules drawn from the tuned files of the benchmark shapes; docs/benchmarks.md says how near they come."""
        rows = self.rows_per_expert(size)
        if size <= 8 and rows <= 0.25 and self.topk <= 16 and (size == 1 or self._direct_bytes(size) <= 256 << 20):
            return self._default_direct(size, device)
        config = self._default_tiled(size, rows, device)
        while self.shared_bytes(config, device) > 0.85 * device.arch.shared_bytes:
            if config.up_stages > 2:
                stages = config.up_stages - 1
                config = replace(config, up_stages=stages, down_stages=min(stages, config.down_stages))
            else:
                config = replace(config, up_block_k=config.up_block_k // 2, down_block_k=config.up_block_k // 2)
        return config

    def _direct_bytes(self, tokens: int) -> int:
        return tokens * self.topk * self.expert_elements * self.weight_bytes

    def _default_direct(self, tokens: int, device: Device) -> DirectConfig:
        is_brief = tokens == 1 or self._direct_bytes(tokens) <= 160 << 20  # else the early programs are in the way
        overlap = device.arch.has_dependent_launch and is_brief
        if self.dtype != "fp8":
            up_block_n, up_block_k, up_warps = (1, 2048, 2) if tokens == 1 else (4, 512, 1)
        elif tokens == 1 and self.hidden > 4096:  # so few programs must each ask for much at once
            up_block_n, up_block_k, up_warps = 2, 4096, 2
        elif overlap:
            is_sparse = tokens * self.topk * self.intermediate < 16 * device.processors  # under four programs each
            up_block_n, up_block_k, up_warps = 2 if is_sparse else 4, 1024, 4
        else:
            up_block_n, up_block_k, up_warps = 2, 512, 1
        up_block_k = ceil_power_of_two(self.hidden, 32, up_block_k)
        down_block_k = ceil_power_of_two(self.intermediate, 256, 512)
        return DirectConfig(
            overlap=overlap,
            up_block_n=32 if device.is_interpreter else up_block_n,  # the interpreter pays by the program
            up_block_k=up_block_k,
            up_warps=min(up_warps, cdiv(up_block_k, 256)),
            down_block_n=64 if device.is_interpreter else 4,
            down_block_k=down_block_k,
            down_warps=down_block_k // 256,
        )

    def _default_tiled(self, tokens: int, rows: float, device: Device) -> TiledConfig:
        is_fp8, wide = self.dtype == "fp8", device.arch.has_warpgroup_mma
        if wide and not is_fp8:  # up to 32 rows, a larger tile is free, and a second one reads the weights again
            block_m = ceil_power_of_two(max(1.3 * rows, min(3 * rows, 32)), 16, 128)
        else:
            block_m = ceil_power_of_two(rows if is_fp8 and rows < 32 else 1.3 * rows, 16, 64)
        is_large = block_m >= 64
        is_deep = wide and not is_fp8 and not is_large  # there may be few programs, so each keeps more in flight
        block_k = 128 if is_fp8 or is_deep else 64
        up_block_n = ceil_power_of_two(self.intermediate, 32, 128 if is_fp8 or is_large else 64)
        down_block_n = ceil_power_of_two(self.hidden, 32, 4 * block_m if is_deep else 256 if block_m == 128 else 128)
        walk = ceil_power_of_two(cdiv((32 if is_large else 8) * block_k, self.intermediate), 1, 8) if rows >= 1 else 1
        spills = is_large and 2 * rows > block_m  # some experts will need a second tile
        group = 16 if rows >= 2 * block_m else 4 if 3 * rows > block_m else 1  # a popular one needs it sooner
        tail = block_m // 4 if spills and device.arch.has_tails and min(up_block_n, down_block_n) >= 64 else 0
        return TiledConfig(
            block_m=block_m,
            overlap=device.arch.has_dependent_launch,
            sort_programs=1 if tokens * self.topk <= 1024 else 32,
            up_block_n=up_block_n,
            up_block_k=block_k,
            up_group=group,
            up_warps=8 if block_m * up_block_n >= 64 * 128 else 4,
            up_stages=4 if is_large or (is_deep and block_m == 32) else 3,
            up_swap=wide and not is_large,
            up_tma=wide and (is_large or is_fp8),
            down_block_n=down_block_n,
            down_block_k=block_k,
            down_walk=min(walk, ceil_power_of_two(self.hidden / down_block_n)),
            down_group=group,
            down_warps=8 if block_m == 128 else 4,
            down_stages=4 if is_large or not is_fp8 else 3,
            down_swap=wide and not is_large,
            down_tma=wide,
            up_paired=is_large and device.arch.has_tails and not self.ungated,
            up_tail=tail,
            down_tail=tail,
        )
