"""Small random checkpoints of real families, and how far an engine's answers are from transformers'."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_experts_per_tok": 3,
}  # fmt: skip
# A token takes all experts, so that no rounding can tip the router.
FAMILIES = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 3, "sliding_window": 7},
    "gpt_oss": {"num_local_experts": 3, "sliding_window": 7, "head_dim": 64, "intermediate_size": 96},
    "qwen3_next": {
        "num_experts": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48, "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    },
    "deepseek_v3": {
        "n_routed_experts": 3, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1,
        "first_k_dense_replace": 0, "kv_lora_rank": 512, "q_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 64,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
}  # fmt: skip
FAMILIES["qwen3_5_moe_text"] = FAMILIES["qwen3_next"]


def checkpoint(family, folder, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SMALL, **FAMILIES[family], **fields})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, values in model.named_parameters():
        if name.endswith("proj_bias"):
            values.data.normal_()
        elif name.endswith("norm.weight"):  # They are built so that they change nothing.
            values.data.add_(torch.randn_like(values) / 8)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def largest_error(model, prompt, answer):
    expected = model(torch.tensor([prompt + answer["tokens"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    steps = zip(expected, answer["logprobs"], strict=True)
    return torch.stack([step[token] - logprob for step, likeliest in steps for token, logprob in likeliest]).abs().max()
