"""Our MoE kernel in SGLang."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.device import Device
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.sglang.moe.shared_experts import fused_shared_experts
from autotune.engines.sglang.needs import HOOKS
from autotune.engines.sglang.split import as_it_counts
from autotune.errors import UnsupportedError
from autotune.models.experts import shared_expert
from autotune.models.files import Model
from autotune.models.split import Split, share
from autotune.moe.operation import MOE, MoE
from autotune.moe.shape import MoELayer
from autotune.planning.server import Server
from autotune.problem import Problem

_MOE = "sglang.srt.layers.moe"
_QWEN = ("qwen3_moe", "qwen3_vl_moe", "qwen3_next", "qwen3_5_moe")
_DEEPSEEK = ("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "MistralLarge3ForCausalLM")
_NEEDS = (
    *HOOKS,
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
    Need(
        f"{_MOE}.token_dispatcher.standard:StandardDispatchOutput",
        members="hidden_states hidden_states_scale topk_output",
    ),
    Need(f"{_MOE}.token_dispatcher.standard:StandardCombineInput", members="hidden_states"),
)


def on_each_gpu(layer: MoELayer, model: Model | None, split: Split, device: Device) -> list[MoELayer]:
    """Returns the distinct shares of a layer that SGLang gives its GPUs."""
    from autotune.moe import model as moe_model

    split = replace(as_it_counts(split), dp=1)
    share("the number of experts", layer.experts + split.redundant, split.ep)
    if layer.shared_experts is None and model is not None:
        layer = replace(layer, shared_experts=fused_shared_experts(model, layer, split, device))
    moe_model.require_whole_groups(layer, model, split)
    shares = moe_model.on_each_gpu(layer, split)
    columns = (layer.block_shape or (128, 128))[-1]  # It refines only the side of a block that the shard cuts.
    return [
        replace(each, block_shape=(each.block_shape[0], columns))
        if each.block_shape and each.block_shape != layer.block_shape
        else each
        for each in shares
    ]


def has_fused_shared_expert(server: Server) -> bool:
    """Tells whether the model's shared expert becomes one more of its routed ones, and so has no layers of its own."""
    from autotune.moe.model import whole_layers

    if shared_expert(server.model) is None:
        return False
    layers = [each for each in whole_layers(server.model, server.flags(MOE.flags)) if isinstance(each, MoELayer)]
    split = replace(as_it_counts(server.split), dp=1)
    is_fused = (fused_shared_experts(server.model, each, split, server.device) for each in layers)
    return server.fuses_shared_experts and any(is_fused)


def _gets_flashinfer(layer: MoELayer, server: Server) -> bool:
    """Where a lone layer would take Triton, a server settles `auto` by the model first.

    This spares the tuning of the families that we know. For any other, a comparison asks SGLang itself.
    """
    model, arch = server.model, server.device.arch
    if "moe" in server.backends or arch.is_amd or server.device.is_interpreter:
        return False
    is_16_bit = layer.dtype in ("bf16", "fp16")
    if model.is_of("nemotron_h") and (is_16_bit or "quant_algo" in str(model.quantisation)):
        return arch.name not in ("sm_80", "sm_86")
    by_format = ["glm4_moe"] if is_16_bit else ["llama4", "mimo_v2_flash"]
    return arch.name == "sm_100" and model.is_of(*_QWEN, *_DEEPSEEK, *by_format)


def _asks_for(operation: MoE, layer: MoELayer, server: Server) -> Sequence[Problem]:
    from autotune.moe.formats import FORMATS

    if layer.dtype in FORMATS and FORMATS[layer.dtype].bits == 4:
        raise UnsupportedError(f"our kernel for {layer.dtype} experts", "SGLang keeps its own for 4 bits.")
    if _gets_flashinfer(layer, server):
        why = (
            "SGLang gives this model FlashInfer's runner here. Ours takes turns only with --moe-runner-backend triton."
        )
        raise UnsupportedError("our MoE kernel", why)
    shares = on_each_gpu(layer, server.model, server.split, server.device)
    if any(len(set(each.block_shape or ())) > 1 for each in shares):
        raise UnsupportedError("our MoE kernel", "SGLang gives this shard's two GEMMs unlike blocks of scales.")
    return [operation.problem_of(each) for each in shares]


INTEGRATION = Integration(
    operations=[MOE],
    asks_for=_asks_for,
    hooks=[Hook("its own MoE kernels", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
