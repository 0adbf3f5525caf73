"""SGLang's own norm with a residual, beside ours."""

from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.layernorm import RMSNorm
from torch import Tensor

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.sglang import lone_layer
from autotune.engines.sglang.norm.hook import DEFAULT
from autotune.norm import op
from autotune.norm.kernel import NormCall
from autotune.norm.problem import NormProblem
from autotune.target import Site


def candidates(p: NormProblem) -> Candidates:
    return lone_layer.only(DEFAULT)


def norm_with(weight: Tensor, eps: float) -> Any:
    with lone_layer.building(weight.dtype):
        layer = RMSNorm(len(weight), eps)
    layer.weight.data.copy_(weight)
    return layer


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: NormProblem

    @property
    def is_in_place(self) -> bool:
        return not self.is_ours

    def load(self, args: NormCall, site: Site) -> LoadedStep:
        if self.is_ours:
            return LoadedStep(args, lambda: op.run(args, None, None))
        if self not in site.kept:
            lone_layer.start()
            site.kept[self] = norm_with(args.weight, args.eps)
        return LoadedStep(args, lambda: site.kept[self](args.x, args.residual))
