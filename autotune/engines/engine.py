"""What the commands need to know of a serving engine. `registry.py` lists one of these for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from packaging.version import Version

from autotune.device import Device
from autotune.errors import AutotuneError, InputError, summary
from autotune.machine import installed_version
from autotune.models.files import Model
from autotune.models.split import Sizes, Split

if TYPE_CHECKING:
    from autotune.engines.config import Entry
    from autotune.engines.names import Name
    from autotune.engines.problem import EngineProblem


class Engine(ABC):
    """Facts that hold without the engine being installed. Only its package's `adapter` module imports it."""

    name: ClassVar[str]  # of its package, and for `--engine`
    title: ClassVar[str]
    oldest: ClassVar[str]  # the version that the adapter was written for
    variable: ClassVar[str]  # names the folder of tuned files
    operations: ClassVar[Sequence[str]] = ("moe",)  # those for which it reads a tuned file
    dtypes_asked: ClassVar[Sequence[str | None]]  # in the names that its loader can ask for
    other_keys: ClassVar[Sequence[str]] = ()  # that it allows in a file, beside the token counts
    packs_width: ClassVar[bool] = False  # N in a file's name counts packed elements, not weights
    names_channels: ClassVar[bool] = False  # a file's name tells a scale for each channel from one for each tensor
    splits_unevenly: ClassVar[bool] = False  # its GPUs may hold different numbers of experts
    log_signs: ClassVar[str]  # a pattern that tells its warning of a missing file from another engine's

    def version(self) -> str:
        if (version := installed_version(self.name)) is None:
            raise InputError(
                f"--engine {self.name} tunes the installed {self.title}'s kernel, and there is none. Run this in "
                f"{self.title}'s environment, or drop --engine to tune ours."
            )
        return version

    def adapter(self) -> Any:
        """The module that imports the engine, which takes seconds."""
        version = self.version()
        if Version(Version(version).base_version) < Version(self.oldest):
            raise InputError(f"{self.title} {version} is not supported. Upgrade it to {self.oldest} or later.")
        try:
            return import_module(f"autotune.engines.{self.name}.adapter")
        except Exception as error:
            raise AutotuneError(
                f"{self.title} {version}'s MoE kernel could not be imported ({summary(error)}). Check that "
                f"{self.title} itself starts here; this version of autotune was made for {self.oldest}."
            ) from None

    @property
    @abstractmethod
    def problem(self) -> type[EngineProblem]:
        """An MoE layer as it runs one."""

    @abstractmethod
    def device_slug(self, device_name: str) -> str:
        """A GPU as its file names have it."""

    @abstractmethod
    def file_paths(self, problem: EngineProblem, device_name: str) -> list[Path]:
        """The files that it reads for this layer, within the folder that its variable names."""

    @abstractmethod
    def on_each_gpu(self, whole: Sizes, model: Model | None, split: Split, device: Device) -> list[Sizes]:
        """The distinct shares of an MoE layer that it gives its GPUs. Raises `SplitError` if it cannot split so."""

    def name_fault(self, name: Name) -> str | None:
        """Why it would never ask for a file of this name, if so."""
        if name.dtype not in self.dtypes_asked:
            return f"never asks for dtype={name.dtype}"
        if (slug := self.device_slug(name.device)) != name.device:
            return f"calls this GPU {slug}, not {name.device}"
        return None

    def entry_fault(self, entry: Entry, name: Name) -> str | None:
        """Why this entry of a file would crash it, or give wrong results, on any GPU."""
        lacking = next((key for key in ("BLOCK_SIZE_N", "BLOCK_SIZE_K") if key not in entry), None)
        return lacking and f"{lacking} is missing, which would crash the engine"
