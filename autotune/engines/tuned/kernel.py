"""What the commands need to know of an engine's own kernel. `registry.py` lists one of these for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.tuned.entries import Entry
from autotune.engines.tuned.names import FileName
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.planning.host import Host
from autotune.planning.server import Server

if TYPE_CHECKING:
    from autotune.engines.tuned.target import TunedTarget
    from autotune.target import Target

Flags = TypeVar("Flags")
Layer = TypeVar("Layer")  # one GPU's share
Name = TypeVar("Name", bound=FileName)


class TunedKernel(ABC, Generic[Flags, Layer, Name]):
    """As in an `Operation`, its methods import torch only when they are called."""

    name: ClassVar[str]  # of its command, of the `op` of its problem, and of its package
    layer_name: ClassVar[str]
    warning: ClassVar[str]  # how the engines say that its file is missing
    name_start: ClassVar[str]  # a pattern for its files' names, up to the device
    engines: ClassVar[Sequence[Engine]]
    flags: type[Flags]  # as an operation's

    @abstractmethod
    def layers(
        self, engine: Engine, model: Model | None, flags: Flags, split: Split, device: Device
    ) -> Iterable[Layer | UnsupportedError]:
        """Returns the distinct layers that a GPU holds. Flags count before the model, which may have no such layer."""

    def layers_of(self, engine: Engine, server: Server) -> Iterable[Layer | UnsupportedError]:
        return self.layers(engine, server.model, self.flags(), server.split, server.device)

    @abstractmethod
    def target(self, engine: Engine, layer: Layer, flags: Flags | None = None) -> TunedTarget: ...

    def our_target(self, layer: Layer, flags: Flags) -> Target:
        """Returns our own kernel for the same layer, if we have one."""
        raise InputError(f"--engine native reads no tuned file for {self.name}. Use {self.engine_choices}.")

    @property
    def engine_choices(self) -> str:
        return " or ".join(f"--engine {each.name}" for each in self.engines)

    def asked_for(self, host: Host, server: Server) -> list[TunedTarget]:
        """Returns a target for each of this kernel's files that the server would read."""
        if not isinstance(host, Engine) or host not in self.engines:
            return []
        targets = []
        for layer in self.layers_of(host, server):
            with suppress(UnsupportedError):  # The engine reads no file for this format.
                if not isinstance(layer, UnsupportedError):
                    targets.append(self.target(host, layer, server.flags(self.flags)))
        return [each for each in targets if not (each.refusal(server.device) or each.passed_over(server.device))]

    @abstractmethod
    def parse_name(self, file_name: str) -> Name: ...

    def require_asked(self, name: Name, engine: Engine) -> None:
        if fault := self.name_fault(name, engine):
            raise InputError(f"{engine.title} {fault}, so it would never load this file.")

    def name_fault(self, name: Name, engine: Engine) -> str | None:
        """Says why the engine would never ask for a file of this name."""
        slug = engine.device_slug(name.device)
        return None if slug == name.device else f"calls this GPU {slug}, not {name.device}"

    @abstractmethod
    def named_layer(self, name: Name, engine: Engine, model: Model | None, flags: Flags, split: Split) -> Layer:
        """Returns the layer for which that file is read. The model and the flags add what its name lacks."""

    def stand_in(self, name: Name, engine: Engine) -> TunedTarget:
        """Returns a target that is enough to read and judge that file's entries, with no model."""
        return self.target(engine, self.named_layer(name, engine, None, self.flags(), Split()))

    def entry_fault(self, entry: Entry, name: Name, engine: Engine, device_name: str) -> str | None:
        """Says why this entry of that file would crash the engine on the named GPU, or be wrong."""
        return self.stand_in(name, engine).problem.entry_fault(entry, device_name)


def kernel_of(file_name: str, kernels: Iterable[TunedKernel[Any, Any, Any]]) -> TunedKernel[Any, Any, Any] | None:
    """Returns the kernel whose files' names begin as this one does."""
    first_key = file_name.partition("=")[0]
    return next((kernel for kernel in kernels if kernel.name_start.startswith(f"{first_key}=")), None)
