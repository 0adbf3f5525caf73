"""What `autotune model --engine` needs to know of a library that runs models: the problems that it will ask for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from autotune.device import Device
from autotune.models.files import Model
from autotune.models.split import Sizes, Split
from autotune.operation import Operation


@dataclass(frozen=True)
class Server:
    """How a model will be served."""

    model: Model
    split: Split
    device: Device
    given: Sizes = field(default_factory=dict)  # the flags that were typed, such as page_size and kv_dtype

    @property
    def queries(self) -> int:
        """Of a request in a decode step: its own token, and the speculative ones."""
        return self.given.get("queries", 1)


class Host(ABC):
    name: ClassVar[str]  # of its package, and for `--engine`
    title: ClassVar[str]
    largest: ClassVar[Mapping[str, int]] = {}  # by bucket unit: the bucket that covers its usual steps
    gathers_replicas: ClassVar[bool] = False  # an MoE layer sees the tokens of all data-parallel replicas

    @abstractmethod
    def asks_for(self, operation: Operation, layer: Sizes, server: Server) -> Sequence[tuple[str, Sizes]]:
        """The operations of ours that it would call for this whole layer, each with one GPU's sizes.

        Raises `UnsupportedError` for a layer that it never hands to us.
        """

    @abstractmethod
    def how_to_start(self, server: Server, environment: Mapping[str, str], flags: Sequence[str]) -> str:
        """The line that uses what was tuned."""
