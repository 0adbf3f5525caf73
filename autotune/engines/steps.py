"""The life of a hook in one layer: decide, announce, warm up, serve, and fall back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from autotune.compat.cache import reading_the_usual_cache
from autotune.engines import status
from autotune.engines.choosing import Choice
from autotune.engines.fallback import reason_of, say_once
from autotune.engines.plugin import Plugin
from autotune.errors import summary

Key = TypeVar("Key", bound=Hashable)
Step = TypeVar("Step")
_started: WeakKeyDictionary[Choice, bool] = WeakKeyDictionary()


class Part(NamedTuple):
    """One of the problems that a layer's steps can be. Attention, for one, has prefill and decode."""

    choice: Choice
    largest: int  # the largest size that the server can give it


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def starts(plugin: Plugin, part: Part, warm_up: Callable[[Sequence[int]], None]) -> bool:
    """Compiles all that ours will run with, once for all layers that share the choice. Returns whether that worked."""
    choice = part.choice
    if plugin.is_serving and choice not in _started:
        try:
            with reading_the_usual_cache():
                warm_up(choice.sizes_to_warm(part.largest))
            _started[choice] = True
        except Exception as error:
            _started[choice] = False
            status.faults.append(f"Our kernel for {choice.title} did not start ({summary(error)}).")
            say_once(choice.title, plugin.engine.title, f"ours did not start ({summary(error)})")
    return _started.get(choice, True)


class Steps(ABC, Generic[Key, Step]):
    """Sends each step of one layer to our kernel or to the engine's.

    A hook calls `serve` with what it was given for the step, and calls the engine's own code if that returns None.
    All that a subclass reads of the engine is read inside `serve`, so no change in the engine can stop a server.
    """

    title: ClassVar[str]  # names the layer in a log line, as in "An attention layer"

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.is_on = True  # False once the engine keeps every step
        self.choices: dict[Key, Choice] = {}  # of the parts in which ours serves any size
        self._parts: Mapping[Key, Part] | None = None
        self._is_cold = True

    @abstractmethod
    def parts(self, step: Step) -> Mapping[Key, Part]:
        """Describes the layer, from its first step. It raises `InputError`, with the reason, if we cannot take it."""

    @abstractmethod
    def warm_up(self, key: Key, step: Step, sizes: Sequence[int]) -> None:
        """Runs our kernel for one part at these sizes, without writing to the engine's tensors."""

    @abstractmethod
    def run(self, step: Step) -> Any:
        """Runs our kernel and returns its result, or returns None if `choices` leave this step to the engine."""

    def serve(self, step: Step) -> Any:
        """Returns our kernel's result, or None if the engine is to run this step."""
        if not self.is_on:
            return None
        try:
            if self._is_cold:
                self._start(step)
            return self.run(step) if self.is_on else None
        except Exception as error:
            if not self.plugin.is_serving:
                raise
            self._keep({})
            say_once(self.title, self.plugin.engine.title, reason_of(error))
            return None

    def _keep(self, parts: Mapping[Key, Part]) -> None:
        self._parts = parts
        self.choices = {key: part.choice for key, part in parts.items()}
        self.is_on = bool(parts)

    def _start(self, step: Step) -> None:
        """This waits for the first step, since only that shows some facts, such as the size of the cache's pages."""
        parts = self._parts
        if parts is None:
            parts = self.parts(step)
            for part in parts.values():
                part.choice.announce(part.largest)
            parts = {key: part for key, part in parts.items() if part.choice.ever_wins(part.largest)}
        if not is_capturing():
            self._is_cold = False
            parts = {
                key: part for key, part in parts.items() if starts(self.plugin, part, partial(self.warm_up, key, step))
            }
        self._keep(parts)
