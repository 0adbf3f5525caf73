"""What the commands need to know of an operation. `registry.py` lists one of these for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from autotune.device import Device
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import Model
from autotune.models.split import Split, distinct
from autotune.parsing import stated
from autotune.problem import Config, Problem

if TYPE_CHECKING:
    from autotune.target import Target

Flags = TypeVar("Flags")
Layer = TypeVar("Layer")


class Operation(ABC, Generic[Flags, Layer]):
    """`autotune --help` imports every subclass, so their methods import torch only when they are called.

    `Flags` is a frozen dataclass. Its fields are the command's own flags, and its docstring is the command's help.
    `Layer` is a frozen dataclass too, and describes one whole layer of a model, before it is split over GPUs.
    """

    name: ClassVar[str]  # of its command, and the `op` of its problem
    layer_name: ClassVar[str]  # what a model's owner calls it
    part_name: ClassVar[str | None] = None  # of its share of that layer, if another operation has the rest
    function: ClassVar[str]  # what model code calls
    flags: type[Flags]
    model_flags: ClassVar[Sequence[str]] = ()  # the flags that `autotune model` takes too
    bucket_label: ClassVar[str] = "tokens"  # on a plot's axis
    has_run: ClassVar[Mapping[str, Sequence[str]]] = {}  # by architecture, the dtypes that were checked on a real GPU

    @property
    @abstractmethod
    def problem(self) -> type[Problem]: ...

    @abstractmethod
    def samples(self) -> Mapping[Problem, Sequence[int]]:
        """Returns problems and sizes that between them reach each default. `autotune doctor` compiles them."""

    @abstractmethod
    def layers(self, model: Model | None, flags: Flags) -> Iterable[Layer | UnsupportedError]:
        """Returns what its own command tunes. Sizes that were not typed are the model's, or else the usual ones."""

    def layers_in(self, model: Model, flags: Flags) -> Iterable[Layer | UnsupportedError]:
        """Returns what `autotune model` tunes with it, and what it must leave out. A model may have neither."""
        return self.layers(model, flags)

    @abstractmethod
    def problems(self, layer: Layer, split: Split) -> Sequence[Problem]:
        """Returns the distinct shares that the GPUs hold of a layer. It raises `SplitError` if there are none."""

    @abstractmethod
    def target(self, problem: Problem, flags: Flags | None = None) -> Target:
        """Returns our kernel for the problem. Some flags set the workload that it is timed on."""

    def shared_bytes(self, problem: Problem, config: Config, device: Device) -> int:
        """Estimates the shared memory that a block takes, for `verify --static`."""
        return 0


@dataclass(frozen=True)
class Layers:
    """All of a model's layers of one kind, with what was typed of their sizes. Without a model there is one."""

    model: Model | None
    typed: Mapping[str, Any]


class SizedOperation(Operation[Any, Layers]):
    """An operation whose flags are its problem's fields, and whose problems a model's config gives directly."""

    problem: ClassVar[type[Problem]]
    target_path: ClassVar[str]  # as "module:class", since that module imports torch

    @abstractmethod
    def of_model(self, model: Model, split: Split) -> Iterable[Problem]:
        """Returns one GPU's share of each such layer."""

    def layers(self, model: Model | None, flags: Any) -> list[Layers]:
        return [Layers(model, stated(flags))]

    def layers_in(self, model: Model, flags: Any) -> list[Layers | UnsupportedError]:
        """What the config does not tell of these layers stops no plan for the others."""
        try:
            return [Layers(model, {})] if list(self.of_model(model, Split())) else []
        except InputError as error:
            return [UnsupportedError(self.layer_name, str(error).partition(" Supply")[0])]

    def problems(self, layer: Layers, split: Split) -> Sequence[Problem]:
        typed = {name: value for name, value in layer.typed.items() if not name.startswith("max_")}
        if layer.model is None:
            if split.gpus > 1:
                raise InputError(f"Without --model, the sizes of `autotune {self.name}` are one GPU's. Drop the split.")
            return [self.problem(**typed)]
        return distinct(replace(each, **typed) for each in self.of_model(layer.model, split))

    def target(self, problem: Problem, flags: Any = None) -> Target:
        return resolve_name(self.target_path)(problem)
