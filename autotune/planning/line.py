"""A server's launch line: the user's own words, and what they mean to the engine that they start."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from autotune.models.split import Split

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)


def _assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]


@dataclass(frozen=True)
class Line:
    """These words may hold keys and tokens, so they are never stored, and never given to a shell."""

    words: Sequence[str] = field(repr=False)

    @property
    def _head(self) -> list[str]:
        """The words before the program: perhaps `env`, and then variables."""
        start = int(list(self.words[:1]) == ["env"])
        return [*self.words[:start], *takewhile(_ASSIGNMENT.match, self.words[start:])]

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, is_set, value in (word.partition("=") for word in self._head) if is_set}

    @property
    def command(self) -> list[str]:
        return list(self.words[len(self._head) :])

    def with_variables(self, added: Mapping[str, str]) -> str:
        """Returns the line for a shell. A variable that it sets otherwise is set again after that, and so wins."""
        own = self.variables
        new = {name: value for name, value in added.items() if name not in own}
        changed = {name: value for name, value in added.items() if own.get(name, value) != value}
        head = (word.partition("=") for word in self._head)
        kept = [f"{name}={shlex.quote(value)}" if is_set else name for name, is_set, value in head]
        return " ".join([*_assignments(new), *kept, *_assignments(changed), shlex.join(self.command)])


@dataclass(frozen=True)
class KeptOut:
    """A setting under which the engine keeps its own kernels for some operations."""

    setting: str  # a flag or a variable
    ops: Sequence[str]
    why: str

    def __str__(self) -> str:
        return f"{self.setting} keeps it out: {self.why}."


@dataclass(frozen=True)
class Reading:
    """What a line asks of its engine. A setting that is None is left to the engine, or to the model."""

    line: Line
    arguments: Sequence[str] = field(repr=False)  # the words after the program
    model: str
    split: Split
    stages: int = 1  # The copies of that split which the server takes GPUs for, such as the stages of a pipeline.
    hub_token: str | None = field(default=None, repr=False)
    revision: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the model's config
    quantization: str | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)  # those of `autotune model` that say the same
    backends: Mapping[str, str] = field(default_factory=dict)  # by operation: the flag that names its back end
    layer_settings: Mapping[str, Any] = field(default_factory=dict)  # further ones, with which `compare` builds layers
    flash_attention: int | None = None  # the version that the line asks for
    kept_out: Sequence[KeptOut] = ()
    shaping: Sequence[str] = ()  # the flags that shaped the plan

    def why_kept_out(self, op: str) -> KeptOut | None:
        return next((each for each in self.kept_out if op in each.ops), None)
