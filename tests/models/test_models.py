"""From a model's config files to the problems of one GPU."""

import codecs
import json

import pytest

from tests.support import shared

BLOCKS = "dtype=fp8,block_shape=128x128"
# At TP 2: the MoE layer, then words of each decode layer, then whether there is a vision tower.
REAL = {
    "MiniMaxAI--MiniMax-M2.5": (f"256,hidden=3072,intermediate=768,topk=8,{BLOCKS}", ["heads=24,kv_heads=4"], 0),
    "Qwen--Qwen3-30B-A3B": ("128,hidden=2048,intermediate=384,topk=8,dtype=bf16", ["heads=16,kv_heads=2"], 0),
    "Qwen--Qwen3-30B-A3B-FP8": (f"128,hidden=2048,intermediate=384,topk=8,{BLOCKS}", ["head_dim=128"], 0),
    "Qwen--Qwen3-Next-80B-A3B-Thinking": ("512,hidden=2048,intermediate=256,topk=10", ["kv_heads=1,head_dim=256"], 0),
    "Qwen--Qwen3-VL-30B-A3B-Instruct": ("128,hidden=2048,intermediate=384,topk=8", ["heads=16,kv_heads=2"], 1),
    "Qwen--Qwen3.5-35B-A3B": ("256,hidden=2048,intermediate=256,topk=8", ["heads=8,kv_heads=1,head_dim=256"], 1),
    "deepseek-ai--DeepSeek-V3": (f"256,hidden=7168,intermediate=1024,topk=8,{BLOCKS}", ["64,latent=512,rope=64"], 0),
    "google--gemma-4-26B-A4B": ("128,hidden=2816,intermediate=352,topk=8", ["window=1024", "1,head_dim=512"], 1),
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": ("16,hidden=5120,intermediate=4096,topk=1", ["heads=20"], 0),
    "meta-llama--Meta-Llama-3.1-8B": (None, ["heads=16,kv_heads=4,head_dim=128"], 0),
    "mistralai--Mixtral-8x7B-v0.1": ("8,hidden=4096,intermediate=7168,topk=2,dtype=bf16", ["kv_heads=4"], 0),
    "moonshotai--Kimi-K2.5": (None, ["heads=32,latent=512"], 1),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": (
        "512,hidden=1024,intermediate=1344,topk=22,dtype=fp8,scales=tensor,static_scales,ungated", ["kv_dtype=fp8"], 0,
    ),
    "openai--gpt-oss-20b": (None, ["head_dim=64,page_size=16,window=128", "head_dim=64,page_size=16,dtype"], 0),
}  # fmt: skip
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
        return json.loads(printed)["problems"] if code == 0 else (code, said)

    return plan


@pytest.mark.parametrize("name", REAL)
def test_each_real_model(name, run):
    experts, layers, towers = REAL[name]
    code, printed, _ = run(f"model {shared('models') / name} --tp 2 {PLAN}")
    files = [problem["file"] for problem in json.loads(printed)["problems"]]
    assert code == 0 and len(set(files)) == len(files) == bool(experts) + 2 * len(layers) + towers
    assert files[0].startswith(f"moe,experts={experts}") == bool(experts)
    decodes = [file for file in files if file.startswith(("decode", "mla"))]
    assert all(words in file for words, file in zip(layers, decodes, strict=True))
    assert sum("head_dim=72" in file and "causal" not in file for file in files) == towers


def test_a_format_that_we_cannot_run_is_named_and_never_tuned_as_another(run):
    code, _, said = run(f"moe --model {shared('models/openai--gpt-oss-20b')} {PLAN}")
    assert code == 2 and "MXFP4" in said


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
        ({"quant_algo": "NVFP4"}, "NVFP4"),
        (compressed({"type": "float", "num_bits": 4, "group_size": 16}, None), "NVFP4"),
        ({"config_groups": [1]}, "Supply --dtype"),
    ],
)
def test_each_way_to_describe_a_format(description, expected, plan):
    found = plan("--engine vllm", quantization_config=description)
    if isinstance(expected, str):
        assert found[0] == 2 and expected in found[1]
    else:
        assert expected.items() <= found[0].items()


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
