"""What the plugin needs of vLLM and of the machine."""

import os

from autotune.engines.choosing import ON
from autotune.engines.interfaces import Need, first_changed

_MOE = "vllm.model_executor.layers.fused_moe"
_LAYERS = "vllm.model_executor.layers.attention"
_BACKENDS = "vllm.v1.attention.backends"
_STEP = "layer query key value kv_cache attn_metadata output output_scale output_block_scale"
_BATCH = "num_actual_tokens max_query_len max_seq_len query_start_loc seq_lens block_table causal"
NEEDS = (
    Need("vllm.config.kernel:validate_moe_backend", "moe_backend"),
    Need(f"{_MOE}.routed_experts:RoutedExperts._get_quant_method", "prefix quant_config moe_config"),
    Need(f"{_MOE}.oracle.base:MoEKernelOracle.__init__", "moe_config weight_key activation_key"),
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
    Need("vllm.v1.worker.workspace:current_workspace_manager"),
    Need("vllm.v1.worker.workspace:WorkspaceManager", members="get_simultaneous"),
    Need(f"{_MOE}.prepare_finalize.no_dp_ep:_quantize_input", "a1 quant_config defer_input_quant"),
    Need(f"{_MOE}.runner.moe_runner:MoERunner"),
    Need(f"{_MOE}.router.base_router:get_moe_padding_mask", "num_tokens"),
    Need(
        f"{_MOE}.router.fused_topk_router:FusedTopKRouter",
        "top_k global_num_experts scoring_func renormalize eplb_state",
    ),
    Need(
        f"{_MOE}.router.fused_topk_router:FusedTopKRouter._compute_routing",
        "hidden_states router_logits indices_type input_ids",
    ),
    Need(f"{_LAYERS}.attention:Attention", members="get_attn_backend"),
    Need(f"{_LAYERS}.mla_attention:MLACommonImpl.forward_mqa", "q kv_c_and_k_pe_cache attn_metadata layer"),
    Need(f"{_LAYERS}.mla_attention:MLACommonMetadata", members="decode causal num_decodes"),
    Need(f"{_LAYERS}.mla_attention:MLACommonDecodeMetadata", members="block_table seq_lens"),
    Need(
        f"{_LAYERS}.sparse_mla_attention:SparseMLACommonImpl._convert_logical_to_physical_topk",
        "logical_topk_indices attn_metadata block_stride_rows return_valid_counts",
    ),
    Need(
        f"{_LAYERS}.sparse_mla_attention:SparseMLACommonMetadata",
        members="block_table req_id_per_token block_size num_decode_tokens",
    ),
    Need(f"{_BACKENDS}.mla.sparse_utils:triton_convert_req_index_to_global_index"),
    Need(f"{_BACKENDS}.flash_attn:FlashAttentionImpl.forward", _STEP),
    Need(f"{_BACKENDS}.flash_attn:FlashAttentionMetadata", members=_BATCH),
    Need(
        f"{_BACKENDS}.flash_attn:FlashAttentionMetadataBuilder.build",
        "common_prefix_len common_attn_metadata fast_build",
    ),
    Need(f"{_BACKENDS}.triton_attn:TritonAttentionImpl.forward", _STEP),
    Need(f"{_BACKENDS}.triton_attn:TritonAttentionMetadata", members=_BATCH),
)


def obstacle() -> str | None:
    if os.environ.get("VLLM_BATCH_INVARIANT", "").strip().lower() in ON:
        return "VLLM_BATCH_INVARIANT is set, and with our kernels a token's bits may depend on its batch"
    if changed := first_changed(NEEDS):
        return changed
    from vllm.platforms import current_platform

    return None if current_platform.is_cuda() else "this is no NVIDIA GPU"
