"""The sizes of a layer's queries, keys and values, and the choices of the kernel that rotates and caches them."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.device import Device
from autotune.problem import Config, Problem, ceil_power_of_two, one_of


@dataclass(frozen=True)
class RopeConfig(Config):
    heads: int = one_of(1, 2, 4, 8, 16, 32, default=4)  # of a program, which has one token
    warps: int = one_of(1, 2, 4, default=1)


@dataclass(frozen=True)
class RopeProblem(Problem):
    """The defaults are Qwen3-30B-A3B's. In MLA, a head is the rotated part of a key, and the value is the latent."""

    op: ClassVar = "rope"
    structures: ClassVar = (RopeConfig,)
    buckets: ClassVar = (1, 8, 64, 512, 4096)

    heads: int = 32
    kv_heads: int = 4
    head_dim: int = 128
    value_dim: int | None = None
    dtype: str = "bf16"
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        self.require_positive("heads", "kv_heads", "head_dim", "value_dim", most=4096)
        self.require_one_of("dtype", ("bf16", "fp16"))
        if self.kv_dtype is not None:
            self.require_one_of("kv_dtype", (self.dtype, "fp8"))
        object.__setattr__(self, "value_dim", None if self.value_dim == self.head_dim else self.value_dim)
        object.__setattr__(self, "kv_dtype", None if self.kv_dtype == self.dtype else self.kv_dtype)

    def default_config(self, size: int, device: Device) -> RopeConfig:
        elements = 512 if size <= 8 and not device.is_interpreter else 1024  # of a warp
        return RopeConfig(ceil_power_of_two(elements / self.head_dim, high=16), 1)
