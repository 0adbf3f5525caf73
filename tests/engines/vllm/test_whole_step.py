"""Small whole models in which every launch of a decode step that we have is ours, against transformers."""

import json
from collections import Counter

import pytest

from autotune import MoEProblem
from autotune.moe.config import DirectConfig
from autotune.registry import OPERATIONS
from tests.engines import checkpoints
from tests.engines.small_models import SMALL, checkpoint
from tests.engines.vllm.whole import assert_served_like
from tests.support import DEVICE, store, store_choice

pytestmark = [pytest.mark.slow, pytest.mark.extra]

UNCOMPILED = {"moe", "route", "linear", "norm", "normed"}
COMPILED = {*UNCOMPILED, "rope"}
GQA = {"varlen", "decode"}
LIMITS = "--max-num-seqs 3 --max-num-batched-tokens 16 --block-size 16"


def store_wins(tmp_path, home, run):
    """Stores that ours wins all that the checkpoint's plan has."""
    attention = "TRITON_ATTN" if DEVICE.is_interpreter else "FLASH_ATTN"
    defaults = {"moe": "TRITON", "decode": attention, "varlen": attention, "linear": "CUBLAS", "route": "FusedTopK"}
    for each in json.loads(run(f"compare {tmp_path} --engine vllm {LIMITS} --dry-run --json")[1])["problems"]:
        buckets, op = each.pop("buckets"), each.pop("op")
        problem = OPERATIONS[op].problem(**each)
        store(home, problem, {bucket: problem.default_config(bucket, DEVICE) for bucket in buckets})
        store_choice(home, problem, defaults.get(op, "INDUCTOR"), dict.fromkeys(buckets, 5))


def store_direct(home, dtype):
    """The interpreter's default for one token has no room for a shared expert."""
    problem = MoEProblem(3, 64, 32, 3, dtype)
    direct = DirectConfig(True, 32, 64, down_block_n=64, down_block_k=32)
    store(home, problem, {1: direct, 2: problem.default_config(2, DEVICE), 16: problem.default_config(16, DEVICE)})


def test_after_its_plan_a_compiled_model_is_ours_throughout_and_nothing_is_missing(tmp_path, home, run):
    model, faults = checkpoint("qwen3_moe", tmp_path), ("linear", "norm", "rope", "route")
    store_wins(tmp_path, home, run)
    assert_served_like(
        model, tmp_path, COMPILED | GQA, 0.01, switch="1", is_compiled=True, faults=faults, moe_backend="triton"
    )
    assert run("missing")[1].startswith("Nothing is missing")
    shapes = Counter(path.name.split(",")[0] for path in home.glob("choices/vllm/*.json"))
    states = json.loads((tmp_path / "served.json").read_text())["states"]
    assert sorted(states) == [[op, "ours", count] for op, count in sorted(shapes.items())]


@pytest.mark.release
def test_a_strict_server_finds_the_gap_of_a_graph_that_was_compiled_before(tmp_path, home, run, monkeypatch):
    model = checkpoint("qwen3_moe", tmp_path)
    store_wins(tmp_path, home, run)
    for path in home.glob("choices/vllm/norm,*"):
        path.unlink()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    options = {"switch": "1", "is_compiled": True, "moe_backend": "triton"}
    assert_served_like(model, tmp_path, (COMPILED | GQA) - {"norm"}, 0.01, **options)
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    for _ in range(2):
        with pytest.raises(AssertionError, match=r"AUTOTUNE_STRICT is set.*\n.* norm \("):
            assert_served_like(model, tmp_path, (COMPILED | GQA) - {"norm"}, 0.01, **options)


def test_latent_attention_a_grouped_router_and_a_shared_expert(tmp_path, home):
    store_direct(home, "fp16")
    model, kernels = checkpoint("deepseek_v3", tmp_path), {*COMPILED, "mla", "activate", "joined"}
    kernels -= set() if DEVICE.is_interpreter else {"norm"}  # Only the CPU's engine makes a step too large to fuse it.
    assert_served_like(model, tmp_path, kernels, 0.01, is_compiled=True, faults=["activate", "joined"])


def test_gpt_oss_with_its_biases_and_4_bit_experts(tmp_path):
    model = checkpoint("gpt_oss", tmp_path, hidden_size=128)
    described = lambda plain: {"quant_method": "mxfp4", "modules_to_not_convert": plain}  # noqa: E731
    exact = checkpoints.quantise_experts(model, tmp_path, checkpoints.gpt_oss, described)
    assert_served_like(exact, tmp_path, COMPILED | GQA, 0.08, is_compiled=True, dtype="bfloat16")


def test_in_a_model_that_is_not_compiled_a_norm_finds_its_projection(tmp_path):
    model = checkpoint("qwen3_moe", tmp_path)
    options = {} if DEVICE.is_interpreter else {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    assert_served_like(model, tmp_path, UNCOMPILED | GQA, 0.01, faults=["norm", "linear"], **options)


@pytest.mark.parametrize(
    ("switch", "kernels", "faults"),
    [("moe", {"moe", "summed"}, ["moe"]), ("moe,linear", {"moe", "summed", "joined", "linear"}, ["summed", "joined"])],
    ids=["apart", "joined"],
)
def test_in_a_model_that_is_not_compiled_our_experts_scale_their_sum_and_add_the_shared_one(
    switch, kernels, faults, tmp_path, home, monkeypatch
):
    store_direct(home, "bf16")
    monkeypatch.setenv("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "4")
    model = checkpoint("deepseek_v3", tmp_path, routed_scaling_factor=2.5).bfloat16()
    for name, weights in model.named_parameters():  # The sum is to make most of a row.
        weights.data.mul_(30 if "experts.down_proj" in name else 1)
    model.save_pretrained(tmp_path)
    options = {"switch": switch, "dtype": "bfloat16", "enforce_eager": True}
    assert_served_like(model, tmp_path, kernels, 0.08, faults=faults, **options)


@pytest.mark.release
def test_a_lone_tokens_shared_expert_with_its_gate(tmp_path, home):
    """Without the gated delta rule, this family runs on a CPU too."""
    store_direct(home, "fp16")
    model = checkpoint("qwen3_next", tmp_path, shared_expert_intermediate_size=32, layer_types=["full_attention"] * 2)
    options = {"switch": "moe,linear", "enforce_eager": True, "faults": ["joined"]}
    assert_served_like(
        model, tmp_path, {"moe", "linear", "joined", *["summed"] * DEVICE.is_interpreter}, 0.01, **options
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text"])
@pytest.mark.parametrize(("width", "further"), [(48, []), (32, ["joined"])], ids=["apart", "joined"])
def test_the_gated_delta_rule_and_a_shared_expert_with_its_gate(family, width, further, tmp_path):
    """Both have a kernel of vLLM's for their heads' norms and RoPE."""
    limits = {"max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 1 << 27, "gdn_prefill_backend": "triton"}
    kernels = {*UNCOMPILED, *GQA, "delta", "gated", "activate", *further}
    kept = ["RoPE with the cache write"] if family == "qwen3_next" else []
    model = checkpoint(family, tmp_path, shared_expert_intermediate_size=width)
    assert_served_like(model, tmp_path, kernels, 0.02, kept=kept, **limits)


def test_a_draft_model_that_reads_the_rows_between_layers(tmp_path):
    model = checkpoint("qwen3_moe", tmp_path, num_hidden_layers=3)
    config = {**SMALL, "model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    (tmp_path / "draft").mkdir()
    (tmp_path / "draft/config.json").write_text(json.dumps(config))
    drafts = {"method": "eagle3", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2}
    drafts["draft_load_config"] = {"load_format": "dummy"}
    assert_served_like(model, tmp_path, COMPILED | GQA, 0.02, is_compiled=True, speculative_config=drafts)


@pytest.mark.gpu
def test_projections_in_block_fp8_and_norms_that_quantise_for_them(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128, "initializer_range": 0.05}
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    described = lambda plain: {**fp8, "modules_to_not_convert": plain}  # noqa: E731
    model = checkpoint("qwen3_moe", tmp_path, **sizes)
    exact = checkpoints.quantise_experts(model, tmp_path, checkpoints.block_fp8, described, also=["_proj"])
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 128, "lengths": (3, 37, 50)}
    assert_served_like(exact, tmp_path, COMPILED | GQA | {"norm to fp8"}, 0.3, **options)
