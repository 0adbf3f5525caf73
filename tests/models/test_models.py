"""From a model's config files to the problems of one GPU."""

import codecs
import json
from typing import NamedTuple

import pytest

from tests.support import large, shared

BLOCKS = "dtype=fp8,block_shape=128x128"
DECODE, LINEAR, SPARSE = "page_size=16,dtype=bf16", ["linear attention"], ["sparse attention", "the indexer"]
COMPRESSED = ["compressed attention", "the indexer"]


class Planned(NamedTuple):
    """At TP 2."""

    experts: str | None
    decodes: list[str]  # words of each decode layer
    tower: int | None = None  # the width of a vision tower's heads
    left_out: list[str] = []  # noqa: RUF012


V4 = "256,hidden=4096,intermediate=1024,topk=6,dtype="
GPT_OSS = "hidden=2880,intermediate=1440,topk=4,dtype=mxfp4,activation=swigluoai,swiglu_limit=7.0,bias"
REAL = {
    "MiniMaxAI--MiniMax-M2.5": Planned(f"256,hidden=3072,intermediate=768,topk=8,{BLOCKS}", ["heads=24,kv_heads=4"]),
    "MiniMaxAI--MiniMax-M3": Planned(
        "128,hidden=6144,intermediate=1536,topk=4,dtype=bf16,activation=swigluoai",
        ["heads=32,kv_heads=2"],
        None,
        SPARSE,
    ),
    "Qwen--Qwen3-30B-A3B": Planned("128,hidden=2048,intermediate=384,topk=8,dtype=bf16", ["heads=16,kv_heads=2"]),
    "Qwen--Qwen3-30B-A3B-FP8": Planned(f"128,hidden=2048,intermediate=384,topk=8,{BLOCKS}", ["head_dim=128"]),
    "Qwen--Qwen3-Next-80B-A3B-Thinking": Planned(
        "512,hidden=2048,intermediate=256,topk=10", ["kv_heads=1,head_dim=256"], None, LINEAR
    ),
    "Qwen--Qwen3-VL-30B-A3B-Instruct": Planned("128,hidden=2048,intermediate=384,topk=8", ["heads=16,kv_heads=2"], 72),
    "Qwen--Qwen3.5-35B-A3B": Planned(
        "256,hidden=2048,intermediate=256,topk=8", ["heads=8,kv_heads=1,head_dim=256"], 72, LINEAR
    ),
    "XiaomiMiMo--MiMo-V2-Flash": Planned(
        f"256,hidden=4096,intermediate=1024,topk=8,{BLOCKS}",
        ["kv_heads=4,head_dim=192,value_dim=128,page_size=16,window=128", "kv_heads=2"],
    ),
    "deepseek-ai--DeepSeek-V3": Planned(
        f"256,hidden=7168,intermediate=1024,topk=8,{BLOCKS}", ["64,latent=512,rope=64"]
    ),
    "deepseek-ai--DeepSeek-V3.2": Planned(
        f"256,hidden=7168,intermediate=1024,topk=8,{BLOCKS}",
        ["sparse-mla,heads=64,latent=512,rope=64,topk=2048"],
        None,
        SPARSE[1:],
    ),
    "deepseek-ai--DeepSeek-V4-Flash": Planned(f"{V4}mxfp4,swiglu_limit=10", [], None, COMPRESSED),
    "google--gemma-4-26B-A4B": Planned(
        "128,hidden=2816,intermediate=352,topk=8,dtype=bf16,activation=gelu_tanh", ["window=1024", "1,head_dim=512"], 72
    ),
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": Planned(
        "16,hidden=5120,intermediate=4096,topk=1", ["heads=20"], None, ["chunked attention"]
    ),
    "meta-llama--Meta-Llama-3.1-8B": Planned(None, ["heads=16,kv_heads=4,head_dim=128"]),
    "mistralai--Mixtral-8x7B-v0.1": Planned("8,hidden=4096,intermediate=7168,topk=2,dtype=bf16", ["kv_heads=4"]),
    "moonshotai--Kimi-K2.5": Planned(
        "384,hidden=7168,intermediate=1024,topk=8,dtype=int4,group_size=32", ["heads=32,latent=512"], 72
    ),
    "moonshotai--Kimi-K3": Planned(
        "896,hidden=3584,intermediate=1536,topk=16,dtype=mxfp4,activation=situ", ["heads=48,latent=512"], 128, LINEAR
    ),
    "nvidia--DeepSeek-V4-Flash-NVFP4": Planned(f"{V4}nvfp4,swiglu_limit=10", [], None, COMPRESSED),
    "nvidia--Gemma-4-26B-A4B-NVFP4": Planned(
        "128,hidden=2816,intermediate=352,topk=8,dtype=nvfp4,activation=gelu_tanh", ["window=1024", "kv_dtype=fp8"], 72
    ),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": Planned(
        "128,hidden=2688,intermediate=928,topk=6,dtype=nvfp4,ungated", ["kv_dtype=fp8"], None, ["Mamba"]
    ),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": Planned(
        "512,hidden=1024,intermediate=1344,topk=22,dtype=fp8,scales=tensor,static_scales,ungated",
        ["kv_dtype=fp8"],
        None,
        ["Mamba"],
    ),
    "nvidia--Qwen3-235B-A22B-NVFP4": Planned("128,hidden=4096,intermediate=768,topk=8,dtype=nvfp4", ["kv_dtype=fp8"]),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": Planned(
        "256,hidden=2048,intermediate=256,topk=8,dtype=nvfp4", ["kv_dtype=fp8"], 72, LINEAR
    ),
    "openai--gpt-oss-120b": Planned(f"128,{GPT_OSS}", ["head_dim=64,page_size=16,window=128", DECODE]),
    "openai--gpt-oss-20b": Planned(f"32,{GPT_OSS}", ["head_dim=64,page_size=16,window=128", DECODE]),
    "sgl-project--DeepSeek-V4-Flash-FP8": Planned(f"{V4}mxfp4,device", [], None, COMPRESSED),
    "stepfun-ai--Step-3.7-Flash": Planned("288,hidden=4096,intermediate=640,topk=8,dtype=bf16", ["window=512", DECODE]),
    "zai-org--GLM-5": Planned(
        "256,hidden=6144,intermediate=1024,topk=8,dtype=bf16",
        ["sparse-mla,heads=32,latent=512,rope=64,topk=2048"],
        None,
        SPARSE[1:],
    ),
}
PLAIN = {
    "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 2,
    "n_routed_experts": 24, "moe_topk": 4, "moe_intermediate_size": 768,
}  # fmt: skip
PLAN = "--dry-run --json --device-name H100"


@pytest.fixture
def plan(run, tmp_path):
    def plan(flags="", command="moe --model", encode=str.encode, **fields):
        (tmp_path / "config.json").write_bytes(encode(json.dumps({**PLAIN, **fields}, indent=2)))
        code, printed, said = run(f"{command} {tmp_path} {flags} {PLAN}")
        return large(json.loads(printed)["problems"]) if code == 0 else (code, said)

    return plan


@pytest.mark.parametrize("name", REAL)
def test_each_real_model(name, run):
    experts, layers, tower, left_out = REAL[name]
    code, printed, _ = run(f"model {shared('models') / name} --tp 2 {PLAN}")
    files = [problem["file"] for problem in large(json.loads(printed)["problems"])]
    attention = sum(1 if words.startswith("sparse") else 2 for words in layers)  # one operation serves its prompts too
    assert code == 0 and len(set(files)) == len(files) == bool(experts) + attention + bool(tower)
    assert any(file.startswith(f"moe,experts={experts}") for file in files) == bool(experts)
    decodes = [file for file in files if file.startswith(("decode", "mla", "sparse-mla"))]
    assert all(words in file for words, file in zip(layers, decodes, strict=True))
    assert sum(f"head_dim={tower}," in file and "causal" not in file for file in files) == bool(tower)
    assert [each["what"] for each in json.loads(printed)["left_out"]] == left_out
    said = "".join(run(f"model {shared('models') / name} --tp 2 --dry-run --device-name H100")[1:])
    assert all(what in said for what in left_out)


def test_gpt_oss_in_bf16_keeps_its_activation_and_biases(run):
    (problem,) = json.loads(run(f"moe --model {shared('models/openai--gpt-oss-20b')} --dtype bf16 {PLAN}")[1])[
        "problems"
    ]
    assert {"activation": "swigluoai", "swiglu_limit": 7, "bias": True}.items() <= problem.items()


SPARSE_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_topk": 1024}


def test_sparse_mla_is_read_from_a_config_and_the_experts_topk_is_not_its_own(plan):
    moe, sparse = plan("--topk 2 --kv-cache-dtype fp8_ds_mla --engine vllm", "model", **SPARSE_MLA)[-2:]
    assert (moe["topk"], sparse["op"], sparse["topk"], sparse["kv_dtype"]) == (2, "sparse-mla", 1024, "fp8")
    assert plan("--topk 256 --tp 2", "sparse-mla --model", **SPARSE_MLA)[0].items() >= {"topk": 256, "heads": 8}.items()


def test_transformers_is_not_planned_a_dense_layer_for_a_sparse_one(plan):
    assert [problem["op"] for problem in plan("--engine transformers", "model", **SPARSE_MLA)] == ["moe"]


@pytest.mark.parametrize(
    ("command", "fields", "instead"),
    [
        ("mla", SPARSE_MLA, "sparse-mla"),
        ("varlen", SPARSE_MLA, "sparse-mla"),
        ("sparse-mla", {}, "decode"),
        ("sparse-mla", SPARSE_MLA | {"index_topk": None}, "mla"),
    ],
)
def test_the_command_for_another_kind_of_attention_names_the_right_one(command, fields, instead, plan):
    code, said = plan(command=f"{command} --model", **fields)
    assert code == 2 and f"`autotune {instead}`" in said


def test_an_activation_that_we_lack_is_left_out_and_the_rest_is_planned(plan):
    assert [problem["op"] for problem in plan(command="model", hidden_act="xielu")] == ["decode", "varlen"]
    code, said = plan(hidden_act="xielu")
    assert code == 2 and "xielu" in said


def test_a_kind_of_layer_that_is_new_to_us_is_named_and_the_rest_is_planned(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PLAIN | {"layer_types": ["full_attention", "quantum_attention"]}))
    planned = json.loads(run(f"model {tmp_path} {PLAN}")[1])
    assert len(large(planned["problems"])) == 3 and "quantum" in planned["left_out"][0]["what"]


@pytest.mark.parametrize("text", ["{", "[]", ""])
def test_a_quantisation_file_that_cannot_be_read_is_not_taken_for_bf16(text, plan, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(text)
    code, said = plan()
    assert code == 2 and "hf_quant_config.json" in said


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("moe --model {}", (1, 1)),
        ("model {} --engine vllm", (1, 1)),
        ("model {} --engine vllm --dtype fp8", (0, 1)),
        ("model {} --engine sglang --swiglu-limit 10", (1, 0)),
        ("gemm --model {} --engine vllm", (0, 0)),
    ],
)
def test_what_a_config_omits_is_said_once_unless_a_flag_supplies_it(command, said, run, caplog):
    assert run(f"{command.format(shared('models/sgl-project--DeepSeek-V4-Flash-FP8'))} {PLAN}")[0] == 0
    assert (caplog.text.count("gives no expert_dtype"), caplog.text.count("gives no swiglu_limit")) == said


@pytest.mark.parametrize(("gpus", "width"), [(4, 736), (8, 384)])
def test_gpt_oss_is_cut_at_whole_groups(gpus, width, run):
    printed = run(f"model {shared('models/openai--gpt-oss-120b')} --tp {gpus} --engine vllm {PLAN}")[1]
    assert [each["intermediate"] for each in json.loads(printed)["problems"] if each["op"] == "moe"] == [width]


def compressed(weights, inputs):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [0, None]}, {"dtype": "fp8", "scales": "tensor"}),
        ({"quant_method": "fp8", "modules_to_not_convert": ["*.mlp.experts"]}, {"dtype": "bf16"}),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, {"dtype": "int4_w4a16", "group_size": 64}),
        ({"quant_method": "gptq", "bits": 8, "group_size": 128}, {"dtype": "int8_w8a16", "group_size": 128}),
        ({"quant_algo": "FP8"}, {"scales": "tensor", "static_scales": True}),
        (compressed({"type": "float", "num_bits": 8, "strategy": "channel"}, {"dynamic": True}), {"scales": "channel"}),
        ({"quant_algo": "NVFP4"}, "reads no tuned file"),
        ({"config_groups": [1]}, "Supply --dtype"),
    ],
)
def test_each_way_to_describe_a_format(description, expected, plan):
    found = plan("--engine vllm", quantization_config=description)
    if isinstance(expected, str):
        assert found[0] == 2 and expected in found[1]
    else:
        assert expected.items() <= found[0].items()


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (compressed({"type": "float", "num_bits": 4, "group_size": 16}, None), {"dtype": "nvfp4"}),
        (compressed({"type": "int", "num_bits": 4, "group_size": 64, "symmetric": False}, None), {"zero_points": True}),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, {"dtype": "int4", "zero_points": True}),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}, {"dtype": "int4", "group_size": 32}),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, "desc_act"),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "int4 without groups"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, "3-bit GPTQ"),
        ({"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}, "compressed scales"),
        ({"quant_algo": "MXFP8"}, "MXFP8"),
    ],
)
def test_a_4_bit_format_is_planned_as_it_is_or_named_and_never_tuned_as_another(description, expected, plan):
    found = plan(quantization_config=description)
    if isinstance(expected, str):
        assert found[0] == 2 and expected in found[1]
    else:
        assert expected.items() <= found[0].items()


def test_a_model_may_mix_formats_by_layer(plan):
    listed = {f"model.layers.{at}.mlp.experts": {"quant_algo": name} for at, name in enumerate(("NVFP4", "FP8"))}
    described = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    assert [each["dtype"] for each in plan(num_hidden_layers=3, quantization_config=described)] == [
        "nvfp4",
        "fp8",
        "bf16",
    ]


def test_a_missing_field_is_named_with_the_flag_that_supplies_it(plan):
    code, said = plan(moe_topk=None, top_k=50)
    assert code == 2 and "num_experts_per_tok" in said and "--topk" in said
    assert plan("--topk 3", moe_topk=None)[0]["topk"] == 3


def test_splits(plan):
    assert {"experts": 6, "global_experts": 24, "intermediate": 384}.items() <= plan("--tp 8 --ep 4")[0].items()
    assert {"heads": 2, "kv_heads": 1}.items() <= plan("--tp 8", "decode --model")[0].items()
    assert plan("--tp 4 --dtype fp8")[0]["block_shape"] == [64, 64]
    code, said = plan("--tp 3", "model")
    assert code == 2 and "These work: --tp 1, 2, 4, 8, 16" in said


@pytest.mark.parametrize(
    "encode",
    [lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), lambda text: text.encode("utf-16")],
    ids=["bom-crlf", "utf-16"],
)
def test_a_config_as_people_save_it(encode, plan):
    assert plan(encode=encode) == plan()
