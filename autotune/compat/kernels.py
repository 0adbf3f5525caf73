"""Takes a `@triton.jit` kernel apart, so that another process can make it again, interpreted or compiled."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")


def parts_of(kernel: Any) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """Its Python function and the arguments of its `triton.jit`. None for anything but a kernel."""
    if isinstance(kernel, InterpretedFunction):
        return kernel.fn, kernel.kwargs
    if type(kernel) is JITFunction:
        return kernel.fn, {name: getattr(kernel, name) for name in _OPTIONS}
    return None


def function_of(value: Any) -> Callable[..., Any] | None:
    """The Python function of anything that a kernel can call: a Triton or Gluon kernel, or a constexpr function."""
    return getattr(value, "fn", None) if isinstance(value, JITCallable | InterpretedFunction) else None


def is_interpreted(kernel: Any) -> bool:
    return isinstance(innermost(kernel), InterpretedFunction)


def innermost(kernel: Any) -> Any:
    """The kernel under any `triton.autotune` and `triton.heuristics`."""
    while function_of(kernel) is None:
        kernel = kernel.fn
    return kernel


def definition(function: Callable[..., Any]) -> ast.FunctionDef:
    """Returns the function's syntax tree, without its decorators. Do not change it: it is cached."""
    return _parsed(inspect.getsource(function))


@cache
def _parsed(source: str) -> ast.FunctionDef:
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    found = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    found.decorator_list = []
    return found


def globals_named(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that Triton may look up as it compiles: also the ones that only annotations and defaults name."""
    names = {node.id for node in ast.walk(definition(function)) if isinstance(node, ast.Name)}
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars, *function.__code__.co_freevars}
    return {name: function.__globals__[name] for name in sorted(names - own) if name in function.__globals__}
