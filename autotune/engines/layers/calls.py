"""The life of a hook whose steps are the calls of one of our operations, as named tuples of its arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.runtime.warmup import warm_sizes


class CallSteps(Steps[None, Any]):
    operation: Any  # the module that has the operation's `problem_of` and `run`
    function: ClassVar[Callable[..., Any]]  # which takes a call's fields, and can be warmed up

    def __init__(self, plugin: Plugin, default: str, largest: int) -> None:
        super().__init__(plugin)
        self._default, self._largest = default, largest

    def parts(self, step: Any) -> Mapping[None, Part]:
        return {None: Part(self.plugin.choice(self.operation.problem_of(step), self._default), self._largest)}

    def warm_up(self, key: None, step: Any, sizes: Sequence[int]) -> None:
        warm_sizes(type(self).function, sizes, step._asdict())

    def run(self, step: Any) -> Sequence[Tensor] | None:
        return self.operation.run(step, None, None) if self.choices[None].is_ours(len(step[0])) else None
