"""Our MoE layer as one of vLLM's back ends. It keeps the weights as they were loaded, as Triton's back end does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from autotune.engines.declining import say_once
from autotune.moe.op import fused_moe
from autotune.runtime.checks import FP8, HALVES

_ACTIVATIONS = {
    MoEActivation.SILU: "silu",
    MoEActivation.GELU: "gelu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.RELU2_NO_MUL: "relu2",
}


def _obstacle(layer: Any, weight_key: Any) -> str | None:
    parallel = layer.moe_parallel_config
    found = {
        f"its activation is {layer.activation.value}": layer.activation not in _ACTIVATIONS,
        "its gate is clamped or scaled": any((layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)),
        "it has a bias": layer.has_bias,
        "it has LoRA adapters": layer.is_lora_enabled,
        f"it is {layer.in_dtype}": layer.in_dtype not in HALVES,
        "its weights are neither 16-bit nor fp8": weight_key is not None and weight_key.dtype not in FP8,
        "its tokens arrive by all-to-all": parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels,
    }
    return next((reason for reason, applies in found.items() if applies), None)


class Experts(TritonExperts):
    """What shows only once the weights are loaded, and is beyond us, goes to the parent class."""

    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        reason = _obstacle(moe_config, weight_key)
        if reason is None:
            reason = TritonExperts.is_supported_config(cls, moe_config, weight_key, activation_key, activation_format)[
                1
            ]
        if reason is not None:
            say_once("An MoE layer", "vLLM", reason)
        return reason is None, reason

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True  # we quantise in the launch that sorts

    def _is_ours(self, tokens: int) -> bool:
        is_plain = self.activation_config == ApplyMoEActivationConfig() and self.w1_bias is self.w2_bias is None
        if is_plain and not self._uses_post_gemm2_hook(tokens):
            return True
        say_once("An MoE layer", "vLLM", "it has a bias, a clamp, or a step before its sum")
        return False

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        return ((0,), (0,), (M, K)) if self._is_ours(M) else super().workspace_shapes(M, N, K, *others, **named)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> Any:
        if not self._is_ours(len(hidden_states)):
            return super().apply(
                output=output,
                hidden_states=hidden_states,
                w1=w1,
                w2=w2,
                topk_weights=topk_weights,
                topk_ids=topk_ids,
                activation=activation,
                global_num_experts=global_num_experts,
                expert_map=expert_map,
                a1q_scale=a1q_scale,
                a2_scale=a2_scale,
                workspace13=workspace13,
                workspace2=workspace2,
                expert_tokens_meta=expert_tokens_meta,
                apply_router_weight_on_input=apply_router_weight_on_input,
            )
        if apply_router_weight_on_input:  # vLLM has multiplied the rows by them already
            topk_weights = torch.ones_like(topk_weights)
        fused_moe(
            hidden_states,
            w1,
            w2,
            topk_weights,
            topk_ids,
            w1_scale=self.w1_scale,
            w2_scale=self.w2_scale,
            block_shape=self.block_shape,
            a1_scale=self.a1_scale,
            a2_scale=a2_scale,
            activation=_ACTIVATIONS[activation],
            expert_map=expert_map,
            out=output,
        )
        return None


class UnquantizedMethod(UnquantizedFusedMoEMethod):
    """For 16-bit weights, vLLM asks the platform for no back ends."""

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        if moe.moe_backend == "auto":
            supported, _ = Experts.is_supported_config(Experts, moe, None, None, moe.activation_format)
            if supported:
                self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, Experts
