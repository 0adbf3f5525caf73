"""Back ends: the ways to run one operation. Each is checked on the operation's inputs, against its reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from autotune.device import Device
from autotune.problem import Config, Problem
from autotune.runtime.calling import Result
from autotune.store.folders import shipped
from autotune.target import Case, Expected, Site, Target


@dataclass(frozen=True)
class Backend(ABC):
    """One kernel, ours or an engine's, set up for one problem.

    `launch` is all that it needs. One with configs also has a `space_file`, and takes the structures that its problem
    lists; one without is launched with an empty `Config()`. Members that `Target` has too mean the same there.
    """

    problem: Problem
    timed_kinds: Sequence[str] = ()  # the kinds of batch that it will be timed on
    is_foreign: ClassVar[bool] = True
    is_repeatable: ClassVar[bool] = False

    @property
    def space_file(self) -> Path | None:
        return None

    def refusal(self, device: Device) -> str | None:
        """Says why it cannot run this problem on this device, with the fix."""
        return None

    def load(self, args: Any, site: Site) -> Any:
        """Returns the operation's arguments as this kernel wants them. What it repacks belongs in `site.kept`."""
        return args

    def plain(self, loaded: Any) -> Any:
        """Returns the operation's own arguments behind what `load` gave, for the reference and the cost."""
        return loaded

    @abstractmethod
    def launch(self, loaded: Any, config: Config, device: Device) -> Tensor | Sequence[Tensor]: ...

    def allowed(self, expected: Expected) -> Expected:
        """Returns the reference's result with a wider tolerance, if it is not known where this kernel rounds."""
        return expected

    def numerics(self, config: Config) -> Hashable:
        """Says where it rounds, in the terms of the operation's reference, or None if only at the end."""
        return None

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        return True

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        return None


BackendMaker = Callable[[Any, Sequence[str]], Backend]  # from a problem, and the kinds of batch that will be timed


class OperationTarget(Target):
    """One of our operations on one back end. A subclass has the inputs, the reference and the cost."""

    compiles_slowly: ClassVar[bool] = False  # Before a comparison, several processes then compile its configs.

    @abstractmethod
    def _make_backend(self) -> Backend: ...

    @abstractmethod
    def on(self, backend: BackendMaker) -> OperationTarget:
        """Returns the same workload on another back end, for a comparison."""

    @cached_property
    def backend(self) -> Backend:
        return self._make_backend()

    @property
    def is_foreign(self) -> bool:  # type: ignore[override]
        return self.backend.is_foreign

    @property
    def is_repeatable(self) -> bool:  # type: ignore[override]
        return self.backend.is_repeatable

    @property
    def space_file(self) -> Path | None:
        return self.backend.space_file

    def refusal(self, device: Device) -> str | None:
        return self.backend.refusal(device)

    def unready(self, device: Device) -> str | None:
        if self.space_file is None:
            return f"{type(self.backend).__name__} has no configs, so there is nothing to tune. It can only be timed."
        return None

    def launch(self, inputs: Any, config: Config, device: Device) -> Any:
        return self.backend.launch(inputs, config, device)

    def numerics(self, config: Config) -> Any:
        return self.backend.numerics(config)

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        return self.backend.feasible(config, bucket, device)

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        return self.backend.trait(device)


@dataclass(frozen=True)
class OwnKernels(Backend):
    """The back end of an operation whose kernels take its arguments as they are."""

    results_of: ClassVar[Callable[[Any], Sequence[Result]]]  # from a call, which is a named tuple of arguments
    start: ClassVar[Callable[..., None]]  # takes the problem, a call, a config, the device and the results' tensors
    is_foreign: ClassVar[bool] = False
    is_repeatable: ClassVar[bool] = True

    @property
    def space_file(self) -> Path:
        return shipped("search_spaces") / f"{self.problem.op}.toml"

    def launch(self, loaded: Any, config: Config, device: Device) -> Sequence[Tensor]:
        results = [loaded[0].new_empty(shape, dtype=dtype) for shape, dtype in type(self).results_of(loaded)]
        type(self).start(self.problem, loaded, config, device, *results)
        return results


@dataclass(frozen=True)
class CallTarget(OperationTarget):
    """The target of such an operation. A subclass makes its calls, and works out what they should give."""

    problem: Any
    runs_on: BackendMaker | None = field(default=None, kw_only=True)
    own_kernels: ClassVar[type[OwnKernels]]
    has_even_draws: ClassVar[bool] = True

    @abstractmethod
    def call(self, case: Case, site: Site) -> Any: ...

    @abstractmethod
    def expected(self, call: Any) -> Sequence[Expected]: ...

    def _make_backend(self) -> Backend:
        return (self.runs_on or type(self).own_kernels)(self.problem, self.timed_kinds)

    def on(self, backend: BackendMaker) -> CallTarget:
        return replace(self, runs_on=backend)

    def inputs(self, case: Case, site: Site) -> Any:
        return self.backend.load(self.call(case, site), site)

    def reference(self, inputs: Any, config: Config) -> Sequence[Expected]:
        return [self.backend.allowed(each) for each in self.expected(self.backend.plain(inputs))]
