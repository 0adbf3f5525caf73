"""What tells a kernel, its source, a key and a config from others, in any process and on any machine."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from autotune.compat.kernels import definition, innermost
from autotune.compat.tuner import Heuristics
from autotune.decorator.uses import UnstorableError, closure_of, kernel_texts, name_of, names_used, plain
from autotune.store.winners import KernelProblem, definition_of, digest


def spelled(values: Mapping[str, Any], is_strict: bool = True) -> dict[str, Any]:
    """Returns the values as JSON holds them. If not strict, what it cannot hold is given by its type."""
    found = {}
    for name, value in values.items():
        try:
            found[name] = plain(value)
        except UnstorableError:
            if is_strict:
                raise UnstorableError(f"{name} is a {type(value).__name__}") from None
            found[name] = f"<{type(value).__name__}>"
    return found


def spelled_config(config: Any, is_strict: bool = True) -> dict[str, Any]:
    hook = {"pre_hook": getattr(config.pre_hook, "__name__", "given")} if config.pre_hook else {}
    return spelled({**config.all_kwargs(), **hook}, is_strict)


def code_of(function: Any) -> str:
    """Returns the source of a heuristic, a hook or a reference, as far as it can be found."""
    with suppress(OSError, TypeError):
        return "".join(inspect.getsource(function).split())
    return type(function).__name__


def _heuristic_texts(layer: Any) -> list[str]:
    texts = []
    while isinstance(layer, Heuristics):
        for name, heuristic in layer.values.items():
            texts += [f"{name} = {code_of(heuristic)}", *names_used(heuristic)]
        layer = layer.fn
    return texts


@dataclass(frozen=True)
class Identity:
    """A program may change a constant at any time, so this is worked out anew for each key."""

    problem: KernelProblem
    definition: str
    body: str = ""  # a digest of the kernel's code, with all that it uses
    source: str = ""  # and of its heuristics too
    # A factory gives all its kernels one name, so this joins their key.
    closure: Mapping[str, Any] = field(default_factory=dict)
    multiplies_matrices: bool = True
    unknown: str | None = None  # a clause that names what the kernel uses and no digest can cover

    @classmethod
    def of(cls, tuner: Any) -> Identity:
        function = innermost(tuner).fn
        problem, own = KernelProblem(name_of(function)), definition_of(definition(function))
        try:
            texts = kernel_texts(function, with_closure=False)
            whole = kernel_texts(function, with_closure=True)
            heuristics = _heuristic_texts(tuner.fn)
        except UnstorableError as error:
            return cls(problem, own, multiplies_matrices=_has_dot([inspect.getsource(function)]), unknown=str(error))
        closure = spelled(closure_of(function), is_strict=False)
        if whole != texts and any(str(value).startswith("<") for value in closure.values()):
            closure["closure"] = digest(whole)
        return cls(problem, own, digest(texts), digest(texts + heuristics), closure, _has_dot(whole))


def _has_dot(texts: list[str]) -> bool:
    return any("dot(" in text or "dot_scaled(" in text for text in texts)
