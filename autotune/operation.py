"""What the commands need to know of an operation. `registry.py` lists one of these for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from autotune.errors import UnsupportedError
from autotune.models.split import Sizes, Split

if TYPE_CHECKING:
    from autotune.device import Device
    from autotune.models.files import Model
    from autotune.problem import Config, Problem
    from autotune.target import Target


class Operation(ABC):
    """`autotune --help` imports every subclass, so their methods import torch only when they are called.

    A layer is a `Sizes`: the fields of a problem, and what else shapes its workload, under the names of the flags.
    """

    name: ClassVar[str]  # of its command, and the `op` of its problem
    layer_name: ClassVar[str]  # what a model's owner calls it
    function: ClassVar[str]  # what model code calls
    # A dataclass whose fields are the command's own flags, and whose docstring is its help. A flag `max_UNIT`, with
    # the problem's bucket unit, sets the largest bucket.
    flags: ClassVar[type]
    model_flags: ClassVar[Sequence[str]]  # those of them that `autotune model` takes too
    has_run: ClassVar[Mapping[str, Sequence[str]]]  # the dtypes that were checked on a real GPU of each architecture

    @property
    @abstractmethod
    def problem(self) -> type[Problem]: ...

    @abstractmethod
    def samples(self) -> Mapping[Problem, Sequence[int]]:
        """Problems and sizes that between them reach each default structure. `autotune doctor` compiles them."""

    def read_flags(self, given: Sizes) -> Sizes:
        """From the flags that were typed to a layer's sizes."""
        return given

    @abstractmethod
    def layers(self, model: Model | None, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        """What its own command tunes, whole. Sizes that were not given are the model's, or else the usual ones."""

    @abstractmethod
    def layers_in(self, model: Model, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        """What `autotune model` tunes with it, whole, and what it must leave out. A model may have neither."""

    @abstractmethod
    def on_each_gpu(self, layer: Sizes, split: Split) -> list[Sizes]:
        """The distinct shares that the GPUs hold of a layer. Raises `SplitError` if it cannot be divided so."""

    @abstractmethod
    def target(self, sizes: Sizes) -> Target:
        """Our kernel, for one GPU's sizes."""

    @abstractmethod
    def shared_bytes(self, problem: Problem, config: Config, device: Device) -> int:
        """An estimate of the shared memory that a block takes, for `verify --static`."""
