"""Our MoE kernel beside SGLang's Triton runner. Both use the weights as loaded, so each step can go to either."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_parallel

from autotune.engines.fallback import require_known, require_none, say_once
from autotune.engines.plugin import Plugin
from autotune.engines.sglang import settings
from autotune.engines.sglang.moe.activations import activation_of
from autotune.engines.steps import Part, Steps
from autotune.moe.op import fused_moe, problem_of_call
from autotune.runtime.warmup import warm_sizes

SAME_LAYOUT = ("TRITON",)
# The fields that we follow, or that concern only the code around the runner. Any other must be unset.
_KNOWN_SETTINGS = """
    num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k num_fused_shared_experts
    params_dtype routing_method_type runner_backend activation is_gated inplace routed_scaling_factor gemm1_alpha
    gemm1_clamp_limit swiglu_limit gate_up_interleaved layer silu_mul_keep_fp32
"""
_KNOWN_WEIGHTS = """
    w13_weight w2_weight b13 b2 use_fp8_w8a8 per_channel_quant w13_scale w2_scale a13_scale a2_scale block_shape
    w2_block_shape
"""


class RunnerStep(NamedTuple):
    runner: Any
    dispatched: Any  # the rows and their routing
    weights: Any


def _require_plain(step: RunnerStep, default: str) -> None:
    config, weights = step.runner.config, step.weights
    settings.require_any_bits()
    fuses_reduction = settings.is_known("exec") and get_exec().moe.enable_fused_moe_sum_all_reduce
    require_none(
        {
            f"its back end is {default}, which holds the weights its own way": default not in SAME_LAYOUT,
            "its tokens arrive by all-to-all": type(step.dispatched) is not StandardDispatchOutput,
            f"it is a {type(step.runner).__name__}": type(step.runner) is not MoeRunner,
            f"its weights are a {type(weights).__name__}": type(weights) is not TritonMoeQuantInfo,
            "it has LoRA adapters": step.runner.lora_enabled,
            "it leaves the sum to its caller": config.no_combine or fuses_reduction,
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
    require_known(config, _KNOWN_SETTINGS)
    require_known(weights, _KNOWN_WEIGHTS)


def _expert_map(step: RunnerStep) -> torch.Tensor | None:
    """SGLang's ids are local already. The map only tells our kernel how many experts are held elsewhere."""
    held = len(step.weights.w13_weight)
    everywhere = step.runner.config.num_experts or held
    if everywhere <= held:
        return None
    ids = torch.arange(everywhere, dtype=torch.int32, device=step.weights.w13_weight.device)
    return torch.where(ids < held, ids, -1)


def _new_result(x: torch.Tensor) -> torch.Tensor:
    """With --enable-symm-mem, the all-reduce after the layer is fast only from SGLang's own pool."""
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        return torch.empty_like(x)


class RunnerSteps(Steps[None, RunnerStep]):
    title = "An MoE layer"

    def parts(self, step: RunnerStep) -> Mapping[None, Part]:
        default = step.runner.runner_backend.value.upper()
        _require_plain(step, default)
        self._activation = activation_of(step.runner.config)
        self._expert_map = _expert_map(step)
        problem = problem_of_call(**self._arguments(step))
        return {None: Part(self.plugin.choice(problem, default), settings.most_tokens())}

    def _arguments(self, step: RunnerStep) -> dict[str, Any]:
        weights = step.weights
        router_weights, ids, _ = step.dispatched.topk_output
        return {
            "x": step.dispatched.hidden_states,
            "w1": weights.w13_weight,
            "w2": weights.w2_weight,
            "topk_weights": router_weights,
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
            "scale": step.runner.config.routed_scaling_factor,
        }

    def warm_up(self, key: None, step: RunnerStep, sizes: Sequence[int]) -> None:
        warm_sizes(fused_moe, sizes, self._arguments(step))

    def run(self, step: RunnerStep) -> Any:
        x = step.dispatched.hidden_states
        # A step may differ from the layer's first: adapters can come later, and rows can arrive quantised.
        is_plain = not step.runner.lora_enabled and step.dispatched.hidden_states_scale is None
        if not (is_plain and self.choices[None].is_ours(len(x))):
            return None
        out = x if step.runner.config.inplace else _new_result(x)
        return StandardCombineInput(hidden_states=fused_moe(**self._arguments(step), out=out))


_layers: WeakKeyDictionary[Any, RunnerSteps] = WeakKeyDictionary()


def _run(
    plugin: Plugin,
    theirs: Callable[..., Any],
    runner: Any,
    dispatch_output: Any,
    quant_info: Any,
    lora_info: Any = None,
) -> Any:
    if torch.compiler.is_compiling():
        say_once("A compiled MoE layer", "SGLang", "its graph would hold one choice for all sizes")
    elif len(getattr(dispatch_output, "hidden_states", [None])) > 0:  # An idle rank's step could not warm our kernel.
        if runner not in _layers:
            _layers[runner] = RunnerSteps(plugin)
        result = _layers[runner].serve(RunnerStep(runner, dispatch_output, quant_info))
        if result is not None:
            return result
    return theirs(runner, dispatch_output, quant_info, lora_info)


def install(plugin: Plugin) -> None:
    """SGLang applies its hooks once all plugins have given theirs."""
    HookRegistry.register(f"{MoeRunner.__module__}.{MoeRunner.__name__}.run", partial(_run, plugin), HookType.AROUND)
