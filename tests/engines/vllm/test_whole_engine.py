"""A whole vLLM engine with the plugin: its scheduler, cache, metadata and weight loading, against transformers."""

import json

import pytest
import torch

from autotune import DecodeProblem, VarlenProblem
from autotune.registry import OPERATIONS
from tests.engines import checkpoints
from tests.engines.small_models import checkpoint
from tests.engines.vllm.whole import assert_served_like
from tests.support import DEVICE, large, store, store_choice

pytestmark = [pytest.mark.slow, pytest.mark.extra]


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_log_probabilities_match_transformers(family, tmp_path):
    kernels = {"moe", "mla"} if family == "deepseek_v3" else {"moe", "varlen", "decode"}
    assert_served_like(checkpoint(family, tmp_path), tmp_path, kernels, 0.01, switch=",".join(kernels))


def test_ours_runs_only_where_it_won(tmp_path, home, run):
    model, flags = checkpoint("qwen3_moe", tmp_path), "--max-num-seqs 3 --max-num-batched-tokens 16 --block-size 16"
    planned = large(json.loads(run(f"compare {tmp_path} --engine vllm {flags} --dry-run --json")[1])["problems"])
    assert [each["op"] for each in planned] == ["moe", "decode", "varlen"]
    theirs = "TRITON_ATTN" if DEVICE.is_interpreter else "FLASH_ATTN"
    # Ours wins the MoE layer's smaller and larger steps but not those between, all decode steps, and no prompt.
    for each, default, won in zip(planned, ("TRITON", theirs, theirs), ({1, 2, 16}, {1, 2, 3}, ()), strict=True):
        buckets, kind = each.pop("buckets"), OPERATIONS[each.pop("op")].problem
        problem = kind(**each)
        store(home, problem, {bucket: problem.default_config(bucket, DEVICE) for bucket in buckets})
        ours = {bucket: 5 if bucket in won else 20 for bucket in buckets}
        store_choice(home, problem, default, ours)
    log = assert_served_like(model, tmp_path, {"moe", "decode"}, 0.01, switch="1")
    assert log.count("runs on our kernel at 1 to 3, 13 to 16 tokens, and on vLLM's TRITON elsewhere.") == 1
    assert log.count(f"stays on vLLM's {theirs}, since ours was not faster.") == 1
    assert "stays on vLLM's CUBLAS, because it has not been compared" in log


@pytest.mark.gpu
def test_speculative_steps_under_cuda_graphs(tmp_path):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    model, kernels = checkpoint("qwen3_moe", tmp_path), {"moe", "varlen", "decode"}
    assert "queries 3" in assert_served_like(
        model, tmp_path, kernels | {"linear", "normed", "rope", "route", "norm"}, 0.01, speculative_config=drafts
    )


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


@pytest.mark.parametrize(
    ("family", "quantiser", "described", "plain_modules", "tolerance"),
    [
        (
            "qwen3_moe",
            checkpoints.block_fp8,
            FP8,
            "modules_to_not_convert",
            0.15,
        ),  # we round the activations to fp8 too
        ("qwen3_moe", checkpoints.modelopt, NVFP4, "ignore", 0.01),
        ("gpt_oss", checkpoints.gpt_oss, {"quant_method": "mxfp4"}, "modules_to_not_convert", 0.08),  # only in bf16
    ],
    ids=["fp8", "nvfp4", "gpt-oss"],
)
def test_quantised_experts_match_their_dequantised_weights(
    family, quantiser, described, plain_modules, tolerance, tmp_path
):
    model = checkpoint(family, tmp_path, hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1)
    exact = checkpoints.quantise_experts(model, tmp_path, quantiser, lambda plain: {**described, plain_modules: plain})
    dtype = "bfloat16" if family == "gpt_oss" else "float16"
    assert_served_like(exact, tmp_path, {"moe"}, tolerance, switch="moe", dtype=dtype)


@pytest.mark.parametrize("mode", ["direct", pytest.param("layerwise", marks=pytest.mark.gpu)])
def test_a_4_bit_model_answers_with_its_reloaded_weights(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    for seed, folder in enumerate((tmp_path / "before", tmp_path)):
        model = checkpoint("qwen3_moe", folder, hidden_size=128, moe_intermediate_size=112, num_hidden_layers=1)
        torch.manual_seed(seed)  # Only the experts differ.
        exact = checkpoints.quantise_experts(
            model, folder, checkpoints.modelopt, lambda plain: {**NVFP4, "ignore": plain}
        )
    assert_served_like(exact, tmp_path, {"moe"}, 0.01, switch="moe", dtype="float16")


@pytest.mark.gpu
@pytest.mark.parametrize("window_layers", [["sliding_attention", "full_attention"], ["sliding_attention"] * 2], ids=str)
def test_gpt_oss_whose_decode_sizes_are_split_between_vllm_and_us(window_layers, tmp_path, home):
    model = checkpoint("gpt_oss", tmp_path, hidden_size=128, layer_types=window_layers)
    described = lambda plain: {"quant_method": "mxfp4", "modules_to_not_convert": plain}  # noqa: E731
    exact = checkpoints.quantise_experts(model, tmp_path, checkpoints.gpt_oss, described)
    for window in (7, None):
        shape = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "window": window}
        store_choice(home, DecodeProblem(**shape), "FLASH_ATTN", {1: 5, 2: 20, 4: 20})
        store_choice(home, VarlenProblem(**shape, causal=True), "FLASH_ATTN", {64: 5})
    log = assert_served_like(exact, tmp_path, {"moe", "decode", "varlen"}, 0.08, switch="1,moe", dtype="bfloat16")
    assert "runs on our kernel at 1 requests, and on vLLM's FLASH_ATTN elsewhere" in log
