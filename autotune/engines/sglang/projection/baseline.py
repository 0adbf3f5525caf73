"""One of SGLang's linear layers, alone and behind its norm."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from torch import Tensor

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.sglang import lone_layer
from autotune.engines.sglang.norm.baseline import norm_with
from autotune.engines.sglang.projection.hook import projection_of
from autotune.projection import op
from autotune.projection.kernels.matrix import LinearCall
from autotune.projection.problem import LinearProblem
from autotune.runtime.checks import DTYPES
from autotune.target import Site


def _build(p: LinearProblem, call: LinearCall | None = None) -> Any:
    """Without a call, its weights are ones."""
    lone_layer.start()
    initialize_fp8_gemm_config()
    checkpoint = Fp8Config(True, "dynamic", weight_block_size=list(p.scale_block)) if p.is_fp8 else None
    with lone_layer.building(DTYPES[p.row_dtype]):
        layer = ReplicatedLinear(p.k, p.n, bias=False, quant_config=checkpoint, prefix="projection")
        for name, parameter in layer.named_parameters():
            given = call and (call.weight if name == "weight" else call.weight_scale)
            parameter.data.copy_(torch.ones(()) if given is None else given)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def candidates(p: LinearProblem) -> Candidates:
    return lone_layer.only(projection_of(_build(p)).default)


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: LinearProblem

    @property
    def is_in_place(self) -> bool:
        return not self.is_ours

    def load(self, args: LinearCall, site: Site) -> LoadedStep:
        if self.is_ours:
            return LoadedStep(args, lambda: op.run(args, None, None))
        if (key := (self, args.weight.data_ptr())) not in site.kept:
            site.kept[key] = _build(self.problem, args)
        layer = site.kept[key]
        if args.norm_weight is None:
            return LoadedStep(args, lambda: layer(args.x)[0])
        norm = norm_with(args.norm_weight, args.eps)

        def normed() -> list[Tensor]:
            rows, summed = norm(args.x, args.residual)
            return [layer(rows)[0], rows, summed]

        return LoadedStep(args, normed)
