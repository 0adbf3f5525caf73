"""The shape of an MoE layer, and the configs that can run it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

from autotune.device import Device
from autotune.errors import InputError
from autotune.moe import defaults, limits
from autotune.moe.activations import Activation
from autotune.moe.config import DirectConfig, HopperConfig, HopperFp8Config, TiledConfig
from autotune.moe.formats import INT4_NAMES, WeightFormat, format_of
from autotune.moe.shape import MoEShape
from autotune.problem import Config, Problem

MOST_EXPERTS = 1 << 16
_WIDEST = 1 << 20
_MOST_CHOICES = 1 << 10
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
_activation = cache(Activation)


@dataclass(frozen=True)
class MoEProblem(MoEShape, Problem):
    """One GPU's share of an MoE layer. With `dtype="fp8"` and nothing more, scales are 128 x 128 blocks."""

    op: ClassVar[str] = "moe"
    structures: ClassVar[tuple[type[Config], ...]] = (TiledConfig, DirectConfig, HopperConfig, HopperFp8Config)
    buckets: ClassVar[tuple[int, ...]] = _BUCKETS
    dtypes: ClassVar[tuple[str, ...]] = ("bf16", "fp16", "fp8", "mxfp4", "nvfp4", "int4")  # those that its kernel runs

    def __post_init__(self) -> None:
        self.require_positive("experts", "global_experts", most=MOST_EXPERTS)
        self.require_positive("hidden", "intermediate", "group_size", most=_WIDEST)
        self.require_positive("topk", most=_MOST_CHOICES)
        self.require_switches("static_scales", "ungated", "bias", "zero_points")
        if self.dtype in INT4_NAMES:
            object.__setattr__(self, "dtype", next(name for name in INT4_NAMES if name in self.dtypes))
        self.require_one_of("dtype", self.dtypes)
        if self.scales is not None and self.format.quantises_rows:
            self.require_one_of("scales", ("channel", "tensor"))
        if self.input_dtype is not None:
            self.require_one_of("input_dtype", ("bf16", "fp16"))
        if self.activation_dtype is not None:
            self.require_one_of("activation_dtype", ("fp8",))
            if not self.format.is_packed:
                raise InputError(f"--activation-dtype is for 4-bit weights, but these are {self.dtype}. Drop it.")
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
        return format_of(self)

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
    def weight_bytes(self) -> float:
        return self.format.stored_bytes

    @property
    def input_group(self) -> int:
        """How many inputs of a row share an fp8 scale. A group never straddles two weight scales."""
        return math.gcd(self.block_shape[1], 128) if self.block_shape else 128

    def inner_group(self, config: TiledConfig | HopperConfig) -> int:
        """Returns the same for the activated rows, of which one program sees only its own columns."""
        return min(self.input_group, config.up_block_n)

    def refusal(self, device: Device) -> str | None:
        if self.activation_dtype and device.arch.fp8_dtype is None:
            return f"--activation-dtype fp8 needs fp8 tensor cores, which {device.name} lacks. Drop it."
        return self.format.refusal(device)

    def obstacle(self, config: Config, device: Device) -> str | None:
        return limits.obstacle(self, config, device)

    def default_config(self, size: int, device: Device) -> Config:
        return defaults.default_config(self, size, device)

    def portable_config(self, size: int, device: Device) -> Config:
        return defaults.default_tiled(self, size, device)
