"""Writes a small checkpoint, serves it in a whole vLLM engine, and compares the answers with transformers'."""

import json
import re

import pytest
import torch

from tests.support import DEVICE, ROOT, package_folder, python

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
    package_folder("vllm")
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


def largest_error(model, prompt, answer):
    expected = model(torch.tensor([prompt + answer["tokens"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    steps = zip(expected, answer["logprobs"], strict=True)
    return torch.stack([step[token] - logprob for step, likeliest in steps for token, logprob in likeliest]).abs().max()


@torch.no_grad()
def assert_served_like(model, tmp_path, kernels, tolerance, switch="all", is_compiled=False, faults=(), **options):
    """Returns the engine's log. A fault is then planted in each operation of `faults`, and must show in the answers.

    On a GPU the engine is always compiled, unless the options say otherwise, and its graphs take no fault.
    """
    # A step takes 16 tokens, so prompts are cut and mixed with decode steps. The last shares a page with the second.
    prompts = [torch.randint(128, (length,)).tolist() for length in options.pop("lengths", (3, 37, 11))]
    prompts.append([*prompts[1][:18], 5])
    job = {
        "prompts": prompts,
        "options": options,
        "is_compiled": is_compiled,
        "faults": [] if not DEVICE.is_interpreter else list(faults),
    }
    (tmp_path / "job.json").write_text(json.dumps(job))

    script, interpret = ROOT / "tests/engines/vllm/serve_checkpoint.py", str(int(DEVICE.is_interpreter))
    ran = python(script, tmp_path, TRITON_INTERPRET=interpret, AUTOTUNE_VLLM=switch)
    assert ran.returncode == 0, ran.stderr[-3000:]
    served = json.loads((tmp_path / "served.json").read_text())
    assert set(served["launches"]) == kernels, served["launches"]
    assert not (fallen_back := re.findall(".*runs on the kernels of.*", ran.stderr)), fallen_back
    model.float()
    for prompt, answer in zip(prompts, served["answers"], strict=True):
        assert (error := largest_error(model, prompt, answer)) <= tolerance, error
    for op, (answer,) in served["faulty"].items():
        assert largest_error(model, prompts[0], answer) > tolerance, op
    return ran.stderr
