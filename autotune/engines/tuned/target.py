"""What the targets of the engines' own kernels have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from autotune.device import Device, is_known
from autotune.engines.tuned.config_file import EngineConfigFile
from autotune.engines.tuned.problem import TunedProblem
from autotune.store.folders import shipped
from autotune.target import Target

UNCACHED_BYTES = 512 << 20  # several times any L2


@dataclass(frozen=True)
class TunedTarget(Target):
    problem: TunedProblem
    has_run: bool = field(default=False, kw_only=True, compare=False)  # A log shows that the engine runs this kernel.
    is_foreign: ClassVar[bool] = True

    def passed_over(self, device: Device) -> str | None:
        """Says why the engine, with its usual flags, would not run this kernel there."""
        return None

    def doubt(self, device: Device) -> str | None:
        """Says why it might not. The file is then still planned."""
        return self.passed_over(device)

    def cautions(self, device: Device) -> Sequence[str]:
        can_tell = is_known(device.name) and not (device.is_interpreter or self.has_run)
        return [why] if can_tell and (why := self.doubt(device)) else []

    @property
    def space_file(self) -> Path:
        return shipped("search_spaces") / f"{self.problem.op}-{self.problem.host.name}.toml"

    @property
    def kernel_name(self) -> str:
        return f"{self.problem.host.name} {self.problem.host.version()}"

    def shelf(self, device: Device, out: Path | None) -> EngineConfigFile:
        return EngineConfigFile(self.problem, device, out)

    def unready(self, device: Device) -> str | None:
        return self.problem.host.cannot_run(device)

    def prepare(self) -> None:
        self.problem.adapter()
