"""Our MoE kernel in vLLM."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.moe import rounding
from autotune.engines.vllm.needs import LOADED, REGISTRIES
from autotune.models.files import Model
from autotune.models.split import Split, SplitError
from autotune.moe.operation import MOE, MoE
from autotune.moe.shape import MoELayer
from autotune.planning.server import Server
from autotune.problem import Problem

_GROUPS = {"mxfp4": 32, "nvfp4": 16}
_MOE = "vllm.model_executor.layers.fused_moe"
_EXPERTS_NEED = (
    *REGISTRIES,
    Need(f"{_MOE}.routed_experts:RoutedExperts._get_quant_method", "prefix quant_config moe_config"),
    Need(
        f"{_MOE}.config:FusedMoEConfig",
        members="num_experts num_local_experts experts_per_token hidden_dim intermediate_size_per_partition in_dtype "
        "activation swiglu_limit swiglu_alpha swiglu_beta has_bias is_lora_enabled moe_backend max_num_tokens "
        "max_capture_size",
    ),
    Need(
        f"{_MOE}.experts.triton_moe:TritonExperts.apply",
        "output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map a1q_scale a2_scale "
        "workspace13 workspace2 expert_tokens_meta apply_router_weight_on_input",
    ),
    Need(
        f"{_MOE}.experts.triton_moe:TritonExperts",
        members="workspace_shapes expects_unquantized_inputs _uses_post_gemm2_hook w1_scale w1_bias block_shape",
    ),
    Need(
        f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.apply",
        "layer x topk_weights topk_ids shared_experts shared_experts_input",
    ),
    Need(
        f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase",
        members="maybe_roundup_sizes is_monolithic skip_forward_padding topk_indices_dtype get_fused_moe_quant_config",
    ),
    Need(
        f"{_MOE}.oracle.base:make_moe_kernel",
        "moe_quant_config moe_config experts_cls routing_tables prepare_finalize_kwargs experts_kwargs experts_log",
    ),
    Need(f"{_MOE}.modular_kernel:FusedMoEExpertsModular", members="moe_problem_size finalize_weight_and_reduce_impl"),
    Need("vllm.model_executor.utils:replace_parameter", "layer param_name new_tensor"),
    Need(f"{_MOE}.prepare_finalize.no_dp_ep:_quantize_input", "a1 quant_config defer_input_quant"),
)
_SUM_NEEDS = (
    LOADED,
    Need(f"{_MOE}.runner.moe_runner:MoERunner._maybe_apply_routed_scale_to_output", "shared_output fused_output"),
    Need(f"{_MOE}.runner.shared_experts:SharedExperts._determine_shared_experts_order", "hidden_states"),
    Need(f"{_MOE}.runner.shared_experts:SharedExpertsOrder", members="NO_OVERLAP"),
    Need(f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular"),
)
_JOIN_NEEDS = (
    *_SUM_NEEDS,
    Need(
        f"{_MOE}.runner.moe_runner:MoERunner._forward_impl",
        "hidden_states router_logits shared_experts_input input_ids",
    ),
)


def on_each_gpu(layer: MoELayer, model: Model | None, split: Split) -> list[MoELayer]:
    """Returns the distinct shares of a layer that vLLM gives its GPUs."""
    from autotune.moe import model as moe_model

    if split.ep > 1 and split.expert_tp > 1:
        raise SplitError("vLLM either slices every expert or gives each GPU whole ones, and never mixes the two")
    is_gpt_oss = layer.activation == "swigluoai" and layer.bias  # Only its loader gives each GPU whole groups.
    moe_model.require_whole_groups(layer, model, split, None if is_gpt_oss else _GROUPS.get(layer.dtype))
    return moe_model.on_each_gpu(layer, split)


def _asks_for(operation: MoE, layer: MoELayer, server: Server) -> Sequence[Problem]:
    layer = replace(layer, activation_dtype=rounding.activation_dtype(layer.dtype, runs_humming=True))
    return [operation.problem_of(share) for share in on_each_gpu(layer, server.model, server.split)]


INTEGRATION = Integration(
    operations=[MOE],
    asks_for=_asks_for,
    hooks=[
        Hook("its own MoE kernels", f"{__name__}.hook", _EXPERTS_NEED),
        Hook("its own sum with a shared expert", f"{__name__}.summing", _SUM_NEEDS),
        Hook("its own launches for a shared expert", f"{__name__}.joining", _JOIN_NEEDS),
    ],
    baseline=f"{__name__}.baseline",
    gathers_replicas=True,
)
