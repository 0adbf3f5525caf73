"""vLLM's Triton MoE back end, called as its serving path calls it: quantise the input, then apply."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # vLLM logs to stdout, which is our result's

import torch
from torch import Tensor
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts, TritonWNA16Experts
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_default_config,
    get_moe_configs,
    try_get_optimal_moe_config,
)
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from autotune.engines.config import VllmConfig, from_entries, to_entries
from autotune.engines.problem import EngineProblem
from autotune.kernels.moe.layout import MoEArguments
from autotune.problem import Config

HIDDEN_BY_EXPORT = None  # it still falls back on its own files
forget_files = get_moe_configs.cache_clear
has_power_of_two_scales = is_deep_gemm_e8m0_used


def default_config(p: EngineProblem, tokens: int) -> Config:
    entry = get_default_config(tokens, p.experts, p.intermediate, p.hidden, p.topk, p.dtype_name, p.engine_block)
    return from_entries(VllmConfig, entry)


def served_configs(p: EngineProblem, buckets: Sequence[int]) -> dict[int, Config]:
    table = get_moe_configs(p.experts, p.intermediate, p.dtype_name, *(p.engine_block or (0, 0))) or {}
    return {
        tokens: from_entries(
            VllmConfig, try_get_optimal_moe_config(*p.weight_shapes, p.topk, p.dtype_name, tokens, p.engine_block)
        )
        for tokens in {*buckets, *table}
    }


def _quantisation(p: EngineProblem, args: MoEArguments) -> moe.FusedMoEQuantConfig:
    if p.dtype == "fp8":
        by_channel = p.scales == "channel"
        return moe.fp8_w8a8_moe_quant_config(
            args.w1_scale, args.w2_scale, args.a1_scale, args.a2_scale, block_shape=p.engine_block,
            per_act_token_quant=by_channel and not p.static_scales, per_out_ch_quant=by_channel,
        )  # fmt: skip
    if p.dtype_name:
        make = moe.int4_w4a16_moe_quant_config if p.dtype == "int4_w4a16" else moe.int8_w8a16_moe_quant_config
        return make(args.w1_scale, args.w2_scale, block_shape=p.engine_block)
    return moe.FUSED_MOE_UNQUANTIZED_CONFIG


class Layer:
    def __init__(self, p: EngineProblem, sample: MoEArguments) -> None:
        self._problem, self._quant = p, _quantisation(p, sample)
        self._activation = MoEActivation["RELU2_NO_MUL" if p.ungated else sample.activation.upper()]
        layer = moe.FusedMoEConfig(
            num_experts=p.routed_experts,
            experts_per_token=p.topk,
            hidden_dim=p.hidden,
            intermediate_size=p.intermediate,
            num_local_experts=p.experts,
            num_logical_experts=p.routed_experts,
            activation=self._activation,
            device=sample.x.device,
            routing_method=moe.RoutingMethodType.Renormalize,
            moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=sample.x.dtype,
        )
        self.experts = (TritonWNA16Experts if p.group_size else TritonExperts)(layer, self._quant)

    def __call__(self, args: MoEArguments, config: Config | None = None) -> Tensor:
        """With no config, as vLLM would serve it."""
        p, x, quant = self._problem, args.x, self._quant
        shapes = self.experts.workspace_shapes(
            len(x), args.w1.shape[1], p.hidden, p.topk, p.routed_experts, p.experts, None, self._activation
        )
        first, second = (x.new_empty(math.prod(shape)) for shape in shapes[:2])
        out = torch.empty_like(x)
        rows, scale = moe_kernel_quantize_input(
            x, args.a1_scale, quant.quant_dtype, quant.per_act_token_quant, quant.block_shape
        )
        override = fused_moe.override_config(to_entries(config)[0] if config else None)
        override.__enter__()
        try:  # not `with`: after an exception, vLLM would leave the override in place
            self.experts.apply(
                out, rows, args.w1, args.w2, args.topk_weights, args.topk_ids, self._activation,
                p.routed_experts, args.expert_map, scale, args.a2_scale, first, second, None, False,
            )  # fmt: skip
        finally:
            override.__exit__(None, None, None)
        return out
