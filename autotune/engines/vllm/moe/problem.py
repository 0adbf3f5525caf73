"""Reads one of vLLM's MoE layers as a problem of ours, or says why it cannot be one."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from autotune import device as devices
from autotune.engines.fallback import require_known, require_none
from autotune.engines.vllm.moe import layouts, rounding
from autotune.errors import InputError
from autotune.models.quantisers import ExpertFormat
from autotune.moe.activations import Activation
from autotune.moe.formats import FORMATS
from autotune.moe.operation import MOE
from autotune.moe.problem import MoEProblem
from autotune.moe.shape import MoELayer
from autotune.runtime.checks import HALVES

_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "gelu_tanh", "swiglustep", "situ")},
    "relu2_no_mul": "relu2",
    "swigluoai_uninterleave": "swigluoai",
}

# The fields of vLLM's `FusedMoEConfig` that we follow, or that concern only the code around the experts.
_KNOWN_FIELDS = """
    num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation device
    routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded intermediate_size_per_partition
    intermediate_size_per_partition_unpadded tp_shard_with_padding moe_backend max_num_tokens max_capture_size has_bias
    swiglu_limit swiglu_alpha swiglu_beta activation_situ_beta activation_situ_linear_beta has_hash_routing
    require_decomposed_backend require_routing_replay_capture shared_expert_prefix skip_final_all_reduce
    elastic_ep_max_dp_size qat_activation_key
"""


def _fp8(block_shape: Any, is_by_channel: bool, has_static_scales: bool) -> ExpertFormat:
    if block_shape:
        return ExpertFormat("fp8", block_shape=tuple(block_shape))
    return ExpertFormat("fp8", scales="channel" if is_by_channel else "tensor", static_scales=has_static_scales)


# vLLM's methods for fp8, by exact name, since a subclass may add a step that we would drop.
FP8_METHODS: dict[str, Callable[[Any], ExpertFormat]] = {
    "Fp8MoEMethod": lambda method: _fp8(
        method.moe_block_shape, False, method.quant_config.activation_scheme == "static"
    ),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: _fp8(
        method.weight_block_size, method.weight_quant.strategy == "channel", method.static_input_scales
    ),
    "ModelOptFp8MoEMethod": lambda method: _fp8(None, False, True),
    "Fp8PerTensorOnlineMoEMethod": lambda method: _fp8(None, False, False),
    "Fp8PerBlockOnlineMoEMethod": lambda method: _fp8(method.weight_block_size, False, False),
    "Fp8PtpcOnlineMoEMethod": lambda method: _fp8(None, True, False),
}


def backend_of(method: Any) -> str:
    """Returns vLLM's name for the back end that this method chose."""
    name = next((value.name for value in vars(method).values() if isinstance(value, Enum)), type(method).__name__)
    layout = layouts.LAYOUTS.get(type(method).__name__)
    return f"{name}_FP8" if name == "HUMMING" and layout and rounding.humming_rounds(layout.dtype) else name


def _activation(layer: Any, is_packed: bool) -> Activation:
    if is_packed and layouts.is_interleaved(layer):
        return Activation("swigluoai")
    name = _ACTIVATIONS.get(layer.activation.value)
    if name is None:
        raise InputError(f"its activation is {layer.activation.value}")
    is_oai = name == "swigluoai"
    is_usual = (layer.swiglu_beta or 0.0) == is_oai and (is_oai or layer.swiglu_alpha in (None, 1.0))
    require_none({"its gate is scaled or shifted in a way that we lack": not is_usual})
    given = (layer.activation_situ_beta, layer.activation_situ_linear_beta) if name == "situ" else ()
    constants = (layer.swiglu_alpha or 1.0,) if is_oai else tuple(filter(None, given))
    return Activation(name, layer.swiglu_limit or None, constants)


def _format(layer: Any, method: Any) -> ExpertFormat:
    name = type(method).__name__
    if name == "UnquantizedFusedMoEMethod":
        return ExpertFormat(HALVES[layer.in_dtype])
    if name in FP8_METHODS:
        return FP8_METHODS[name](method)
    if name in layouts.LAYOUTS:
        return layouts.format_of(layer, method)
    raise InputError(f"we lack the format of its weights ({name})")


def problem_of(layer: Any, method: Any) -> MoEProblem:
    """`layer` is vLLM's `FusedMoEConfig`, and `method` is what it chose to load and run the weights."""
    parallel = layer.moe_parallel_config
    require_none(
        {
            "it has LoRA adapters": layer.is_lora_enabled,
            f"it is {layer.in_dtype}": layer.in_dtype not in HALVES,
            "its tokens arrive by all-to-all": parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels,
        }
    )
    require_known(layer, _KNOWN_FIELDS)
    weights = _format(layer, method)
    is_packed = FORMATS[weights.dtype].is_packed
    share = MoELayer(
        experts=layer.num_local_experts,
        hidden=layer.hidden_dim,
        intermediate=layer.intermediate_size_per_partition,
        topk=layer.experts_per_token,
        global_experts=layer.num_experts if parallel.use_ep else None,
        bias=layer.has_bias,
        input_dtype=None if weights.dtype in HALVES.values() else HALVES[layer.in_dtype],
        activation_dtype=rounding.activation_dtype(weights.dtype, backend_of(method).startswith("HUMMING")),
        **vars(weights),
        **_activation(layer, is_packed).fields(),  # type: ignore[arg-type]
    )
    problem = MOE.problem_of(FORMATS[weights.dtype].on_shard(share) if is_packed else share)
    require_none({f"its hidden size of {layer.hidden_dim} would need padding": problem.hidden != layer.hidden_dim})
    if refusal := problem.refusal(devices.select()):
        raise InputError(refusal)
    return problem


def activation_fields(p: MoEProblem) -> dict[str, Any]:
    """Returns our activation as fields of vLLM's layer. Our inputs have gate and up rows apart."""
    ours = p.activation_function
    name = {"relu2": "RELU2_NO_MUL", "swigluoai": "SWIGLUOAI_UNINTERLEAVE"}.get(ours.name, ours.name.upper())
    spellings = {"swigluoai": ("swiglu_alpha",), "situ": ("activation_situ_beta", "activation_situ_linear_beta")}
    constants = dict(zip(spellings.get(ours.name, ()), ours.constants or (), strict=False))
    added_to_up = {"swiglu_beta": 1.0} if ours.name == "swigluoai" else {}
    return {"activation": MoEActivation[name], "swiglu_limit": ours.limit, **constants, **added_to_up}
