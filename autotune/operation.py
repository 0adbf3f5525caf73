"""What the commands need to know of an operation. `registry.py` lists one of these for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from autotune.device import Device
from autotune.errors import UnsupportedError
from autotune.models.files import Model
from autotune.models.split import Split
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
