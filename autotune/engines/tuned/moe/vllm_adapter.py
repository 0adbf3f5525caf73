"""vLLM's Triton MoE back end, called as its serving path calls it: quantise the input, then apply."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts, TritonWNA16Experts
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_default_config,
    get_moe_configs,
    try_get_optimal_moe_config,
)
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from autotune.engines.tuned.moe.problem import EngineProblem
from autotune.engines.tuned.moe.vllm import VllmConfig
from autotune.engines.vllm.moe.problem import activation_fields
from autotune.moe.arguments import MoEArguments
from autotune.problem import Config

FILES = "*.json"  # those that it reads, within the folder that its variable names
HIDDEN_BY_EXPORT = None  # it still falls back on its own files
forget_files = get_moe_configs.cache_clear
has_power_of_two_scales = is_deep_gemm_e8m0_used


def default_config(p: EngineProblem, tokens: int) -> Config:
    entry = get_default_config(tokens, p.experts, p.intermediate, p.hidden, p.topk, p.dtype_name, p.engine_block)
    return VllmConfig.from_entries(entry)


def served_configs(p: EngineProblem, buckets: Sequence[int]) -> dict[int, Config]:
    table = get_moe_configs(p.experts, p.intermediate, p.dtype_name, *(p.engine_block or (0, 0))) or {}
    return {
        tokens: VllmConfig.from_entries(
            try_get_optimal_moe_config(*p.weight_shapes, p.topk, p.dtype_name, tokens, p.engine_block)
        )
        for tokens in {*buckets, *table}
    }


def _quantisation(p: EngineProblem, args: MoEArguments) -> moe.FusedMoEQuantConfig:
    biases = {"w1_bias": args.w1_bias, "w2_bias": args.w2_bias}
    if p.dtype_name is None:
        return moe.biased_moe_quant_config(**biases) if p.bias else moe.FUSED_MOE_UNQUANTIZED_CONFIG
    options = {}
    if p.format.quantises_rows:
        by_channel = p.scales == "channel"
        options = {
            "a1_scale": args.a1_scale,
            "a2_scale": args.a2_scale,
            "per_act_token_quant": by_channel and not p.static_scales,
            "per_out_ch_quant": by_channel,
        }
    make = getattr(moe, f"{p.dtype_name}_moe_quant_config")
    return make(args.w1_scale, args.w2_scale, block_shape=p.engine_block, **biases, **options)


class Layer:
    def __init__(self, p: EngineProblem, sample: MoEArguments) -> None:
        self._problem, self._quant = p, _quantisation(p, sample)
        layer = moe.FusedMoEConfig(
            num_experts=p.routed_experts,
            experts_per_token=p.topk,
            hidden_dim=p.hidden,
            intermediate_size=p.intermediate,
            num_local_experts=p.experts,
            num_logical_experts=p.routed_experts,
            device=sample.x.device,
            routing_method=moe.RoutingMethodType.Renormalize,
            moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=sample.x.dtype,
            has_bias=p.bias,
            **activation_fields(p),
        )
        self._activation = layer.activation
        self.experts = (TritonWNA16Experts if p.group_size else TritonExperts)(layer, self._quant)

    def __call__(self, args: MoEArguments, config: Any = None) -> Tensor:
        """With no config, it runs as vLLM would serve it."""
        p, x, quant = self._problem, args.x, self._quant
        shapes = self.experts.workspace_shapes(
            len(x), args.w1.shape[1], p.hidden, p.topk, p.routed_experts, p.experts, None, self._activation
        )
        first, second = (x.new_empty(math.prod(shape)) for shape in shapes[:2])
        out = torch.empty_like(x)
        rows, scale = moe_kernel_quantize_input(
            x, args.a1_scale, quant.quant_dtype, quant.per_act_token_quant, quant.block_shape
        )
        override = fused_moe.override_config(config.to_entries()[0] if config else None)
        override.__enter__()
        try:  # not `with`: after an exception, vLLM would leave the override in place
            self.experts.apply(
                output=out,
                hidden_states=rows,
                w1=args.w1,
                w2=args.w2,
                topk_weights=args.topk_weights,
                topk_ids=args.topk_ids,
                activation=self._activation,
                global_num_experts=p.routed_experts,
                expert_map=args.expert_map,
                a1q_scale=scale,
                a2_scale=args.a2_scale,
                workspace13=first,
                workspace2=second,
                expert_tokens_meta=None,
                apply_router_weight_on_input=False,
            )
        finally:
            override.__exit__(None, None, None)
        return out
