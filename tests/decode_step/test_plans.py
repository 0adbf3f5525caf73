"""The short launches that a plan has for real models."""

import json

import pytest

from tests.support import large, shared


@pytest.fixture
def planned(run):
    def plan(model, flags="--engine vllm"):
        code, out, err = run(f"model {shared(f'models/{model}')} {flags} --dry-run --json --device-name H200")
        assert code == 0, err
        problems = json.loads(out)["problems"]
        return {each["file"].partition(",device")[0] for each in problems if each not in large(problems)}

    return plan


FP8 = "dtype=fp8,block_shape=128x128"


def test_qwen3_in_vllm_and_in_sglang(planned):
    in_both = {
        f"linear,n=5120,k=2048,{FP8}",
        f"linear,n=2048,k=4096,{FP8}",
        "linear,n=128,k=2048,dtype=bf16",
        "norm,width=2048,dtype=bf16",
        "route,experts=128,topk=8,scoring=softmax",
    }
    compiled = {"norm,width=2048,dtype=bf16,fp8", "rope,heads=32,kv_heads=4,head_dim=128,dtype=bf16"}
    assert planned("Qwen--Qwen3-30B-A3B-FP8") == in_both | compiled
    assert planned("Qwen--Qwen3-30B-A3B-FP8", "--engine sglang") == in_both


def test_deepseeks_share_has_its_shared_expert_only_where_the_engine_keeps_that_apart(planned):
    shared_expert = {f"linear,n=512,k=7168,{FP8}", f"linear,n=7168,k=256,{FP8}", "activate,width=256,dtype=bf16"}
    router = "route,experts=256,topk=8,scoring=sigmoid,bias,groups=8,topk_groups=4"
    assert {*shared_expert, router} <= planned("deepseek-ai--DeepSeek-V3", "--engine vllm --tp 8")
    assert {*shared_expert, router}.isdisjoint(planned("deepseek-ai--DeepSeek-V3", "--engine sglang --tp 8"))


def test_a_model_that_vllm_does_not_compile_has_no_launch_that_needs_its_compiler(planned):
    found = planned("Qwen--Qwen3.5-35B-A3B")
    assert {"norm,width=2048,dtype=bf16", "activate,width=512,gate_width=2048,dtype=bf16"} <= found
    assert "norm,width=128,heads=32,gated,dtype=bf16" in found and not any(each.startswith("rope") for each in found)


def test_qwen3_nexts_rope_is_left_to_vllms_fused_kernel(planned):
    model, rope = "Qwen--Qwen3-Next-80B-A3B-Thinking", "rope,heads=16,kv_heads=2,head_dim=256,dtype=bf16"
    assert rope in planned(model, "") and rope not in planned(model)


def test_every_real_model_with_experts_has_a_router_but_those_that_weight_them_otherwise(planned):
    names = [path.parent.name for path in sorted(shared("models").glob("*/config.json"))]
    lacking = [name for name in names if not any(each.startswith("route") for each in planned(name, ""))]
    assert all("gemma" in name.lower() or "Llama" in name for name in lacking), lacking
