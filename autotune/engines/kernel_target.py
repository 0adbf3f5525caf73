"""What the problems and the targets of all `EngineKernel`s share."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from autotune.device import Device
from autotune.engines.config import Entry, EntryConfig
from autotune.engines.config_file import EngineConfigFile
from autotune.engines.engine import Engine
from autotune.problem import Config, Problem
from autotune.store.folders import shipped
from autotune.target import Target

UNCACHED_BYTES = 512 << 20  # several times any L2


@dataclass(frozen=True)
class EngineKernelProblem(Problem):
    """A bucket is a key of the engine's file. A subclass's last field is `engine`."""

    host: ClassVar[Engine]
    structures: ClassVar[tuple[type[EntryConfig]]]
    other_keys: ClassVar[Container[str]] = ()  # that the loader passes over

    @property
    def keys_per_unit(self) -> int:
        """What a batch's size is multiplied by, to give its key."""
        return 1

    @property
    def grid(self) -> Sequence[int]:
        """The keys that a written file has at least."""
        raise NotImplementedError

    def adapter(self) -> Any:
        return self.host.kernel(self.op)

    def file_paths(self, device_name: str) -> list[Path]:
        raise NotImplementedError

    def entries(self, config: Config) -> list[dict[str, Any]]:
        assert isinstance(config, EntryConfig)
        return [config.to_entry()]

    def entry_fault(self, entry: Entry, device_name: str) -> str | None:
        """Why an entry with known keys and values would still crash the engine on that GPU, or be wrong."""
        return None

    def least_shared_bytes(self, config: Config) -> int:
        return 0


@dataclass(frozen=True)
class EngineKernelTarget(Target):
    problem: EngineKernelProblem
    is_foreign: ClassVar[bool] = True

    def passed_over(self, device: Device) -> str | None:
        """Why the engine, with its usual flags, would not run this kernel there."""
        return None

    def cautions(self, device: Device) -> Sequence[str]:
        return [why] if not device.is_interpreter and (why := self.passed_over(device)) else []

    @property
    def space_file(self) -> Path:
        return shipped("search_spaces") / f"{self.problem.op}-{self.problem.host.name}.toml"

    @property
    def kernel_name(self) -> str:
        return f"{self.problem.host.name} {self.problem.host.version()}"

    def shelf(self, device: Device, out: Path | None) -> EngineConfigFile:
        return EngineConfigFile(self.problem, device, out)

    def unready(self, device: Device) -> str | None:
        return self.problem.host.cannot_tune(device)

    def prepare(self) -> None:
        self.problem.adapter()
