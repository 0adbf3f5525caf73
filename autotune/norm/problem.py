"""The sizes of an RMS norm, and its kernel's choices."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.device import Device
from autotune.errors import InputError
from autotune.problem import Config, Problem, ceil_power_of_two, one_of

WIDEST = 1 << 16  # A program holds whole rows.
FP8_GROUP = 128  # the values of a quantised row that share a scale


def fp8_refusal(device: Device) -> str | None:
    """Returns what follows the name of the argument that asks for fp8 rows, if this device cannot have them."""
    if device.arch.fp8_dtype == "float8_e4m3fn":
        return None
    return f"needs a GPU with float8_e4m3fn, which {device.name} ({device.arch.name}) lacks. Drop it."


@dataclass(frozen=True)
class NormConfig(Config):
    rows: int = one_of(1, 2, 4, 8, 16, 32, default=1)  # of a program
    warps: int = one_of(1, 2, 4, 8, 16, default=4)


@dataclass(frozen=True)
class NormProblem(Problem):
    """A token has one row of `width`, or one for each of its `heads`. The defaults are Qwen3-30B-A3B's."""

    op: ClassVar = "norm"
    structures: ClassVar = (NormConfig,)
    buckets: ClassVar = (1, 8, 64, 512, 4096)

    width: int = 2048
    heads: int | None = None
    gated: bool = False
    dtype: str = "bf16"
    fp8: bool = False  # The normed rows are quantised.

    def __post_init__(self) -> None:
        self.require_positive("width", "heads", most=WIDEST)
        self.require_switches("gated", "fp8")
        if self.fp8 and (self.heads or self.width % FP8_GROUP):
            raise InputError(f"--fp8 needs rows without --heads, whose --width is a multiple of {FP8_GROUP}.")
        self.require_one_of("dtype", ("bf16", "fp16"))

    def default_config(self, size: int, device: Device) -> NormConfig:
        block = ceil_power_of_two(self.width)
        has_many_rows = size * (self.heads or 1) > 8 * device.processors
        rows = min(32, max(1, 2048 // block)) if has_many_rows else 1
        return NormConfig(rows, ceil_power_of_two(rows * block / (512 if has_many_rows else 256), high=16))
