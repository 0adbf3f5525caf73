"""The sizes of a shared expert's activation, and its kernel's choices."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.device import Device
from autotune.problem import Config, Problem, ceil_power_of_two, one_of

WIDEST_GATE = 1 << 16  # A program holds the gate's whole input.


@dataclass(frozen=True)
class ActivateConfig(Config):
    block: int = one_of(256, 512, 1024, 2048, 4096, default=512)  # the results of a program
    warps: int = one_of(1, 2, 4, 8, default=4)


@dataclass(frozen=True)
class ActivateProblem(Problem):
    """A token has `width` results. With `gate_width`, they are weighted by a gate over so many inputs."""

    op: ClassVar = "activate"
    structures: ClassVar = (ActivateConfig,)
    buckets: ClassVar = (1, 8, 64, 512, 4096)

    width: int = 512
    ungated: bool = False  # The activation takes one row, as relu2 does, and not a gate row and an up row.
    gate_width: int | None = None
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        self.require_positive("width", most=1 << 24)
        self.require_positive("gate_width", most=WIDEST_GATE)
        self.require_switches("ungated")
        self.require_one_of("dtype", ("bf16", "fp16"))

    def default_config(self, size: int, device: Device) -> ActivateConfig:
        block = ceil_power_of_two(self.width, 256, 4096 if self.gate_width else 1024)
        return ActivateConfig(block, ceil_power_of_two(max(block, self.gate_width or 0) / 512, high=8))
