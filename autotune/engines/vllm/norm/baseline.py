"""vLLM's norm as its compiler makes it and as uncompiled models call it, and ours as that compiler calls it."""

from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from vllm.ir.ops import fused_add_rms_norm
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.graphs import INDUCTOR
from autotune.engines.vllm.graphs.running import run_for
from autotune.engines.vllm.norm import GATED_NORM
from autotune.engines.vllm.norm.gated import TRITON
from autotune.engines.vllm.norm.hook import NORM
from autotune.engines.vllm.norm.uncompiled import CUDA, FLASHINFER
from autotune.norm.kernel import NormCall
from autotune.norm.problem import FP8_GROUP, NormProblem
from autotune.runtime.checks import DTYPES
from autotune.target import Site

_WITH_RESIDUAL = fused_add_rms_norm.impls["native"].impl_fn


def candidates(p: NormProblem) -> Candidates:
    """Which of them a server has depends on its model, and on no flag."""
    compiled = lone_layer.only(INDUCTOR, DTYPES[p.dtype])
    uncompiled = [] if p.fp8 or lone_layer.here().type != "cuda" else [TRITON] if p.gated else [CUDA, FLASHINFER]
    names = [INDUCTOR, *uncompiled]
    return replace(compiled, flags=dict.fromkeys(names, ""), same_layout=names)


def _in_place(name: str) -> Any:
    """Returns the function that overwrites rows with their norm, and their residual with the sum."""
    return resolve_name("vllm._custom_ops:fused_add_rms_norm" if name == CUDA else "flashinfer.norm:fused_add_rmsnorm")


def _gated(args: NormCall, gate: Tensor) -> LoadedStep:
    norm, out = resolve_name(GATED_NORM.name), torch.empty_like(args.x)
    rows = args.x.flatten(1), gate.flatten(1), args.weight, out.flatten(1)
    return LoadedStep(args, lambda: (norm(*rows, args.eps, *out.shape[1:], True, args.gate_activation), out)[1:])


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: NormProblem

    @property
    def is_in_place(self) -> bool:
        return self.name in (CUDA, FLASHINFER)

    def _compiled(self, args: NormCall, other: Tensor) -> Any:
        weight, eps, is_gated, form = args.weight, args.eps, self.problem.gated, str(self.problem)

        def ours(x: Tensor, other: Tensor) -> Any:
            residual, gate = (None, other) if is_gated else (other, None)
            return NORM(*NormCall(x, weight, residual, None, gate, eps, fp8_scales=fp8_scales), 1, 1, form)

        def theirs(x: Tensor, other: Tensor) -> Any:
            if is_gated:
                return RMSNormGated.forward_static(x, other, weight, eps, x.dtype)
            return _WITH_RESIDUAL(x, other, weight, eps)

        fp8_scales = args.fp8_scales
        run_for(self.plugin, lone_layer.CAPACITY)
        return lone_layer.compiled(ours if self.is_ours else theirs, args.x, other)

    def load(self, args: NormCall, site: Site) -> LoadedStep:
        other: Any = args.gate if self.problem.gated else args.residual
        if self.name == TRITON:
            return _gated(args, other)
        if self.is_in_place:
            norm = _in_place(self.name)
            return LoadedStep(args, lambda: (norm(args.x, other, args.weight, args.eps), args.x, other)[1:])
        if self not in site.kept:
            site.kept[self] = self._compiled(args, other)

        def quantised() -> Any:
            normed, summed = site.kept[self](args.x, other)
            rows, scales = per_token_group_quant_fp8(normed, FP8_GROUP, column_major_scales=True, use_ue8m0=False)
            return rows, summed, scales.T

        is_apart = self.problem.fp8 and not self.is_ours
        return LoadedStep(args, quantised if is_apart else lambda: site.kept[self](args.x, other))
