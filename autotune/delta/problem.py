"""The sizes of a layer of the gated delta rule, and its kernel's choices."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.device import Device
from autotune.errors import InputError
from autotune.problem import Config, Problem, ceil_power_of_two, one_of


@dataclass(frozen=True)
class DeltaConfig(Config):
    block_v: int = one_of(4, 8, 16, 32, 64, 128, default=16)  # the rows of a head's state that a program has
    warps: int = one_of(1, 2, 4, 8, default=4)


@dataclass(frozen=True)
class DeltaProblem(Problem):
    """The defaults are Qwen3-Next-80B-A3B's."""

    op: ClassVar = "delta"
    structures: ClassVar = (DeltaConfig,)
    buckets: ClassVar = (1, 4, 16, 64, 256)
    bucket_unit: ClassVar = "requests"

    key_heads: int = 16
    value_heads: int = 32
    key_dim: int = 128
    value_dim: int = 128
    dtype: str = "bf16"
    state_dtype: str = "fp32"

    def __post_init__(self) -> None:
        self.require_positive("key_heads", "value_heads", "key_dim", "value_dim", most=1024)
        self.require_one_of("dtype", ("bf16", "fp16"))
        self.require_one_of("state_dtype", ("fp32", "bf16", "fp16"))
        if self.value_heads % self.key_heads:
            raise InputError(f"--key-heads {self.key_heads} must divide --value-heads {self.value_heads}.")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def default_config(self, size: int, device: Device) -> DeltaConfig:
        if device.is_interpreter:  # It pays by the program.
            return DeltaConfig(64)
        return DeltaConfig(ceil_power_of_two(2048 / self.key_dim, 4, 64))
