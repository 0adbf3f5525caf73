"""The choices of the attention kernels. The files in search_spaces/ explain each."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.problem import Config, one_of, powers_of_two

_WARPS = powers_of_two(1, 16)
_STAGES = tuple(range(1, 9))


@dataclass(frozen=True)
class SplitConfig(Config):
    """Decode: requests are cut along their keys to fill the GPU, and a second launch merges the parts."""

    structure: ClassVar[str] = "split"

    block_m: int = one_of(*powers_of_two(16, 128), default=16)
    block_n: int = one_of(*powers_of_two(16, 256), default=32)
    warps: int = one_of(*_WARPS, default=4)
    stages: int = one_of(*_STAGES, default=2)
    swap: bool = one_of(False, True, default=False)
    overlap: bool = one_of(False, True, default=False)
    programs: int = one_of(1, 2, 3, 4, 6, 8, 12, 16, 24, 32, default=2)
    least_tiles: int = one_of(*powers_of_two(1, 32), default=1)
    in_page: bool = one_of(False, True, default=False)
    prefetch: bool = one_of(False, True, default=False)
    twins: bool = one_of(False, True, default=False)


@dataclass(frozen=True)
class RaggedConfig(Config):
    """Any mix of requests: a program takes a tile of one's queries through its keys, or through a part of them."""

    structure: ClassVar[str] = "ragged"

    block_m: int = one_of(*powers_of_two(16, 256), default=64)
    block_n: int = one_of(*powers_of_two(16, 256), default=32)
    warps: int = one_of(*_WARPS, default=4)
    stages: int = one_of(*_STAGES, default=2)
    head_group: int = one_of(*powers_of_two(1, 64), default=1)
    programs: int = one_of(0, 1, 2, 3, 4, 6, 8, default=2)
    least_tiles: int = one_of(*powers_of_two(1, 32), default=4)
    in_page: bool = one_of(False, True, default=False)
    overlap: bool = one_of(False, True, default=False)


@dataclass(frozen=True)
class HopperConfig(Config):
    """The same work in the Gluon kernel, where some warps only load and others only multiply."""

    structure: ClassVar[str] = "hopper"
    overlap: ClassVar[bool] = True

    block_m: int = one_of(16, 32, 64, 128, 192, default=128)
    block_n: int = one_of(32, 64, 128, default=64)
    stages: int = one_of(2, 3, 4, default=2)
    rescale_late: bool = one_of(False, True, default=False)
    head_group: int = one_of(*powers_of_two(1, 64), default=1)
    programs: int = one_of(0, 1, 2, 3, 4, default=1)
    least_tiles: int = one_of(*powers_of_two(1, 32), default=4)

    @property
    def is_swapped(self) -> bool:
        """So few rows are the right operand of each product, and the cache the left."""
        return self.block_m < 64
