"""Takes the place of an engine's RMS norm, and shares a launch with the projection that reads its result.

No family's code is known here. At its first small step, a norm watches which projection is given its result unchanged.
From then on it makes that product too, and the projection hands it out when it is called with those very rows.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.compat.cache import reading_the_usual_cache
from autotune.engines.fallback import falling_back
from autotune.engines.layers.calls import CallSteps
from autotune.engines.layers.projection import MOST, Ahead, Projection, is_of_text, is_same
from autotune.engines.steps import is_capturing
from autotune.norm import op
from autotune.norm.kernel import NormCall
from autotune.projection import op as linear
from autotune.projection.kernels.matrix import LinearCall, with_norm


class _Reader(NamedTuple):
    projection: Projection
    bias: Tensor | None

    def call(self, norm: NormCall) -> LinearCall:
        return with_norm(self.projection.call(norm.x, self.bias), norm)


def _stream_of(rows: Tensor) -> Any:
    return torch.cuda.current_stream(rows.device) if rows.is_cuda else None


class NormSteps(CallSteps):
    title = "A norm"
    operation = op
    function = op.rms_norm
    _reader: _Reader | None = None
    _has_watched = False

    def _meet(
        self, step: NormCall, normed: Tensor, copy: Tensor, stream: Any, reader: Projection, x: Tensor, bias: Any
    ) -> None:
        """Rows of zeros would not show that the model has scaled them in place."""
        if is_same(x, normed) and _stream_of(x) == stream and not is_capturing():
            Projection.watcher = None
            with falling_back("A norm within a projection", self.plugin.engine.title):
                if copy.any() and x.equal(copy):
                    found = _Reader(reader, bias)
                    with reading_the_usual_cache():
                        reader.steps.warm_up(None, found.call(step), reader.steps.choice.sizes_to_warm(MOST))
                    self._reader = found

    def run(self, step: NormCall) -> Sequence[Tensor] | None:
        tokens = len(step.x)
        if not self.choices[None].is_ours(tokens):
            return None
        if self._reader and self._reader.projection.steps.takes(tokens, "normed"):
            product, *results = linear.run(self._reader.call(step), None, None)
            self._reader.projection.ahead = Ahead(results[0], self._reader.bias, product)
            return results
        normed, *sums = op.run(step, None, None)
        if tokens <= MOST and not self._has_watched and not is_capturing():
            self._has_watched = True
            Projection.watcher = partial(self._meet, step, normed, normed.clone(), _stream_of(normed))
        return normed, *sums


class Norm:
    """Stands in for a norm's `forward`. The layer has `weight` and `variance_epsilon`."""

    def __init__(self, layer: Any, offset: float, steps: NormSteps, theirs: Callable[..., Any]) -> None:
        self._layer, self._offset, self._steps, self._theirs = layer, offset, steps, theirs

    def forward(self, x: Any, residual: Any = None, *others: Any, **named: Any) -> Any:
        is_plain = all(each is None for each in (*others, *named.values())) and not torch.compiler.is_compiling()
        if is_plain and x.ndim == 2 and len(x) > 0:
            layer = self._layer
            call = NormCall(x, layer.weight, residual, eps=layer.variance_epsilon, offset=self._offset)
            if results := self._steps.serve(call):
                return results[0] if residual is None else tuple(results)
        return self._theirs(x, residual, *others, **named)


def norms_of_rows(model: Any, text_config: Any, classes: Container[str]) -> Iterator[tuple[Any, str]]:
    """Yields the norms that a plan has, which are those of a token's whole row. Each comes with its "module:class"."""
    widths = text_config.hidden_size, getattr(text_config, "q_lora_rank", None)
    for name, layer in model.named_modules():
        kind = f"{type(layer).__module__}:{type(layer).__name__}"
        is_whole = getattr(layer, "has_weight", True) and getattr(layer, "variance_size_override", None) is None
        if kind in classes and is_of_text(name) and is_whole and len(layer.weight) in widths:
            yield layer, kind
