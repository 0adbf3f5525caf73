"""The choices of a projection's four kernels. search_spaces/linear.toml explains them."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.problem import Config, one_of


@dataclass(frozen=True)
class TiledConfig(Config):
    """A plain tiled product. It takes any tensors, on any GPU."""

    structure: ClassVar = "tiled"
    block_m: int = one_of(16, 32, 64, 128, default=16)
    block_n: int = one_of(16, 32, 64, 128, default=32)
    block_k: int = one_of(32, 64, 128, 256, default=128)
    warps: int = one_of(2, 4, 8, default=4)
    stages: int = one_of(2, 3, 4, 6, 8, default=4)
    splits: int = one_of(1, 2, 4, 8, 16, default=1)


@dataclass(frozen=True)
class DirectConfig(Config):
    """Streams the weights past one row, without tensor cores. A norm before it is part of the same launch."""

    structure: ClassVar = "direct"
    block_n: int = one_of(1, 2, 4, 8, 16, 32, 64, default=4)
    block_k: int = one_of(128, 256, 512, 1024, 2048, 4096, default=2048)
    warps: int = one_of(1, 2, 4, 8, 16, default=4)


@dataclass(frozen=True)
class HopperConfig(Config):
    """The warps of a program divide the inputs between them, and add up their products at the end. It is in Gluon."""

    structure: ClassVar = "hopper"
    block_m: int = one_of(8, 16, 32, default=8)
    block_n: int = one_of(16, 32, 64, default=16)
    warps: int = one_of(1, 2, 4, 8, 16, default=4)
    stages: int = one_of(1, 2, 3, 4, 6, 8, default=4)
    in_shared: bool = one_of(False, True, default=True)


@dataclass(frozen=True)
class StreamedConfig(Config):
    """As `tiled`, in Gluon. Each stage is filled with weights while the launch before this one runs."""

    structure: ClassVar = "streamed"
    block_n: ClassVar = 64
    block_k: ClassVar = 128
    loader_registers: ClassVar = 32  # of a thread of the warp group that only loads
    block_m: int = one_of(16, 32, 64, default=32)
    groups: int = one_of(1, 2, 3, default=1)
    stages: int = one_of(*range(1, 17), default=4)
    splits: int = one_of(*range(1, 17), default=1)
