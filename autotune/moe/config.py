"""The structures of the MoE layer, and their choices. search_spaces/moe.toml explains each choice."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.problem import Config, one_of, powers_of_two

_WARPS = powers_of_two(1, 16)
_STAGES = tuple(range(1, 9))
_GROUPS = powers_of_two(1, 64)
_REGISTERS = (0, 64, 128, 255)
_TAILS = (0, 16, 32, 64)
_MEGABYTES = (0, *powers_of_two(1, 32))


@dataclass(frozen=True)
class DirectConfig(Config):
    """For a few tokens: two launches, no sort, no tensor cores."""

    structure: ClassVar[str] = "direct"

    overlap: bool = one_of(False, True, default=False)
    up_block_n: int = one_of(*powers_of_two(1, 64), default=4)
    up_block_k: int = one_of(*powers_of_two(32, 8192), default=1024)
    up_warps: int = one_of(*_WARPS, default=4)
    down_block_n: int = one_of(*powers_of_two(1, 128), default=4)
    down_block_k: int = one_of(*powers_of_two(32, 8192), default=512)
    down_warps: int = one_of(*_WARPS, default=4)
    up_registers: int = one_of(*_REGISTERS, default=0)
    down_registers: int = one_of(*_REGISTERS, default=0)
    together: bool = one_of(False, True, default=False)


@dataclass(frozen=True)
class TiledConfig(Config):
    """Group the rows by expert, then two tiled GEMMs and a sum."""

    structure: ClassVar[str] = "tiled"
    row_unit: ClassVar[int] = 0

    block_m: int = one_of(*powers_of_two(16, 256), default=16)
    overlap: bool = one_of(False, True, default=False)
    sort_programs: int = one_of(*powers_of_two(1, 64), default=1)
    up_block_n: int = one_of(*powers_of_two(16, 256), default=64)
    up_block_k: int = one_of(*powers_of_two(32, 512), default=64)
    up_group: int = one_of(*_GROUPS, default=1)
    up_warps: int = one_of(*_WARPS, default=4)
    up_stages: int = one_of(*_STAGES, default=2)
    up_swap: bool = one_of(False, True, default=False)
    up_tma: bool = one_of(False, True, default=False)
    down_block_n: int = one_of(*powers_of_two(16, 256), default=64)
    down_block_k: int = one_of(*powers_of_two(32, 512), default=64)
    down_walk: int = one_of(*powers_of_two(1, 32), default=1)
    down_group: int = one_of(*_GROUPS, default=1)
    down_warps: int = one_of(*_WARPS, default=4)
    down_stages: int = one_of(*_STAGES, default=2)
    down_swap: bool = one_of(False, True, default=False)
    down_tma: bool = one_of(False, True, default=False)
    up_paired: bool = one_of(False, True, default=False)
    up_tail: int = one_of(*_TAILS, default=0)
    down_tail: int = one_of(*_TAILS, default=0)
    unpack: str = one_of("plain", "ptx", "scaled", default="plain")
    prefetch_mb: int = one_of(*_MEGABYTES, default=0)
    rounds: bool = one_of(False, True, default=False)


@dataclass(frozen=True)
class HopperConfig(Config):
    """As `tiled`, with both GEMMs in Gluon. Their tiles have one size."""

    structure: ClassVar[str] = "hopper"
    block_m: ClassVar[int] = 128
    up_block_n: ClassVar[int] = block_m
    prefetch_mb: ClassVar[int] = 0
    rounds: ClassVar[bool] = False
    row_unit: ClassVar[int] = 0
    step_bytes: ClassVar[int] = 128  # of each row
    stages: ClassVar[int] = 4  # all that fit

    overlap: bool = one_of(False, True, default=True)
    sort_programs: int = one_of(*powers_of_two(1, 64), default=32)
    up_group: int = one_of(*_GROUPS, default=1)
    down_group: int = one_of(*_GROUPS, default=1)


@dataclass(frozen=True)
class HopperFp8Config(HopperConfig):
    """The same for 4-bit weights that multiply fp8 rows."""

    structure: ClassVar[str] = "hopper_fp8"
    block_m: ClassVar[int] = 160
    rounds: ClassVar[bool] = True
    row_unit: ClassVar[int] = 32  # An expert's tiles share its rows evenly, in multiples of this.
    stages: ClassVar[int] = 5
