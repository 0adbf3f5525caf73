"""Steps in where `torch.compile` meets a tuned kernel. It reads the kernel's configs, and never calls its `run`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn

import torch
import triton
from torch import Tensor, fx

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def hinted(value: Any) -> Any:
    """A dynamic size as it is in the call that is being compiled. No guard is added."""
    return value.node.hint if isinstance(value, _SYMBOLS) else value


def _replayed(graph: fx.Graph) -> dict[fx.Node, Any]:
    """Runs the graph so far on copies of its inputs. Raises if a node might touch anything else."""
    from torch._dynamo.utils import clone_input

    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        writes = node.target is operator.setitem or "triton_kernel_wrapper" in str(node.target)
        gives_data = isinstance(node.meta.get("example_value"), (Tensor, tuple, list, *_SYMBOLS))
        if node.op == "placeholder":
            given = node.meta["grapharg"].example
            values[node] = clone_input(given).detach() if isinstance(given, Tensor) else hinted(given)
        elif not (writes or gives_data) or "c10d" in str(node.target):
            raise LookupError(node)
        elif node.op == "call_method":
            values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            values[node] = node.target(*args, **kwargs)
    return values


@dataclass(frozen=True)
class TracedCall:
    """One launch. Under Dynamo its arguments are Dynamo's variables; under `wrap_triton` they are fake tensors."""

    tracer: Any
    variable: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    frame: Any  # Dynamo's, or None

    @property
    def tuner(self) -> Any:
        return self.variable.kernel

    def _value(self, traced: Any, of_node: Callable[[fx.Node], Any]) -> Any:
        if self.frame is None or not hasattr(traced, "is_python_constant"):
            return traced
        if traced.is_python_constant():
            return traced.as_python_constant()
        return fx.node.map_aggregate(traced.as_proxy(), lambda p: of_node(p.node) if isinstance(p, fx.Proxy) else p)

    def _fake(self, traced: Any) -> Any:
        if hasattr(traced, "to_metadata"):  # a TMA descriptor
            traced = traced.get_tensor()
        return self._value(traced, lambda node: node.meta["example_value"])

    def fake_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Comparing a dynamic size among them adds a guard."""
        return [self._fake(each) for each in self.args], {name: self._fake(each) for name, each in self.kwargs.items()}

    def _grid(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        grid = self.variable.grid
        if self.tracer.is_callable(grid):
            traced = {**dict(zip(self.tuner.arg_names, self.args, strict=False)), **self.kwargs}
            grid = self.tracer.call_grid(grid, {**meta, **traced}, self.frame)
        return tuple(map(hinted, self._fake(grid)))

    def real_arguments(self) -> tuple[list[Any], dict[str, Any]] | None:
        """What this launch will be given, with its grid, if that can be worked out without a side effect."""
        if self.frame is None or not self.frame.output.is_root_tracer():
            return None
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        try:
            for each in (*self.args, *self.kwargs.values()):
                self._fake(each)  # Dynamo adds an input to its graph only when it is first used
            with torch.no_grad(), torch.random.fork_rng(gpus):
                of_node = _replayed(self.frame.output.graph).__getitem__
            kwargs = {name: self._value(each, of_node) for name, each in self.kwargs.items()}
            return [self._value(each, of_node) for each in self.args], {**kwargs, "grid": self._grid, "warmup": False}
        except Exception:
            return None

    @property
    def may_run_eagerly(self) -> bool:
        return self.frame is not None and not (self.frame.one_graph or getattr(self.frame, "error_on_graph_break", 0))

    def run_eagerly(self, why: str) -> NoReturn:
        """Breaks the graph."""
        self.tracer.raise_unsupported(why)
        raise AssertionError


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import Dynamo at once. That takes seconds."""
    return torch._disable_dynamo(function)


def intercept(module: Any, config_for: Callable[[TracedCall], Any]) -> None:
    """From now on a traced launch gets only the config that `config_for` gives, unless that is None.

    `module` is torch's `triton_kernel_wrap`.
    """
    original = module.TritonHOPifier.call_triton_kernel

    @wraps(original)
    def call(tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any) -> Any:
        if (config := config_for(TracedCall(tracer, variable, args, kwargs, tx))) is not None:
            lone = triton.autotune([config], key=[])(variable.kernel.fn)
            source = {"kernel_source": variable.kernel_source} if hasattr(variable, "kernel_source") else {}
            variable = type(variable)(kernel=lone, kernel_idx=None, grid=variable.grid, **source)
        return original(tracer, variable, args, kwargs, tx)

    module.TritonHOPifier.call_triton_kernel = call
