"""What a plan needs to know of the library that will run the model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from autotune.operation import Operation
from autotune.planning.server import Server
from autotune.problem import Problem

if TYPE_CHECKING:
    from autotune.target import Target


class Host(ABC):
    """A serving engine, or transformers."""

    name: ClassVar[str]  # of its package, and for `--engine`
    title: ClassVar[str]
    usual_limits: ClassVar[Mapping[str, int]] = {}  # by unit, the bucket that covers its usual steps

    @abstractmethod
    def asks_for(self, operation: Operation[Any, Any], layer: Any, server: Server) -> Sequence[Problem]:
        """Returns the problems of ours that it would run for this whole layer.

        It raises `UnsupportedError` for a layer that it never hands to us.
        """

    @abstractmethod
    def gathers_replicas(self, op: str) -> bool:
        """Tells whether this operation sees the tokens of all data-parallel replicas."""

    @abstractmethod
    def how_to_start(self, server: Server, environment: Mapping[str, str], flags: Sequence[str]) -> str:
        """Returns the line that uses what was tuned."""


class HostKernel(Protocol):
    """A kernel of a host's own, for which it reads a tuned file."""

    @property
    def layer_name(self) -> str: ...

    def asked_for(self, host: Host, server: Server) -> Sequence[Target]:
        """Returns a target for each of this kernel's files that the server would read."""
