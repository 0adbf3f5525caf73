"""Where SGLang, with its default settings, makes a model's shared expert one more expert of the MoE layer.

That changes the file that it asks for. Each of its model classes decides for itself, so this goes by family.
"""

from autotune.device import Device
from autotune.models.files import Model, size
from autotune.models.quantisation import has_plain_shared_experts
from autotune.models.split import Split
from autotune.moe.shape import MoELayer

# These do not fuse under expert parallelism. The first two make an exception on AMD's data-centre GPUs.
_LIKE_DEEPSEEK = ("DeepseekV3ForCausalLM", "deepseek_v3", "GlmMoeDsaForCausalLM", "glm_moe_dsa")
_GLM = ("Glm4MoeForCausalLM", "glm4_moe")
_ONLY_ON_NVIDIA = ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", "Glm4vMoeForConditionalGeneration", "glm4v_moe")
_MINIMAX = ("minimax_m3", "minimax_m3_vl", "MiniMaxM3SparseForCausalLM")
_QWEN = ("Qwen3NextForCausalLM", "qwen3_next")


def fused_shared_experts(model: Model, whole: MoELayer, split: Split, device: Device) -> int:
    is_amd = device.arch.is_amd
    shared = size(model.text, ["n_shared_experts"])
    if has_plain_shared_experts(model):  # one layer cannot hold two formats
        return 0
    if model.is_of(*_QWEN):
        return int(not is_amd and size(model.text, ["shared_expert_intermediate_size"]) == whole.intermediate)
    if shared != 1:
        return 0
    if model.is_of(*_ONLY_ON_NVIDIA):
        return int(split.ep == 1 and not is_amd)
    if model.is_of(*_MINIMAX):
        return int(split.ep == 1 and device.arch.name != "gfx942")
    has_its_layout = not model.families and "kv_lora_rank" in model.text
    is_deepseek = (model.is_of(*_LIKE_DEEPSEEK) or has_its_layout) and whole.experts == 256 and "int" not in whole.dtype
    return int((is_deepseek or model.is_of(*_GLM)) and (split.ep == 1 or is_amd))
