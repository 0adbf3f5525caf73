"""Our MoE kernel beside vLLM's. Where both use the weights as they were loaded, each step can go to either."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import cache
from math import prod
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import _quantize_input
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from autotune import device as devices
from autotune.engines.choosing import Choice, Switch, takes_layer
from autotune.engines.declining import or_else_theirs, require_none, say_once
from autotune.engines.vllm.plugin import layers, packed
from autotune.errors import InputError
from autotune.moe.activations import Activation
from autotune.moe.formats import FORMATS
from autotune.moe.op import fused_moe
from autotune.moe.problem import MoEProblem
from autotune.runtime.checks import FP8, HALVES
from autotune.runtime.launching import Lending
from autotune.store.comparisons import OURS

ALTERNATING = ("TRITON", "VLLM_CUTLASS")  # the others rearrange the weights or their scales
_LAYER = "An MoE layer"
_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "gelu_tanh", "swiglustep", "situ")},
    "relu2_no_mul": "relu2",
    "swigluoai_uninterleave": "swigluoai",
}
_formats: list[tuple[Any, Any]] = []  # of the weights and the activations, in the layer that is being built


def note_formats(
    build: Callable[..., None], oracle: Any, moe_config: Any, weight_key: Any = None, activation_key: Any = None
) -> None:
    """Each kind of checkpoint has a method of its own, but all of them tell an oracle their formats."""
    _formats[:] = [(weight_key, activation_key)]
    build(oracle, moe_config, weight_key, activation_key)


def backend_of(method: Any) -> str:
    """vLLM's name for the back end that this method chose."""
    return next((value.name for value in vars(method).values() if isinstance(value, Enum)), type(method).__name__)


def _is_interleaved(layer: Any) -> bool:
    """Only gpt-oss has this activation, and vLLM's back ends for it know its constants by heart."""
    return bool(layer.activation.value == "swigluoai")


def _activation(layer: Any, is_packed: bool) -> Activation:
    if is_packed and _is_interleaved(layer):
        return Activation("swigluoai")
    if (name := _ACTIVATIONS.get(layer.activation.value)) is None:
        raise InputError(f"its activation is {layer.activation.value}")
    is_oai = name == "swigluoai"
    is_usual = (layer.swiglu_beta or 0.0) == is_oai and (is_oai or layer.swiglu_alpha in (None, 1.0))
    require_none({"its gate is scaled or shifted in a way that we lack": not is_usual})
    given = (layer.activation_situ_beta, layer.activation_situ_linear_beta) if name == "situ" else ()
    constants = (layer.swiglu_alpha or 1.0,) if is_oai else tuple(filter(None, given))
    return Activation(name, layer.swiglu_limit or None, constants)


def _format(layer: Any, method: Any) -> dict[str, Any]:
    if isinstance(method, UnquantizedFusedMoEMethod):
        return {"dtype": HALVES[layer.in_dtype]}
    if fields := packed.format_of(layer, method):
        whole = {**fields, "hidden": layer.hidden_dim}
        on_shard = FORMATS[fields["dtype"]].on_shard(whole, layer.intermediate_size_per_partition)
        return {**fields, **on_shard, "input_dtype": HALVES[layer.in_dtype]}
    weights, rows = _formats[0] if _formats else (None, None)
    if weights is None or rows is None or weights.dtype not in FP8 or weights.scale.dtype != torch.float32:
        raise InputError(f"we lack the format of its weights ({type(method).__name__})")
    block = tuple(weights.scale.group_shape)
    scales = {"block_shape": block} if min(block) > 0 else {"scales": "tensor" if max(block) < 0 else "channel"}
    return {"dtype": "fp8", "input_dtype": HALVES[layer.in_dtype], "static_scales": rows.scale.static, **scales}


def _problem(layer: Any, method: Any) -> MoEProblem:
    parallel = layer.moe_parallel_config
    require_none(
        {
            "it has LoRA adapters": layer.is_lora_enabled,
            f"it is {layer.in_dtype}": layer.in_dtype not in HALVES,
            "its tokens arrive by all-to-all": parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels,
        }
    )
    fields = {"intermediate": layer.intermediate_size_per_partition, **_format(layer, method)}
    problem = MoEProblem(
        experts=layer.num_local_experts,
        hidden=layer.hidden_dim,
        topk=layer.experts_per_token,
        global_experts=layer.num_experts if parallel.use_ep else None,
        bias=layer.has_bias,
        **fields,
        **_activation(layer, FORMATS[fields["dtype"]].is_packed).fields(),  # type: ignore[arg-type]
    )
    if refusal := problem.format.refusal(devices.select()):
        raise InputError(refusal)
    return problem


class Alternating:
    """Stands before one of vLLM's classes of experts, to which the steps go that are not ours."""

    choice: ClassVar[Choice]
    largest: ClassVar[int]
    scratch_bytes: ClassVar[int]
    expects_unquantized_inputs = True  # we quantise in the launch that sorts

    def _is_ours(self: Any, tokens: int) -> bool:
        if self._uses_post_gemm2_hook(tokens):
            say_once(_LAYER, "vLLM", "it has a step before its sum")
            return False
        return self.choice.is_ours(tokens)

    def workspace_shapes(self: Any, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        """vLLM sizes its workspace by the largest step, and then locks it. So that step speaks for the smaller ones."""
        theirs: Any = super()
        if not self._is_ours(M):
            first, second, result = theirs.workspace_shapes(M, N, K, *others, **named)
        else:
            tokens, result = self.choice.largest_of_theirs(M), (M, K)
            first, second = theirs.workspace_shapes(tokens, N, K, *others, **named)[:2] if tokens else [(0,), (0,)]
        return first, max(second, (self.scratch_bytes // 2,), key=prod), result  # it holds halves

    def apply(self: Any, **step: Any) -> Any:
        x = step["hidden_states"]
        was_ours = self._is_ours(len(x))
        if self.choice.is_cold:
            self.choice.warm(self.largest, fused_moe, self._arguments(step))
        if was_ours and not self._is_ours(len(x)):  # ours did not start, and vLLM's was given no workspace
            experts, rows, hidden = step["w1"].shape
            sizes = len(x), rows, hidden, step["topk_ids"].shape[1], step["global_num_experts"], experts
            shapes = self.workspace_shapes(*sizes, step["expert_tokens_meta"], step["activation"])[:2]
            step["workspace13"], step["workspace2"] = map(x.new_empty, shapes)
        if self._is_ours(len(x)):
            with Lending(step["workspace2"]):
                fused_moe(**self._arguments(step), out=step["output"])
            return None
        if not isinstance(self, TritonExperts):  # which quantises them itself
            step["hidden_states"], step["a1q_scale"] = _quantize_input(x, self.quant_config, False)
        return super().apply(**step)  # type: ignore[misc]

    def _arguments(self: Any, step: dict[str, Any]) -> dict[str, Any]:
        shares = step["topk_weights"]
        return {
            "x": step["hidden_states"],
            **{name: step[name] for name in ("w1", "w2", "topk_ids", "a2_scale", "expert_map")},
            **{name: getattr(self, name) for name in ("w1_scale", "w2_scale", "a1_scale", "w1_bias", "w2_bias")},
            # With this flag, vLLM has multiplied the rows by them already.
            "topk_weights": torch.ones_like(shares) if step["apply_router_weight_on_input"] else shares,
            "block_shape": self.block_shape,
            "activation": self.choice.problem.activation_function,
        }


@cache
def _beside(theirs: type, choice: Choice, largest: int, scratch_bytes: int) -> type:
    members = {"choice": choice, "largest": largest, "scratch_bytes": scratch_bytes}
    return type(f"Autotuned{theirs.__name__}", (Alternating, theirs), members)


def choose_method(
    build: Callable[..., Any], switch: Switch, layer: Any, prefix: str, quant_config: Any, moe_config: Any
) -> Any:
    """vLLM's own method for the layer, with our kernel in it if that is to serve any step."""
    is_forced = "moe" in switch.forced or moe_config.moe_backend == OURS
    if moe_config.moe_backend == OURS:
        moe_config.moe_backend = "auto"
    untouched = dict(vars(moe_config))
    _formats.clear()
    method = build(layer, prefix, quant_config, moe_config)
    if not (is_forced or switch.is_measured):
        return method
    with or_else_theirs(_LAYER, "vLLM"):
        require_none({layers.NAMED: moe_config.moe_backend != "auto"})
        problem, default = _problem(moe_config, method), backend_of(method)
        choice = layers.choice(problem, default, is_forced)
        largest = moe_config.max_num_tokens * moe_config.moe_parallel_config.dp_size

        def beside(theirs: type, choice: Choice) -> type:
            return _beside(theirs, choice, largest, layers.graph_scratch_bytes(choice, moe_config))

        if problem.format.is_packed:
            if takes_layer([(choice, largest)]):
                choice = layers.choice(problem, default, True)
                scratch_bytes = layers.graph_scratch_bytes(choice, moe_config)
                packed.take(method, choice, largest, _is_interleaved(moe_config), scratch_bytes)
                layers.compile_apart()
        elif default in ALTERNATING:
            choice.announce(largest)
            if choice.ever_wins(largest):
                method.experts_cls = beside(method.experts_cls, choice)
        elif takes_layer([(choice, largest)]):
            theirs = dict(vars(moe_config))
            try:
                vars(moe_config).update(untouched, moe_backend="triton")
                ours = build(layer, prefix, quant_config, moe_config)
                ours.experts_cls = beside(ours.experts_cls, layers.choice(problem, default, True))
            except Exception:
                vars(moe_config).update(theirs)
                raise
            layers.compile_apart()
            return ours
    return method
