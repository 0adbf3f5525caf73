"""Takes the place of the call in which one of an engine's linear layers multiplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from autotune.engines.fallback import falling_back
from autotune.engines.layers.calls import CallSteps
from autotune.engines.plugin import Plugin
from autotune.projection import op
from autotune.projection.kernels.matrix import LinearCall
from autotune.projection.problem import LinearProblem

CUBLAS = "CUBLAS"
MOST = LinearProblem.most_useful
_TOWERS = {"visual", "vision_tower", "vision_model", "audio_tower"}
# These expand a prompt's keys, only hold weights, or are part of a shared expert's activation.
_NOT_OURS = ("kv_b_proj", "conv1d", "shared_expert_gate")


def is_of_text(name: str) -> bool:
    """Tells whether the module of this name is part of the language model."""
    return _TOWERS.isdisjoint(name.split("."))


class ProjectionSteps(CallSteps):
    title = "A projection"
    operation = op
    function = op.any_linear

    def __init__(self, plugin: Plugin, sample: LinearCall, default: str) -> None:
        """Its choice is known before its first step, so that a layer at which ours wins nothing is not entered."""
        super().__init__(plugin, default, MOST)
        self.choice = plugin.choice(op.problem_of(sample), default)

    def takes(self, tokens: int, kind: str | None = None) -> bool:
        return tokens <= MOST and self.is_on and self.choice.is_ours(tokens, kind)


class Ahead(NamedTuple):
    """A product that the norm before a projection has made, in its own launch."""

    rows: Tensor
    bias: Tensor | None
    product: Tensor


def is_same(rows: Tensor, other: Tensor) -> bool:
    return (rows.data_ptr(), rows.shape, rows.stride()) == (other.data_ptr(), other.shape, other.stride())


class Projection(ABC):
    """One linear layer. It stands in for the function that `owner` has under `name`."""

    # A norm that looks for the projection after it is told here of each call.
    watcher: ClassVar[Callable[["Projection", Tensor, Tensor | None], None] | None] = None

    def __init__(self, layer: Any, owner: Any, name: str, default: str) -> None:
        self.layer, self.default = layer, default
        self._owner, self._name = owner, name
        self.theirs = getattr(owner, name)
        self.ahead: Ahead | None = None

    @abstractmethod
    def call(self, x: Any, bias: Tensor | None) -> LinearCall:
        """Reads the layer's tensors as they are now, since a reload may have replaced them."""

    @abstractmethod
    def in_their_place(self, *args: Any, **named: Any) -> Any: ...

    def describe(self, plugin: Plugin, dtype: torch.dtype) -> None:
        weight = self.call(None, None).weight
        sample = self.call(weight.new_empty(0, weight.shape[1], dtype=dtype), None)
        self.steps = ProjectionSteps(plugin, sample, self.default)

    def enter(self) -> None:
        setattr(self._owner, self._name, self.in_their_place)

    def traced(self, theirs: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the result that a compiler is to see."""
        return theirs

    def project(self, x: Any, bias: Tensor | None, theirs: Callable[[], Tensor]) -> Tensor:
        if not (isinstance(x, Tensor) and x.ndim == 2):  # The launch before it may have quantised the rows already.
            return theirs()
        if torch.compiler.is_compiling():
            return self.traced(theirs(), x, bias)
        if not 0 < len(x) <= MOST:
            return theirs()
        ahead, self.ahead = self.ahead, None
        if ahead and is_same(x, ahead.rows) and bias is ahead.bias:
            return ahead.product
        if Projection.watcher:
            Projection.watcher(self, x, bias)
        ours = self.steps.serve(self.call(x, bias))
        return theirs() if ours is None else ours[0]


def winning_projections(
    plugin: Plugin, model: Any, dtype: torch.dtype, projection_of: Callable[[Any], Projection | None]
) -> dict[Any, Projection]:
    """Returns, by layer, those at which ours wins any size. `projection_of` gives None for another kind of module."""
    found = {}
    for name, layer in model.named_modules():
        with falling_back(ProjectionSteps.title, plugin.engine.title):
            if is_of_text(name) and not name.endswith(_NOT_OURS) and (projection := projection_of(layer)):
                projection.describe(plugin, dtype)
                if projection.steps.choice.ever_wins(MOST):
                    found[layer] = projection
                else:
                    projection.steps.choice.announce(MOST)
    return found
