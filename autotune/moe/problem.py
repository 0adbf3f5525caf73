"""The shape of an MoE layer, and the configs that can run it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar

from autotune.device import Device
from autotune.errors import InputError
from autotune.machine import hopper_obstacle, triton_series
from autotune.moe import defaults
from autotune.moe.activations import Activation
from autotune.moe.config import DirectConfig, HopperConfig, TiledConfig
from autotune.moe.formats import FORMATS, INT4_NAMES, WeightFormat
from autotune.problem import Config, Problem

MOST_EXPERTS = 1 << 16
_WIDEST = 1 << 20
_MOST_CHOICES = 1 << 10
_UNPACKS_WITH = {"ptx": "4-bit weights and an NVIDIA GPU", "scaled": "mxfp4, and a GPU that unpacks it in hardware"}
_activation = cache(Activation)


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
    structures: ClassVar[tuple[type[Config], ...]] = (TiledConfig, DirectConfig, HopperConfig)
    buckets: ClassVar[tuple[int, ...]] = (
        1,
        2,
        4,
        8,
        16,
        24,
        32,
        48,
        64,
        96,
        128,
        256,
        512,
        1024,
        1536,
        2048,
        3072,
        4096,
    )
    dtypes: ClassVar[tuple[str, ...]] = ("bf16", "fp16", "fp8", "mxfp4", "nvfp4", "int4")  # those that its kernel runs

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
    activation: str | None = field(default=None, kw_only=True)  # None for silu, and for relu2 when ungated
    swiglu_limit: float | None = field(default=None, kw_only=True)  # these two as `Activation` has them
    activation_constants: tuple[float, ...] | None = field(default=None, kw_only=True)
    bias: bool = field(default=False, kw_only=True)  # both GEMMs have one
    input_dtype: str | None = field(default=None, kw_only=True)  # "fp16" beside quantised weights; None for bf16
    group_size: int | None = field(default=None, kw_only=True)  # integer weights under one scale
    zero_points: bool = field(default=False, kw_only=True)  # each such group has one

    def __post_init__(self) -> None:
        self.require_positive("experts", "global_experts", most=MOST_EXPERTS)
        self.require_positive("hidden", "intermediate", "group_size", most=_WIDEST)
        self.require_positive("topk", most=_MOST_CHOICES)
        self.require_switches("static_scales", "ungated", "bias", "zero_points")
        if self.dtype in INT4_NAMES:
            object.__setattr__(self, "dtype", next(name for name in INT4_NAMES if name in self.dtypes))
        self.require_one_of("dtype", self.dtypes)
        if self.input_dtype is not None:
            self.require_one_of("input_dtype", ("bf16", "fp16"))
        name = ("relu2" if self.ungated else "silu") if self.activation is None else self.activation
        activation = Activation(name, self.swiglu_limit, self.activation_constants)
        if self.ungated and activation.is_gated:
            raise InputError("Experts without a gate have the activation relu2. Drop --ungated, or --activation.")
        settled = {
            "global_experts": None if self.global_experts == self.experts else self.global_experts,
            "input_dtype": None if self.input_dtype == "bf16" else self.input_dtype,
            **activation.fields(),
            **self.format.settle(self),
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    @property
    def format(self) -> WeightFormat:
        return FORMATS[self.dtype]

    @property
    def activation_function(self) -> Activation:
        name = self.activation or ("relu2" if self.ungated else "silu")
        return _activation(name, self.swiglu_limit, self.activation_constants)

    def described(self) -> dict[str, Any]:
        return {**self.shape(), "activation": self.activation_function.name}

    def stand_in(self) -> MoEProblem | None:
        """Release 0.1 named its files without these, and served them to GELU and to fp16 inputs too."""
        is_gelu = self.activation in ("gelu", "gelu_tanh") and self.swiglu_limit is None
        plain = replace(self, activation=None if is_gelu else self.activation, input_dtype=None)
        return None if plain == self else plain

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
    def weight_bytes(self) -> float:
        return self.format.stored_bytes

    @property
    def input_group(self) -> int:
        """How many inputs of a row share an fp8 scale. A group never straddles two weight scales."""
        return math.gcd(self.block_shape[1], 128) if self.block_shape else 128

    def inner_group(self, config: TiledConfig | HopperConfig) -> int:
        """The same for the activated rows, of which one program sees only its own columns."""
        return min(self.input_group, config.up_block_n)

    def rows_per_expert(self, tokens: int) -> float:
        return tokens * self.topk / self.routed_experts

    def can_unpack(self, way: str, device: Device) -> bool:
        if way == "ptx":
            return self.format.is_packed and not (device.arch.is_amd or device.is_interpreter)
        return way == "plain" or (self.format.has_scaled_dot and device.arch.unpacks_fp4)

    def _hopper_obstacle(self) -> str | None:
        if self.format.is_packed or self.ungated or self.hidden % 256 or self.intermediate % 128:
            return "the structure hopper needs gated 16-bit or fp8 experts, hidden in 256s and intermediate in 128s"
        if self.static_scales or self.scales == "channel" or any(side % 128 for side in self.block_shape or ()):
            return "the structure hopper needs computed activation scales, and weight scales over 128 x 128 or more"
        return None

    def obstacle(self, config: Config, device: Device) -> str | None:
        if getattr(config, "prefetch_mb", 0) and (device.is_interpreter or not device.arch.has_tma):
            return f"prefetch_mb needs TMA, which {device.name} lacks"
        if isinstance(config, HopperConfig):
            return hopper_obstacle(device) or self._hopper_obstacle()
        assert isinstance(config, DirectConfig | TiledConfig)
        if config.overlap and not device.arch.has_dependent_launch:
            return f"overlap needs dependent launch, which {device.name} lacks"
        if isinstance(config, TiledConfig):
            if (config.up_tma or config.down_tma) and not device.arch.has_tma:
                return f"up_tma and down_tma need TMA, which {device.name} lacks"
            if self.format.bits < 16 and config.up_block_n < 32:
                return f"{self.dtype} needs an up_block_n of at least 32"
            if not self.can_unpack(config.unpack, device):
                return f"unpack = {config.unpack} needs {_UNPACKS_WITH[config.unpack]}"
            return _tail_obstacle(config, "up", device) or _tail_obstacle(config, "down", device)
        if (config.up_registers or config.down_registers) and device.arch.is_amd:
            return "up_registers and down_registers need an NVIDIA GPU"
        return None

    def shared_bytes(self, config: DirectConfig | TiledConfig | HopperConfig, device: Device) -> int:
        """About what the larger of the two GEMMs' pipelines holds. The compiler has the last word."""
        if isinstance(config, DirectConfig):
            return 0
        if isinstance(config, HopperConfig):
            return (config.block_m + 2 * config.up_block_n) * config.step_bytes * config.stages
        spare = 0 if device.arch.has_wide_mma else 1  # elsewhere, one stage is in registers
        # With the narrow matrix instruction, Triton 3.6 passes a step's unpacked weights through shared memory.
        is_staged = not (device.arch.has_wide_mma or device.arch.is_amd) and triton_series() == "3.6"
        needs = []
        for gemm, parts in (("up", self.parts), ("down", 1)):
            block_n, block_k, stages = (getattr(config, f"{gemm}_{name}") for name in ("block_n", "block_k", "stages"))
            if self.format.is_packed:  # the weights leave for the registers a step early
                tile = parts * block_n * self.format.moved_bits(self) / 8 * max(1, stages - 1)
                holds_rows = gemm == "down" and block_k >= self.intermediate and config.down_walk > 1
                rows = config.block_m * (1 if holds_rows else max(1, stages - spare))
                needs.append((tile + 2 * rows) * max(block_k, 128) + is_staged * parts * block_n * 128 * 2)
            else:
                needs.append((parts * block_n + config.block_m) * block_k * max(1, stages - spare) * self.weight_bytes)
        return int(max(needs))

    def default_config(self, size: int, device: Device) -> Config:
        return defaults.default_config(self, size, device)
