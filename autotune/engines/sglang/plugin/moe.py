"""Our MoE kernel beside SGLang's Triton runner. Both use the weights as loaded, so each step can go to either."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_context, get_exec, get_schedule

from autotune import device as devices
from autotune.engines.choosing import Switch, choice_for
from autotune.engines.declining import or_else_theirs, require_none
from autotune.engines.sglang.engine import SGLANG
from autotune.moe.activations import Activation
from autotune.moe.op import fused_moe, problem_of_call

ALTERNATING = ("TRITON",)
_USUAL_STEP = 8192


def _activation(config: Any) -> Activation:
    """SGLang tells most kinds by the constants that a layer has."""
    name, factor, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    require_none({f"its activation is {name}": config.is_gated == (name == "relu2") or config.gemm1_beta is not None})
    if name == "situ":
        return Activation(name, constants=tuple(filter(None, (factor, limit))))
    if factor is not None:
        require_none({"its gate and up rows are interleaved": config.gate_up_interleaved})
        return Activation("swigluoai", limit, (factor,))
    return Activation(name, config.swiglu_limit) if limit is None else Activation("swiglustep", limit)


def _largest_step() -> int:
    is_known = get_context().is_config_namespace_published("schedule")
    return max(_USUAL_STEP, get_schedule().chunked_prefill_size or 0) if is_known else _USUAL_STEP


class Steps:
    """One layer's. It is made at the layer's first step, and raises if that is beyond us."""

    def __init__(self, runner: Any, step: Any, weights: Any, is_forced: bool) -> None:
        config, default = runner.config, runner.runner_backend.value.upper()
        is_deterministic = (
            get_context().is_config_namespace_published("exec")
            and get_exec().deterministic.enable_deterministic_inference
        )
        require_none(
            {
                f"its back end is {default}, which holds the weights its own way": default not in ALTERNATING,
                "its tokens arrive by all-to-all": not isinstance(step, StandardDispatchOutput),
                "it has LoRA adapters": runner.lora_enabled,
                "with our kernel a token's bits may depend on its batch, and that is ruled out": is_deterministic,
                "it leaves the sum to its caller": config.no_combine or _fuses_sum_and_reduction(),
                "its router's weights go on the input": config.apply_router_weight_on_input,
            }
        )
        is_integer = weights.use_int8_w8a8 or weights.use_int8_w8a16 or weights.use_int4_w4a16
        require_none(
            {
                "its weights are neither 16-bit nor fp8": is_integer or weights.use_mxfp8,
                "its gate and up rows are interleaved": weights.fuse_swiglu_interleaved,
                "its GEMMs have unlike blocks of scales": weights.w2_block_shape not in (None, weights.block_shape),
            }
        )
        self._config, self._activation, held = config, _activation(config), len(weights.w13_weight)
        self._expert_map = None
        if (config.num_experts or held) > held:  # its ids are local already, and the map tells how many are elsewhere
            ids = torch.arange(config.num_experts, dtype=torch.int32, device=weights.w13_weight.device)
            self._expert_map = torch.where(ids < held, ids, -1)
        problem = problem_of_call(**self.arguments(step, weights))
        self.choice = choice_for(SGLANG, problem, devices.select(), default, is_forced)
        self.choice.announce(_largest_step())

    def arguments(self, step: Any, weights: Any) -> dict[str, Any]:
        shares, ids, _ = step.topk_output
        factor = self._config.routed_scaling_factor
        return {
            "x": step.hidden_states,
            "w1": weights.w13_weight,
            "w2": weights.w2_weight,
            "topk_weights": shares if factor in (None, 1.0) else shares * factor,
            "topk_ids": ids,
            "w1_scale": weights.w13_scale,
            "w2_scale": weights.w2_scale,
            "a1_scale": weights.a13_scale,
            "a2_scale": weights.a2_scale,
            "w1_bias": weights.b13,
            "w2_bias": weights.b2,
            "block_shape": weights.block_shape,
            "activation": self._activation,
            "expert_map": self._expert_map,
        }


def _fuses_sum_and_reduction() -> bool:
    return get_context().is_config_namespace_published("exec") and get_exec().moe.enable_fused_moe_sum_all_reduce


_layers: WeakKeyDictionary[Any, Steps | None] = WeakKeyDictionary()


def _run(
    is_forced: bool,
    theirs: Callable[..., Any],
    runner: Any,
    dispatch_output: Any,
    quant_info: Any,
    lora_info: Any = None,
) -> Any:
    step = dispatch_output
    if torch.compiler.is_compiling():  # the graph would hold one choice for all sizes
        return theirs(runner, step, quant_info, lora_info)
    if runner not in _layers:
        _layers[runner] = None
        with or_else_theirs("An MoE layer", SGLANG.title):
            _layers[runner] = Steps(runner, step, quant_info, is_forced)
    if (steps := _layers[runner]) is not None and len(x := step.hidden_states):
        if steps.choice.is_cold:
            steps.choice.warm(_largest_step(), fused_moe, steps.arguments(step, quant_info))
        if steps.choice.is_ours(len(x)):
            out = x if runner.config.inplace else None
            return StandardCombineInput(hidden_states=fused_moe(**steps.arguments(step, quant_info), out=out))
    return theirs(runner, step, quant_info, lora_info)


@cache
def install(switch: Switch) -> None:
    """SGLang applies its hooks once all plugins have given theirs."""
    target = f"{MoeRunner.__module__}.{MoeRunner.__name__}.run"
    HookRegistry.register(target, partial(_run, "moe" in switch.forced), HookType.AROUND)
