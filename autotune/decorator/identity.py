"""What tells a kernel, its source, a key and a config from others, in any process and on any machine."""

from __future__ import annotations

import ast
import enum
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton.language as tl

from autotune.compat.kernels import definition, function_of, globals_named, innermost
from autotune.compat.tuner import Heuristics
from autotune.store.winners import KernelProblem, definition_of, digest


class UnstorableError(Exception):
    """A value means nothing outside this process. The message names it."""


def _name_of(function: Callable[..., Any]) -> str:
    """A script's kernel has the name that it would have if the script were imported."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        is_script = os.path.isfile(script := getattr(main, "__file__", ""))
        module = getattr(main.__spec__, "name", None) or (Path(script).stem if is_script else "notebook")
    return f"{module}.{function.__qualname__.replace('<locals>.', '')}"


def _plain(value: Any) -> Any:
    if isinstance(value, tl.constexpr | enum.Enum):
        return _plain(value.value)
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, torch.dtype | tl.dtype) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value).removeprefix("torch.")
    if function := function_of(value):
        return f"{_name_of(function)} {digest(list(_texts(function, set())))}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UnstorableError


def spelled(values: Mapping[str, Any], is_strict: bool = True) -> dict[str, Any]:
    """As JSON holds them. If not strict, what it cannot hold is given by its type."""
    found = {}
    for name, value in values.items():
        try:
            found[name] = _plain(value)
        except UnstorableError:
            if is_strict:
                raise UnstorableError(f"{name} is a {type(value).__name__}") from None
            found[name] = f"<{type(value).__name__}>"
    return found


def spelled_config(config: Any, is_strict: bool = True) -> dict[str, Any]:
    hook = {"pre_hook": getattr(config.pre_hook, "__name__", "given")} if config.pre_hook else {}
    return spelled({**config.all_kwargs(), **hook}, is_strict)


def _resolved(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute) and isinstance(module := _resolved(node.value, scope), ModuleType):
        return None if module.__name__.startswith("triton") else getattr(module, node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _closure(function: Callable[..., Any]) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _texts(function: Callable[..., Any], seen: set[Any]) -> Iterator[str]:
    """Its code, and that of the helpers and the constants that it uses. Triton's own are left to its version."""
    if function in seen or function.__module__.startswith("triton."):
        return
    tree, scope = definition(function), {**globals_named(function), **(_closure(function) if seen else {})}
    seen.add(function)
    yield from (ast.unparse(part) for part in (tree.args, *tree.body))
    for node in ast.walk(tree):
        if helper := function_of(value := _resolved(node, scope)):
            yield from _texts(helper, seen)
        elif value is not None:
            with suppress(UnstorableError):
                yield f"{ast.unparse(node)} = {_plain(value)}"


def code_of(function: Any) -> str:
    """Of a heuristic or a reference, as far as it can be found."""
    with suppress(OSError, TypeError):
        return "".join(inspect.getsource(function).split())
    return type(function).__name__


@dataclass(frozen=True)
class Identity:
    problem: KernelProblem
    definition: str
    source: str
    closure: Mapping[str, Any]  # a function that makes kernels gives them all one name, so this joins their key
    multiplies_matrices: bool

    @classmethod
    def of(cls, tuner: Any) -> Identity:
        function, layer = innermost(tuner).fn, tuner.fn
        texts = list(_texts(function, set()))
        while isinstance(layer, Heuristics):
            texts += [f"{name} = {code_of(heuristic)}" for name, heuristic in layer.values.items()]
            layer = layer.fn
        return cls(
            problem=KernelProblem(_name_of(function)),
            definition=definition_of(definition(function)),
            source=digest(texts),
            closure=spelled(_closure(function), is_strict=False),
            multiplies_matrices=any("dot(" in text or "dot_scaled(" in text for text in texts),
        )
