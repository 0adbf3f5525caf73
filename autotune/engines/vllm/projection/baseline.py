"""One of vLLM's linear layers, alone and behind its compiled norm."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.ir.ops import fused_add_rms_norm
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.layers.projection import CUBLAS
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.checkpoints import fp8_checkpoint
from autotune.engines.vllm.projection.layers import projection_of
from autotune.projection import op
from autotune.projection.kernels.matrix import LinearCall
from autotune.projection.problem import LinearProblem
from autotune.runtime.checks import DTYPES
from autotune.target import Site

_NORM = fused_add_rms_norm.impls["native"].impl_fn


@cache
def _settings(dtype: str) -> Any:
    return lone_layer.start(DTYPES[dtype], compilation_config={"custom_ops": ["none", "+quant_fp8"]})


def _build(p: LinearProblem, call: LinearCall | None = None) -> Any:
    """Without a call, its weights are ones. It quantises its rows with vLLM's own kernel, in one launch."""
    with lone_layer.building(_settings(p.row_dtype)):
        if p.float32_out:
            layer = GateLinear(p.k, p.n, out_dtype=torch.float32, return_bias=False)
        else:
            checkpoint = fp8_checkpoint(p.block_shape, p.scales, False) if p.is_fp8 else None
            layer = ReplicatedLinear(p.k, p.n, False, quant_config=checkpoint, prefix="projection", return_bias=False)
        for name, parameter in layer.named_parameters():
            given = call and (call.weight if name == "weight" else call.weight_scale)
            parameter.data.copy_(torch.ones(()) if given is None else given.view(parameter.shape))
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def candidates(p: LinearProblem) -> Candidates:
    return lone_layer.only(CUBLAS if p.heads else projection_of(_build(p)).default, DTYPES[p.row_dtype])


@cache
def _compiled_norm(width: int, dtype: torch.dtype) -> Any:
    """Returns the norm of rows with a residual, and the weight that it reads."""
    weight = torch.ones(width, dtype=dtype, device=lone_layer.here())
    rows = weight.new_ones(2, 1, width)
    return lone_layer.compiled(lambda x, residual: _NORM(x, residual, weight, 1e-6), *rows), weight


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: LinearProblem

    def _layer(self, call: LinearCall, site: Site) -> Any:
        if (key := (self, call.weight.data_ptr())) not in site.kept:
            site.kept[key] = layer = _build(self.problem, call)
            if self.name.upper().startswith("FLASHINFER"):
                lone_layer.autotune_flashinfer(lambda: layer(call.x), len(call.x))
        return site.kept[key]

    def _theirs(self, call: LinearCall, site: Site) -> list[Tensor]:
        x = call.x
        if self.problem.heads:
            out = x.new_empty(*x.shape[:2], self.problem.n)
            torch.bmm(x.transpose(0, 1), call.weight.mT, out=out.transpose(0, 1))
            return [out]
        if call.norm_weight is None:
            return [self._layer(call, site)(x)]
        normed, summed = _compiled_norm(self.problem.k, x.dtype)[0](x, call.residual)
        return [self._layer(call, site)(normed), normed, summed]

    def load(self, args: LinearCall, site: Site) -> LoadedStep:
        if self.is_ours:
            return LoadedStep(args, lambda: op.run(args, None, None))
        if not self.problem.heads:
            self._layer(args, site)
        if args.norm_weight is not None:
            _compiled_norm(self.problem.k, args.x.dtype)[1].copy_(args.norm_weight)
        return LoadedStep(args, lambda: self._theirs(args, site))
