"""Builds an engine's own layer, on one of its back ends or on ours, so that `compare` can check and time it.

An integration's baseline module has `candidates(problem)`, and `Layer`, a subclass of `BaselineLayer`.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from autotune.backend import Backend
from autotune.device import Device
from autotune.engines.engine import LAYER_SETTINGS, Engine
from autotune.engines.fallback import last_reason, say_once
from autotune.engines.plugin import Plugin, Switch, obstacle_of
from autotune.errors import AutotuneError
from autotune.problem import Config, Problem
from autotune.runtime import serving
from autotune.store.comparisons import OURS
from autotune.target import Expected

# Back ends round to fp8 in places and groups of their own, and each such rounding moves a row by about 3%. A wrong
# scale, expert or page moves it by over 30%, since the inputs are made so.
_FP8_TOLERANCE = 0.15
_MORE_ROUNDINGS = 2.5


@dataclass(frozen=True)
class Candidates:
    """The back ends that an engine has for one layer on this GPU, under its own names."""

    default: str
    flags: Mapping[str, str]  # the back ends that accept the layer, each with what selects it
    refused: Mapping[str, str]  # the others, each with why
    same_layout: Sequence[str]  # the back ends that can take turns with ours, step by step
    largest_graphed: int  # The engine runs larger steps outside a CUDA graph.


class LoadedStep(NamedTuple):
    plain: Any  # the operation's own arguments
    run: Callable[[], Any]


@dataclass(frozen=True)
class BaselineLayer(Backend):
    """`load` gives a `LoadedStep`. Ours runs through the plugin, so its time holds all that a server would pay."""

    name: str = OURS
    flag: str = ""  # selects it in a server; ours has none
    plugin: Plugin = field(kw_only=True)  # which gives ours every step

    @property
    def is_ours(self) -> bool:
        return self.name == OURS

    def plain(self, loaded: LoadedStep) -> Any:
        return loaded.plain

    def launch(self, loaded: LoadedStep, config: Config, device: Device) -> Any:
        result = loaded.run()
        if self.is_ours and not serving.has_served(self.problem):
            raise AutotuneError(f"the plugin leaves it to the engine, because {last_reason() or 'it is not asked'}")
        return result

    def allowed(self, expected: Expected) -> Expected:
        if self.is_ours:
            return expected
        if "fp8" in self.problem.shape().values() and expected.tolerance:
            return Expected(expected.value, _FP8_TOLERANCE)
        return replace(expected, tolerance=_MORE_ROUNDINGS * expected.tolerance)


def settings_of_line() -> dict[str, Any]:
    """Returns what the user's launch line says of the engine's kernels, under the engine's names."""
    return json.loads(os.environ.get(LAYER_SETTINGS, "{}"))


@contextmanager
def building(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Sets the default type and device, as the engines' loaders do while they build a model."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(before)


def baseline_of(engine: Engine, op: str) -> Any:
    """Imports the module that builds the engine's layer for this operation."""
    integration = engine.integration_of(op)
    if integration is None or integration.baseline is None:
        raise AutotuneError(f"{engine.title} has no {op} layer that we can build")
    return engine.load(integration.baseline, "layers")


def layer_on(engine: Engine, problem: Problem, timed_kinds: Sequence[str], name: str, flag: str = "") -> Backend:
    """Returns the engine's layer on the named back end. A process that has built ours keeps our hooks for good."""
    baseline = baseline_of(engine, problem.op)
    ops = frozenset(op for each in engine.integrations if problem.op in each.ops for op in each.ops)
    plugin = Plugin(engine, Switch(forced=ops), is_serving=False)
    if name == OURS:
        if obstacle := obstacle_of(engine):
            raise AutotuneError(obstacle)
        for hook in plugin.hooks():
            if reason := plugin.install(hook):
                say_once(problem.in_words(), engine.title, reason)
    return baseline.Layer(problem, timed_kinds, name, flag, plugin=plugin)
