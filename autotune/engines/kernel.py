"""What the commands need to know of an engine's kernel that reads a tuned file, where we have none of our own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.models.files import Model
from autotune.models.split import Sizes, Split

if TYPE_CHECKING:
    from autotune.engines.kernel_target import EngineKernelTarget


class Named(NamedTuple):
    """What a file's name says."""

    engine: Engine
    sizes: Sizes
    device: str


class EngineKernel(ABC):
    """`registry.py` lists one of these for each. As in an `Operation`, its methods import torch only when called."""

    name: ClassVar[str]  # of its command, of the `op` of its problem, and of its module in each engine's package
    layer_name: ClassVar[str]
    warning: ClassVar[str]  # how the engines say that its file is missing
    prefix: ClassVar[str]  # of its files' names
    engines: ClassVar[Sequence[Engine]]
    flags: ClassVar[type]  # as an operation's
    unit: ClassVar[str]  # of a batch, in `--batch-sizes` and `--max-UNIT`

    @abstractmethod
    def layers(self, model: Model | None, given: Sizes, split: Split, engine: Engine, device: Device) -> list[Sizes]:
        """The distinct ones that a GPU holds, with the flags over the model's sizes. A model may have none."""

    @abstractmethod
    def named(self, file_name: str) -> Named: ...

    @abstractmethod
    def named_layer(self, named: Named, model: Model | None, given: Sizes, split: Split) -> Sizes:
        """The layer for which that file is read. The model and the flags add what its name lacks."""

    @abstractmethod
    def target(self, engine: Engine, sizes: Sizes) -> EngineKernelTarget: ...
