"""Writes out all that a kernel uses: its helpers and constants, and what those use in turn.

A winner is served only while these texts stay the same. So what cannot be written out raises, and is never passed over.
"""

import ast
import dataclasses
import dis
import enum
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import triton.language as tl

from autotune.compat.kernels import definition, function_of, globals_named
from autotune.store.winners import digest

# The code of these packages is taken to be the same wherever it runs. Triton's version is stored with a winner.
_FIXED = ("triton", "torch", "numpy", "builtins", "math", "operator", "_operator", "functools", "_functools", "typing")
_LIBRARIES = {*_FIXED, *sys.stdlib_module_names} - {"__main__"}  # Their objects may hold any state.
Seen = set[int]  # the functions and classes that have been written out, by id


class UnstorableError(Exception):
    """A value means nothing outside this process. The message names it."""


def name_of(function: Callable[..., Any]) -> str:
    """A script's kernel has the name that it would have if the script were imported."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        is_script = os.path.isfile(script := getattr(main, "__file__", ""))
        module = getattr(main.__spec__, "name", None) or (Path(script).stem if is_script else "notebook")
    return f"{module}.{function.__qualname__.replace('<locals>.', '')}"


def plain(value: Any) -> Any:
    """Returns the value as JSON holds it."""
    if isinstance(value, tl.constexpr | enum.Enum):
        return plain(value.value)
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    if isinstance(value, torch.dtype | tl.dtype) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value).removeprefix("torch.")
    if function := function_of(value):
        return f"{name_of(function)} {digest(kernel_texts(function, with_closure=True))}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UnstorableError(f"a {type(value).__name__}")


def closure_of(function: Callable[..., Any]) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _package(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(module or type(value).__module__).partition(".")[0]


def _member(owner: Any, name: str) -> Any:
    """Returns the member of a module or a class. Any other value is written out whole, so this returns None for it."""
    is_namespace = isinstance(owner, ModuleType | type) and _package(owner) != "triton"
    return getattr(owner, name, None) if is_namespace else None


def _described(value: Any, seen: Seen) -> Any:
    """Returns something that JSON holds, and that changes whenever the value does."""
    if isinstance(value, tl.constexpr | enum.Enum):
        return _described(value.value, seen)
    if function := function_of(value):
        return list(_kernel_texts(function, seen))
    if isinstance(value, Mapping) and _package(value) != "os":
        return [[_described(key, seen), _described(each, seen)] for key, each in value.items()]
    if isinstance(value, tuple | list | range):
        return [_described(each, seen) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(digest(_described(each, seen)) for each in value)
    if isinstance(value, bytes | torch.device):
        return repr(value)
    if isinstance(value, partial):
        return _described([value.func, value.args, value.keywords], seen)
    if isinstance(value, MethodType):
        return _described([value.__func__, value.__self__], seen)
    if isinstance(value, property | staticmethod | classmethod):
        return _described(value.fget if isinstance(value, property) else value.__func__, seen)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _described([type(value), [getattr(value, each.name) for each in dataclasses.fields(value)]], seen)
    try:
        return plain(value)
    except UnstorableError:
        return _described_code(value, seen)


def _described_code(value: Any, seen: Seen) -> Any:
    """Describes a function, a class, or an object of a class of the program's."""
    if _is_fixed_code(value):
        return value.__name__
    if callable(value) and hasattr(value, "cache_info"):  # as functools.cache makes it
        return _described(value.__wrapped__, seen)
    if _package(value) in _LIBRARIES or isinstance(value, ModuleType):
        raise UnstorableError(f"a {type(value).__name__}")
    if id(value) in seen:
        return getattr(value, "__name__", "itself")
    seen.add(id(value))
    if isinstance(value, FunctionType):
        codes = [[code.co_code.hex(), code.co_names, _constants(code)] for code in _code_objects(value.__code__)]
        return [codes, list(_names_used(value, seen))]
    if isinstance(value, type):
        return _described(list(_own_members(value)), seen)
    if not hasattr(value, "__dict__"):
        raise UnstorableError(f"a {type(value).__name__}")
    return _described([type(value), vars(value)], seen)


def _own_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yields the methods and constants that the program gave a class and its bases."""
    for base in kind.__mro__:
        for name, member in vars(base).items() if _package(base) not in _LIBRARIES else ():
            is_machinery = name.startswith(("__", "_abc")) and name not in ("__call__", "__getattr__", "__getitem__")
            if not (is_machinery or inspect.ismemberdescriptor(member)):
                yield name, member


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _code_objects(inner)


def _constants(code: CodeType) -> list[Any]:
    return [_described(each, set()) for each in code.co_consts if not isinstance(each, CodeType | type(...))]


def _text(name: str, value: Any, seen: Seen) -> Iterator[str]:
    """Yields nothing for a fixed package's own code."""
    if value is None or _is_fixed_code(value):
        return
    try:
        yield f"{name} = {_described(value, seen)}"
    except UnstorableError as error:
        raise UnstorableError(f"it uses {name}, which is or holds {str(error).rpartition(' holds ')[2]}") from None


def _is_fixed_code(value: Any) -> bool:
    return (
        isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type | np.ufunc)
        and _package(value) in _FIXED
    )


def _names_used(function: FunctionType, seen: Seen) -> Iterator[str]:
    """Reads the bytecode, since a lambda has no source of its own."""
    scope = {**function.__globals__, **closure_of(function)}
    yield from _text(
        "defaults", [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()] or None, seen
    )
    for code in _code_objects(function.__code__):
        name, value = "", None
        for step in dis.get_instructions(code):
            is_member = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if is_member and (member := _member(value, step.argval)) is not None:
                name, value = f"{name}.{step.argval}", member
            elif step.opname != "EXTENDED_ARG":
                yield from _text(name, value, seen)
                if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _FIXED:
                    raise UnstorableError(f"it uses {function.__name__}, which holds an import of {step.argval}")
                is_outer = step.opname == "LOAD_GLOBAL" or (
                    step.opname == "LOAD_DEREF" and step.argval in function.__code__.co_freevars
                )
                name, value = (step.argval, scope.get(step.argval)) if is_outer else ("", None)


def names_used(function: Any) -> list[str]:
    """Returns a text for each helper and constant that a heuristic or a hook uses."""
    if isinstance(function, FunctionType):
        return list(_names_used(function, {id(function)}))
    return list(_text("a callable", function, set()))


def _resolved(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return _member(_resolved(node.value, scope), node.attr)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _kernel_texts(function: Callable[..., Any], seen: Seen, with_closure: bool = True) -> Iterator[str]:
    if id(function) in seen or _package(function) == "triton":
        return
    seen.add(id(function))
    tree = definition(function)
    scope = {**globals_named(function), **(closure_of(function) if with_closure else {})}
    yield from (ast.unparse(part) for part in (tree.args, *tree.body))
    namespaces = set()
    for node in ast.walk(tree):  # It meets a member before its owner.
        value = _resolved(node, scope)
        if isinstance(node, ast.Attribute) and value is not None:
            namespaces.add(node.value)
        if helper := function_of(value):
            yield from _kernel_texts(helper, seen)
        elif value is not None and node not in namespaces:
            yield from _text(ast.unparse(node), value, seen)


def kernel_texts(function: Callable[..., Any], with_closure: bool) -> list[str]:
    """Returns the code of a `@triton.jit` function, and a text for each helper and constant that it uses."""
    return list(_kernel_texts(function, set(), with_closure))
