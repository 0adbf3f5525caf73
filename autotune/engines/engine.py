"""What the commands need to know of a serving engine. `registry.py` lists one of these for each."""

from __future__ import annotations

import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from packaging.version import Version

from autotune.device import Device
from autotune.engines.host import Host, Server
from autotune.errors import AutotuneError, InputError, summary
from autotune.machine import installed_version, triton_series
from autotune.models.files import Model
from autotune.models.split import Sizes, Split
from autotune.operation import Operation
from autotune.problem import Problem
from autotune.store.comparisons import Software

if TYPE_CHECKING:
    from autotune.engines.config import Entry
    from autotune.engines.names import Name
    from autotune.engines.problem import EngineProblem

LARGEST_STEP = 16_384  # tokens


@dataclass(frozen=True)
class Lineup:
    """The back ends that an engine has for one layer on this GPU, under its own names."""

    default: str
    flags: Mapping[str, str]  # those that accept the layer, each with what selects it
    refused: Mapping[str, str]  # the others, each with why
    alternating: Sequence[str]  # those that share our layout
    largest_graphed: int  # it runs larger steps outside a CUDA graph
    largest_routed: int = 0  # up to so many tokens, ours is timed once more, behind our own router


class Engine(Host):
    """Facts that hold without the engine being installed. Its `adapter`, `layers` and plugin are what import it."""

    switch: ClassVar[str]  # the variable that turns its plugin on
    plugged: ClassVar[Sequence[str]]  # the operations that its plugin serves
    can_bench: ClassVar[bool] = False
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
                f"--engine {self.name} needs the installed {self.title}, and there is none. Run this in "
                f"{self.title}'s environment, or drop --engine to tune our kernels alone."
            )
        return version

    def software(self, problem: Problem) -> Software:
        return Software(self.name, self.version(), triton_series(), problem.kernel_version)

    def _imported(self, module: str, what: str) -> Any:
        version = self.version()
        if Version(Version(version).base_version) < Version(self.oldest):
            raise InputError(f"{self.title} {version} is not supported. Upgrade it to {self.oldest} or later.")
        try:
            return import_module(f"{type(self).__module__.rpartition('.')[0]}.{module}")
        except Exception as error:
            raise AutotuneError(
                f"{self.title} {version}'s {what} could not be imported ({summary(error)}). Check that "
                f"{self.title} itself starts here; this version of autotune was made for {self.oldest}."
            ) from None

    def adapter(self) -> Any:
        """The module that runs its Triton MoE kernel. This and the next import the engine, which takes seconds."""
        return self._imported("adapter", "MoE kernel")

    def kernel(self, name: str) -> Any:
        """The module that runs another of its kernels that read a tuned file."""
        return self._imported(name, f"{name} kernel")

    def layers(self) -> Any:
        """The module that builds its layers.

        It has `lineup(problem)`, and `backend(problem, timed_kinds, name, flag)`, which takes our own name too.
        """
        return self._imported("layers", "layers")

    def whole(self) -> Any:
        """The module whose `Server` runs the whole engine, for `autotune bench`."""
        return self._imported("whole", "engine")

    def cannot_tune(self, device: Device) -> str | None:
        self.version()
        if device.is_interpreter:
            return f"{self.title}'s kernel needs a GPU, and none is in use. Add --dry-run to see the plan."
        return None

    def cannot_compare(self, device: Device) -> str | None:
        self.version()
        if device.is_interpreter:
            return f"{self.title}'s back ends need a GPU, and none is in use. Add --dry-run to see the plan."
        return None

    def plugin_obstacle(self) -> str | None:
        """Why its plugin would step aside, whatever the model."""
        try:
            return self._imported("plugin.needs", "plugin").obstacle()
        except AutotuneError as error:
            return str(error).partition(". ")[0]

    @abstractmethod
    def serve_command(self, server: Server) -> list[str]:
        """With the flags that make it ask for what was tuned."""

    def how_to_start(self, server: Server, environment: Mapping[str, str], flags: Sequence[str]) -> str:
        settings = (f"{name}={shlex.quote(value)}" for name, value in environment.items())
        return " ".join([*settings, shlex.join(self.serve_command(server)), *flags])

    def moe_asked(self, operation: Operation, layer: Sizes, server: Server) -> list[tuple[str, Sizes]]:
        return [(operation.name, sizes) for sizes in self.on_each_gpu(layer, server.model, server.split, server.device)]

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


def as_words(flags: Mapping[str, object]) -> list[str]:
    """Of a command line. A flag whose value is false is left out, and one whose value is True stands alone."""
    return [
        word for flag, value in flags.items() if value for word in ([flag] if value is True else [flag, str(value)])
    ]
