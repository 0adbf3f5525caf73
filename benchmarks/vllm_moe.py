"""The real vLLM's Triton MoE back end, called as its serving path calls it: quantise the input, then apply."""

import json
import math
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
import vllm
from torch import Tensor
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name, get_default_config
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

from autotune.kernels.moe.layout import MoEArguments
from autotune.kernels.moe.problem import MoEProblem

VERSION = vllm.__version__


class VllmLayer:
    def __init__(self, problem: MoEProblem, weights: MoEArguments) -> None:
        self._problem = problem
        self._block = list(problem.block_shape) if problem.block_shape else None
        self._quant = moe.FUSED_MOE_UNQUANTIZED_CONFIG
        if problem.dtype == "fp8":
            self._quant = moe.fp8_w8a8_moe_quant_config(weights.w1_scale, weights.w2_scale, block_shape=self._block)
        layer = moe.FusedMoEConfig(
            num_experts=problem.experts,
            experts_per_token=problem.topk,
            hidden_dim=problem.hidden,
            intermediate_size=problem.intermediate,
            num_local_experts=problem.experts,
            num_logical_experts=problem.experts,
            activation=MoEActivation.SILU,
            device=weights.x.device,
            routing_method=moe.RoutingMethodType.Renormalize,
            moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=weights.x.dtype,
        )
        self._experts = TritonExperts(layer, self._quant)
        self._dtype = self._quant.config_name(weights.x.dtype)

    def default_config(self, tokens: int) -> Mapping[str, int]:
        p = self._problem
        return get_default_config(tokens, p.experts, p.intermediate, p.hidden, p.topk, self._dtype, self._block)

    def config_in(self, folder: Path, tokens: int) -> Mapping[str, int]:
        name = get_config_file_name(self._problem.experts, self._problem.intermediate, self._dtype, self._block)
        return json.loads((folder / name).read_text())[str(tokens)]

    def __call__(self, args: MoEArguments, config: Mapping[str, int] | None = None) -> Tensor:
        """With no config, vLLM uses what it would serve: its shipped file, or else its default."""
        p, x = self._problem, args.x
        shapes = self._experts.workspace_shapes(
            len(x), 2 * p.intermediate, p.hidden, p.topk, p.experts, p.experts, None, MoEActivation.SILU
        )
        first, second = (x.new_empty(math.prod(shape)) for shape in shapes[:2])
        out = torch.empty_like(x)
        rows, scale = moe_kernel_quantize_input(x, None, self._quant.quant_dtype, False, self._block)
        with fused_moe.override_config(dict(config)) if config else nullcontext():
            self._experts.apply(
                out, rows, args.w1, args.w2, args.topk_weights, args.topk_ids, MoEActivation.SILU,
                p.experts, None, scale, None, first, second, None, False,
            )  # fmt: skip
        return out
