"""A plan is true to the checkpoint and to the server's flags, or says what it left out."""

import json

import pytest

from tests.models.quantised import AUTOROUND, AWQ, FP8, MODEL, QUANTISED, compressed

MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
WINDOWS = {"sliding_window": 512, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}


class Plan:
    def __init__(self, code, printed, said):
        self.code, self.said = code, said
        planned = json.loads(printed) if code == 0 else {"problems": [], "left_out": []}
        self.problems, self.left_out = planned["problems"], [each["what"] for each in planned["left_out"]]

    def fields(self, op, *names):
        return [tuple(map(each.get, names)) for each in self.problems if each["op"] == op and "engine" not in each]


@pytest.fixture
def plan(run, tmp_path):
    def plan(flags="", quantised=None, file="config.json", engine="vllm", base=MODEL, **fields):
        (tmp_path / file).write_text(json.dumps({**base, "quantization_config": quantised, **fields}))
        return Plan(*run(f"model {tmp_path} --engine {engine} --dry-run --json --device-name 'NVIDIA H200' {flags}"))

    return plan


@pytest.mark.parametrize("name", QUANTISED)
def test_each_layer_has_the_format_of_its_checkpoint(name, plan):
    quantised, formats = QUANTISED[name]
    planned = plan(quantised=quantised, engine="native")
    found = ["/".join(map(str, filter(None, each))) for each in planned.fields("moe", "dtype", "group_size")]
    assert found == [each for each in formats if "int8" not in each]
    assert bool(planned.left_out) == (found != formats)


def test_a_checkpoint_that_was_quantised_anew_does_not_keep_its_old_expert_dtype(plan):
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    nvfp4 = {**compressed(), "config_groups": {"all": {"targets": [r"re:.*ffn\.experts\..*"], "weights": weights}}}
    v4 = {"model_type": "deepseek_v4", "compress_ratios": [0, 4, 128, 4], "expert_dtype": "fp4", "swiglu_limit": 10.0}
    assert plan(quantised=nvfp4, **v4).fields("moe", "dtype") == [("nvfp4",)]
    assert plan(quantised=FP8, **v4).fields("moe", "dtype") == [("mxfp4",)]


@pytest.mark.parametrize(
    ("quantised", "named"),
    [({"quant_method": "novel"}, "NOVEL"), ({**FP8, "expert_overrides": {"0": "int2"}}, "expert_overrides")],
)
def test_what_is_not_known_is_named_and_attention_is_still_planned(quantised, named, plan):
    planned = plan(quantised=quantised)
    assert named in " ".join(planned.left_out) and not planned.fields("moe") and planned.fields("decode")


def test_a_shard_that_cuts_fixed_groups_is_refused_with_the_splits_that_work(plan):
    refused = plan("-tp 4", compressed())
    assert refused.code == 2 and "groups" in refused.said and "--tp 1, 2" in refused.said
    assert plan("-tp 2", compressed()).fields("moe", "intermediate", "group_size") == [(384, 128)]


def test_other_groups_are_halved_until_they_divide_an_expert(plan):
    assert plan("-tp 4", AWQ).fields("moe", "intermediate", "group_size") == [(192, 64)]
    odd = plan(quantised=AUTOROUND, moe_intermediate_size=704)
    assert odd.fields("moe", "group_size") == [(64,)] and odd.fields("decode")


def test_heads_and_widths_that_differ_by_layer(plan):
    listed = plan(**WINDOWS, num_attention_heads_per_layer=[24, 24, 24, 16])
    assert listed.fields("decode", "heads", "window") == [(24, 512), (16, None)]
    own = {"3": {"head_dim": 512, "num_key_value_heads": 2}}
    overridden = plan(**WINDOWS, head_dim=256, num_key_value_heads=8, per_layer_config=own)
    assert overridden.fields("decode", "kv_heads", "head_dim", "page_size") == [(8, 256, 64), (2, 512, 128)]


@pytest.mark.parametrize(("flags", "tokens"), [("", 576), ("--block-size 16", 528)])
def test_a_page_holds_a_mamba_state(flags, tokens, plan):
    fields = {"model_type": "granitemoehybrid", "layer_types": ["mamba", "mamba", "attention", "mamba"]}
    fields |= {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "mamba_expand": 2}
    fields |= {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4}
    assert plan(flags, **fields).fields("decode", "page_size") == [(tokens,)]


def test_a_pooled_indexer_widens_the_top_k(plan):
    pooled = {"index_topk": 2048, "index_kpool": 4, "index_kpool_always_select_tail": True}
    assert plan(**MLA, **pooled).fields("sparse-mla", "topk") == [(2176,)]


def test_mistrals_own_format(plan):
    base = {"dim": 4096, "n_layers": 8, "n_heads": 32, "n_kv_heads": 32, "head_dim": 192, "hidden_dim": 8192, **MLA}
    base["moe"] = {"num_experts": 64, "num_experts_per_tok": 4, "expert_hidden_dim": 2048, "first_k_dense_replace": 1}
    base["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    planned = plan("-tp 4", file="params.json", base=base)
    assert planned.fields("moe", "experts", "intermediate", "topk", "dtype", "scales") == [
        (64, 512, 4, "fp8", "tensor")
    ]
    assert planned.fields("mla", "heads") == [(8,)]


def test_experts_under_a_name_that_is_not_known_are_named(plan):
    planned = plan(num_experts=None, num_experts_per_tok=None, mixture={"n_sparse_experts": 8})
    assert planned.left_out == ["the MoE layer"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_servers_dtype_is_that_of_its_activations(engine, plan):
    planned = plan("--dtype float16", AWQ, engine=engine)
    assert {each["dtype"] for each in planned.problems if each["op"] == "moe"} <= {"int4", "int4_w4a16"}
    if engine == "vllm":
        assert planned.fields("moe", "input_dtype") == planned.fields("decode", "dtype") == [("fp16",)]


def test_drafts_that_are_too_long_leave_out_only_their_steps(plan):
    drafts = json.dumps({"method": "dflash", "model": "some/draft", "num_speculative_tokens": 15})
    planned = plan(f"--speculative-config '{drafts}'", AWQ)
    assert planned.fields("moe") and planned.fields("varlen") and len(planned.fields("decode")) == 1
    assert len(planned.left_out) == 1


def test_a_json_flag_by_its_dotted_keys(plan):
    planned = plan("--speculative-config.method mtp --speculative-config.num_speculative_tokens 2", AWQ)
    assert sorted(each or 1 for (each,) in planned.fields("decode", "queries")) == [1, 3]


def test_a_cache_that_we_cannot_read_leaves_out_only_attention(plan):
    planned = plan("--kv-cache-dtype fp8_e5m2", AWQ)
    assert planned.fields("moe") and not planned.fields("decode") and "fp8_e5m2" in " ".join(planned.left_out)


def test_a_list_of_a_million_dense_layers(plan):
    assert plan(mlp_only_layers=list(range(1, 1_000_000))).fields("moe", "experts") == [(32,)]
