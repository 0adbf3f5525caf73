"""Our kernel for MLA's two absorbed products, which vLLM makes with `torch.bmm` in the midst of its attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.forward_context import get_forward_context

from autotune.engines.layers.projection import CUBLAS, ProjectionSteps
from autotune.engines.plugin import Plugin
from autotune.projection import op
from autotune.projection.kernels.matrix import LinearCall
from autotune.projection.problem import LinearProblem

_MATRICES = ("W_UK_T", "W_UV")  # each [heads, inputs, outputs]


class _IntoOut(ProjectionSteps):
    out: Tensor | None = None

    def run(self, step: LinearCall) -> Sequence[Tensor] | None:
        return op.run(step, None, self.out) if self.choice.is_ours(len(step.x)) else None


class Absorbed(TorchFunctionMode):
    def __init__(self, plugin: Plugin, layer: Any) -> None:
        super().__init__()
        self._layer, self._theirs = layer, layer.forward_impl
        self.steps = {}
        for name in _MATRICES:
            matrix = getattr(layer, name)
            self.steps[name] = _IntoOut(plugin, LinearCall(matrix.new_empty(0, *matrix.shape[:2]), matrix.mT), CUBLAS)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.bmm and (out := (kwargs or {}).get("out")) is not None and out.transpose(0, 1).is_contiguous():
            for name, steps in self.steps.items():
                if args[1] is getattr(self._layer, name):
                    steps.out = out.transpose(0, 1)
                    is_done = steps.serve(LinearCall(args[0].transpose(0, 1), args[1].mT)) is not None
                    steps.out = None
                    if is_done:
                        return out
        return func(*args, **(kwargs or {}))

    def forward_impl(self, q: Tensor, *args: Any, **named: Any) -> Any:
        """Between piecewise graphs the host sets the pace, and this would cost it time."""
        if len(q) > LinearProblem.most_useful or get_forward_context().cudagraph_runtime_mode.name == "PIECEWISE":
            return self._theirs(q, *args, **named)
        with self:
            return self._theirs(q, *args, **named)
