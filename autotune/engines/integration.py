"""How one library uses one of our operations. An engine's package has a folder for each of its integrations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from autotune.engines.interfaces import Need
from autotune.errors import UnsupportedError
from autotune.operation import Operation
from autotune.planning.host import Host
from autotune.planning.server import Server
from autotune.problem import Problem


@dataclass(frozen=True, eq=False)
class Hook:
    """One way into an engine. It is checked and installed by itself, so a changed interface turns off no other."""

    what: str  # what the engine keeps when the hook is off, as in "its own MoE kernel"
    module: str  # which has `install(plugin)`, and is imported only once the needs hold
    needs: Sequence[Need] = ()
    is_for_layers: bool = True  # so only a process that builds a model needs it


def _as_model_code_would(operation: Operation[Any, Any], layer: Any, server: Server) -> Sequence[Problem]:
    return operation.problems(layer, server.split)


@dataclass(frozen=True)
class Integration:
    """Importing one does not import its engine. Only its hooks and its baseline do."""

    operations: Sequence[Operation[Any, Any]]
    # From one of those operations, a whole layer of it and a server, to the problems that the library would run.
    # It raises `UnsupportedError` for a layer that the library never hands to us.
    asks_for: Callable[[Any, Any, Server], Sequence[Problem]] = _as_model_code_would
    hooks: Sequence[Hook] = ()
    baseline: str | None = None  # the module that builds the engine's layer for `compare`; see `baseline.py`
    gathers_replicas: bool = False  # A layer sees the tokens of all data-parallel replicas.

    @property
    def ops(self) -> list[str]:
        return [operation.name for operation in self.operations]


class Library(Host):
    """A host that answers a plan's questions from its integrations."""

    integrations: ClassVar[Sequence[Integration]]
    common_hooks: ClassVar[Sequence[Hook]] = ()  # These belong to no one operation.

    def integration_of(self, op: str) -> Integration | None:
        return next((each for each in self.integrations if op in each.ops), None)

    def asks_for(self, operation: Operation[Any, Any], layer: Any, server: Server) -> Sequence[Problem]:
        integration = self.integration_of(operation.name)
        if integration is None:
            why = f"{self.title} keeps its own kernel: we have no hook for it."
            raise UnsupportedError(operation.part_name or operation.layer_name, why)
        if kept_out := server.reading and server.reading.why_kept_out(operation.name):
            raise UnsupportedError(f"our kernel for {operation.part_name or operation.layer_name}", str(kept_out))
        return integration.asks_for(operation, layer, server)

    def gathers_replicas(self, op: str) -> bool:
        integration = self.integration_of(op)
        return integration is not None and integration.gathers_replicas
