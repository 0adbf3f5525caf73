"""Runs our kernels from within a compiled graph, which has no kernel of vLLM's to turn to."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.engines import status
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.problem import LARGEST_BUCKET, Problem
from autotune.runtime.calling import Result, schema_of
from autotune.runtime.warmup import warm_sizes

_LIBRARY = torch.library.Library("autotune", "FRAGMENT")
_sizes_served = defaultdict[Problem, set[int]](set)


class _Server:
    """What an op needs to know of this process, and its arguments cannot carry."""

    plugin: ClassVar[Plugin]
    largest: ClassVar[int]  # the most tokens of a step


def run_for(plugin: Plugin, largest: int) -> None:
    """Names the plugin whose graphs this process runs."""
    _Server.plugin, _Server.largest = plugin, largest


@dataclass(frozen=True, eq=False)
class Kernel:
    """One of our operations. A call of it is a named tuple, whose fields are arguments of `function`."""

    function: Callable[..., Any]
    run: Callable[[Any, None, None], Sequence[Tensor]]
    problem_of: Callable[[Any], Problem]
    results_of: Callable[[Any], Sequence[Result]]
    plainly: Callable[[Any], Sequence[Tensor]]  # the same in PyTorch


@cache
def _say(problem: Problem, first: int, last: int) -> None:
    if problem.most_useful < LARGEST_BUCKET:  # Its hook has said so already.
        return
    account = f"{problem.in_words()} runs on our kernel at {first} to {last} tokens."
    _sizes_served[problem].update(range(first, last + 1))  # Ranges overlap where some of a shape's norms quantise.
    has_all = len(_sizes_served[problem]) >= _Server.largest
    status.report(problem, status.LayerStatus("ours" if has_all else "shared", account))


class _GraphSteps(Steps[None, Any]):
    """The pass has decided already, so this only warms up, runs, and says if that fails."""

    title = "A compiled layer"

    def __init__(self, kernel: Kernel, first: int, last: int) -> None:
        super().__init__(_Server.plugin)
        self._kernel, self._first, self._last = kernel, first, last

    def parts(self, step: Any) -> Mapping[None, Part]:
        choice = self.plugin.own_choice(problem := self._kernel.problem_of(step))
        _say(problem, self._first, self._last)
        return {None: Part(choice, self._last)}

    def warm_up(self, key: None, step: Any, sizes: Sequence[int]) -> None:
        warm_sizes(self._kernel.function, {max(size, self._first) for size in sizes}, step._asdict())

    def run(self, step: Any) -> Sequence[Tensor]:
        return self._kernel.run(step, None, None)

    def results(self, call: Any) -> list[Tensor]:
        """Should ours fail, PyTorch keeps the server right."""
        if (results := self.serve(call)) is not None:
            return list(results)
        described = zip(self._kernel.plainly(call), self._kernel.results_of(call), strict=False)
        return [each.to(dtype).contiguous() for each, (_, dtype) in described]


@cache
def steps_of(kernel: Kernel, first: int, last: int, form: Hashable) -> _GraphSteps:
    """Calls of one `form` share their compiled kernels."""
    return _GraphSteps(kernel, first, last)


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Makes an op that costs less host time than a `custom_op` does."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autotune::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.autotune, name).default


def define_kernel(name: str, call_type: Any, kernel: Kernel) -> Any:
    """Makes an op that takes a call's fields, and then the first and the last size of its range and its form."""

    def run(*values: Any) -> list[Tensor]:
        return steps_of(kernel, *values[-3:]).results(call_type(*values[:-3]))

    def fake(*values: Any) -> list[Tensor]:
        return [values[0].new_empty(shape, dtype=dtype) for shape, dtype in kernel.results_of(call_type(*values[:-3]))]

    return define(name, schema_of(call_type, first=int, last=int, form=str), run, fake)


def form_of(call: Any) -> str:
    """Describes a call of fake tensors by all but its number of tokens."""

    def described(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return [size for size in (*value.shape, *value.stride()) if isinstance(size, int)], value.dtype

    return str([described(each) for each in call])
