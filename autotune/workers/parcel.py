"""Carries objects to a worker, with the classes and kernels that a script or a notebook defines for them."""

import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import spawn
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import triton

from autotune.compat.kernels import function_of, globals_named, innermost, parts_of
from autotune.errors import InputError, summary
from autotune.problem import Config

_IMPORTING = "_AUTOTUNE_IMPORTING_SCRIPT"


@dataclass(frozen=True)
class Parcel:
    data: bytes
    script: str | None = None  # which the worker must import first
    # If a notebook's classes travel in `data`: the source of their cells, which Triton compiles from.
    cells: Mapping[str, list[str]] | None = None

    def open(self) -> Any:
        """In a worker, whose `__main__` then stands for the user's."""
        if self.script is not None:
            os.environ[_IMPORTING] = "1"
            sys.argv = [self.script]
            spawn.import_main_path(self.script)
        if self.cells is None:
            return pickle.loads(self.data)
        for name, lines in self.cells.items():
            linecache.cache[name] = len("".join(lines)), None, lines, name
        reader = pickle.Unpickler(io.BytesIO(self.data))
        content, configs = reader.load(), reader.load()
        sys.modules["__main__"] = main = ModuleType("__main__")
        vars(main).update({kind.__name__: kind for kind in configs})  # configs go to and fro by their class's name
        return content


def require_main_guard() -> None:
    if os.environ.get(_IMPORTING):
        raise InputError(
            'A worker imported your script, which tuned again. Put that under `if __name__ == "__main__":`.'
        )


def _imported_kernel(module: str, name: str) -> Any:
    return innermost(getattr(import_module(module), name))


def _made_kernel(
    function: Callable[..., Any], cell: str, options: Mapping[str, Any] | None, named: Mapping[str, Any]
) -> Any:
    function.__code__ = function.__code__.replace(co_filename=cell)  # cloudpickle drops it
    function.__globals__.update(named)
    return triton.constexpr_function(function) if options is None else triton.jit(function, **options)


def _is_tritons(module: str) -> bool:
    return module.partition(".")[0] == "triton"


class _ByValue(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, is_imported: Callable[[str], bool]) -> None:
        """`is_imported` says which modules' kernels the worker takes from the module."""
        super().__init__(file)
        self._is_imported = is_imported
        self.cells: dict[str, list[str]] = {}
        self.configs: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        parts = parts_of(value)
        if (function := function_of(value)) and (parts or type(value).__name__ == "ConstexprFunction"):
            if self._is_imported(function.__module__):
                return _imported_kernel, (function.__module__, function.__name__)
            # The interpreter looks for Triton's modules among all of a kernel's globals.
            named = {
                name: each
                for name, each in function.__globals__.items()
                if isinstance(each, ModuleType) and _is_tritons(each.__name__)
            }
            cell = function.__code__.co_filename
            self.cells[cell] = linecache.getlines(cell)
            return _made_kernel, (function, cell, parts and parts[1], named | globals_named(function))
        if isinstance(value, FunctionType) and value.__module__ == "__main__":
            self.cells[value.__code__.co_filename] = linecache.getlines(value.__code__.co_filename)
        elif isinstance(value, type) and issubclass(value, Config) and value.__module__ == "__main__":
            if getattr(sys.modules["__main__"], value.__qualname__, None) is not value:
                raise pickle.PicklingError(f"{value.__qualname__} is local, or was defined again after its problem")
            self.configs.append(value)
        return super().reducer_override(value)


def _by_value(content: object, is_imported: Callable[[str], bool]) -> Parcel:
    writer = _ByValue(file := io.BytesIO(), is_imported)
    writer.dump(content)
    writer.dump(writer.configs)
    return Parcel(file.getvalue(), cells=writer.cells)


def pack(content: object) -> Parcel:
    """A worker imports what it can. A notebook cannot be imported, so what that defines is sent whole."""
    try:
        if os.path.isfile(script := getattr(sys.modules["__main__"], "__file__", "")):
            data = pickle.dumps(content)
            return Parcel(data, os.path.abspath(script) if b"__main__" in data else None)
        return _by_value(content, lambda module: module != "__main__")
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"The target cannot be sent to a worker ({summary(error)}). Define its classes at the top of a module, or "
            "in a notebook run their cells again, in order."
        ) from None


def pack_whole(content: object) -> Parcel:
    """With the code of all its kernels, so that a worker runs no script, and imports no library to compile them."""
    return _by_value(content, _is_tritons)
