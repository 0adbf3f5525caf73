"""What serves each layer of this process, for an engine's metrics and for AUTOTUNE_STRICT."""

import os
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, NamedTuple

from autotune.errors import AutotuneError
from autotune.log import log
from autotune.problem import Problem

ON = ("1", "true", "on", "yes")
STRICT = "AUTOTUNE_STRICT"
# Ours serves all sizes, some or none. A layer is "uncompared" if any size lacks a current choice.
State = Literal["ours", "shared", "engine", "uncompared"]


class LayerStatus(NamedTuple):
    state: State
    account: str


layers: dict[Problem, LayerStatus] = {}
faults: list[str] = []  # why the plugin, a hook or a kernel of ours is off


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ON


def report(problem: Problem, found: LayerStatus) -> None:
    """Logs what serves a shape, and records it. A gap stays on record, whatever is found later of the same shape."""
    log.warning("autotune: %s", found.account, stacklevel=2)
    if problem not in layers or layers[problem].state != "uncompared":
        layers[problem] = found


def require_no_gaps() -> None:
    """Under AUTOTUNE_STRICT, stops a server that is about to take requests without all that was tuned for it."""
    gaps = [*faults, *(each.account for each in layers.values() if each.state == "uncompared")]
    if gaps and is_on(STRICT):
        raise AutotuneError(
            f"autotune: {STRICT} is set, and the server lacks what follows. Run `autotune model` on its launch line, "
            f"or unset {STRICT}.\n" + "\n".join(gaps)
        )


def counts() -> list[tuple[str, str, int]]:
    """Returns how many shapes of each operation are in each state."""
    found = Counter((problem.op, each.state) for problem, each in layers.items())
    return [(op, state, count) for (op, state), count in found.items()]


@cache
def _gauges() -> tuple[Any, Any]:
    from prometheus_client import Gauge  # Both engines need it, and choose its mode before they import it.

    of_shapes = "Shapes of layer, by whose kernels serve them."
    return (
        Gauge("autotune_plugin_on", "1 if autotune's plugin is on.", multiprocess_mode="max"),
        Gauge("autotune_layers", of_shapes, ["op", "state"], multiprocess_mode="max"),
    )


def publish(found: Iterable[tuple[str, str, int]]) -> None:
    """Adds our gauges to the engine's metrics. Where ranks differ, the larger count stands."""
    plugin, shapes = _gauges()
    plugin.set(1)
    for op, state, count in sorted(found):
        shapes.labels(op, state).set(count)
