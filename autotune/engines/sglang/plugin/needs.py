"""What the plugin needs of SGLang and of the machine."""

import torch

from autotune.engines.interfaces import Need, first_changed

_MOE = "sglang.srt.layers.moe"
NEEDS = (
    Need("sglang.srt.plugins.hook_registry:HookRegistry.register", "target hook hook_type source"),
    Need("sglang.srt.runtime_context:RuntimeContext", members="is_config_namespace_published"),
    Need(f"{_MOE}.moe_runner.runner:MoeRunner.run", "dispatch_output quant_info lora_info"),
    Need(
        f"{_MOE}.moe_runner.base:MoeRunnerConfig",
        members="num_experts activation is_gated apply_router_weight_on_input inplace no_combine routed_scaling_factor "
        "gemm1_alpha gemm1_clamp_limit swiglu_limit gate_up_interleaved",
    ),
    Need(
        f"{_MOE}.moe_runner.triton:TritonMoeQuantInfo.__init__",
        "w13_weight w2_weight b13 b2 use_mxfp8 use_fp8_w8a8 use_int8_w8a8 use_int8_w8a16 use_int4_w4a16 "
        "per_channel_quant w13_scale w2_scale w13_zp w2_zp a13_scale a2_scale block_shape w2_block_shape "
        "fuse_swiglu_interleaved",
    ),
    Need(f"{_MOE}.token_dispatcher.standard:StandardDispatchOutput", members="hidden_states topk_output"),
    Need(f"{_MOE}.token_dispatcher.standard:StandardCombineInput", members="hidden_states"),
)


def obstacle() -> str | None:
    return first_changed(NEEDS) or (None if torch.version.cuda else "this is no NVIDIA GPU")
