"""Launch lines, read without an engine. `engines/*/line_checks.py` sets the same readers against the engines' own."""

import json
import os
import shlex

import pytest

from tests.lines import recipes
from tests.support import shared

SIZES = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64, "num_hidden_layers": 2}
SIZES |= {"rms_norm_eps": 1e-6}


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({**SIZES, "model_type": "qwen3_moe", "dtype": "bfloat16"}))
    return folder


@pytest.fixture
def plan(run, model):
    def plan(line, separator="--"):
        code, printed, said = run(
            f"model --dry-run --json --device-name H200 {separator} {line.replace('MODEL', str(model))}"
        )
        assert code == 0, said
        return json.loads(printed)

    return plan


def ours(planned, op):
    return [each for each in planned["problems"] if each["op"] == op and "engine" not in each]


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("vllm serve MODEL --port 8000 --api-key a b", "vllm"),
        ("A=1 B='x y' /bin/vllm serve MODEL --tensor_parallel_size=2", "vllm --tp 2"),
        ("env A=1 vllm serve --trust-remote-code -tp 2 MODEL -ep", "vllm --tp 2 -ep"),
        ("vllm serve MODEL --tensor-parallel 2 -dp 2 -dpl 1 -pp 2", "vllm --tp 2 --dp 2"),
        ("vllm serve MODEL -dp 2 --enable-expert-parallel --no-enable-expert-parallel", "vllm --dp 2"),
        ("python3 -u -m vllm.entrypoints.openai.api_server --model MODEL --dtype half", "vllm --dtype float16"),
        ("vllm serve MODEL --max-num-batched-tokens 32k --max-model-len 128K", "vllm --max-tokens 32000"),
        ("vllm serve MODEL -sc.method=ngram -sc.num_speculative_tokens 3", "vllm --queries 4"),
        ("vllm serve MODEL --spec-method mtp --spec-tokens 2", "vllm --queries 3"),
        ("vllm serve MODEL --kv-cache-dtype fp8_e4m3 --block-size 32", "vllm --kv-dtype fp8 --page-size 32"),
        ("vllm serve MODEL -q fp8", "vllm --dtype fp8"),
        ("vllm serve MODEL -tp 2 -ep --eplb-config.num_redundant_experts 2", "vllm --tp 2 -ep"),
        (
            "vllm serve MODEL -tp 2 -ep --enable-eplb --eplb-config.num_redundant_experts 2",
            "vllm --tp 2 -ep --redundant-experts 2",
        ),
        ("sglang serve MODEL --tp 4 --ep 2 --mem-fraction-static 0.8", "sglang --tp 4 --ep 2"),
        ("python -m sglang.launch_server --model MODEL --tp 2 --dp 2 --chunked-prefill-size -1", "sglang --tp 2"),
    ],
)
def test_a_line_plans_what_the_same_flags_do(line, flags, plan, model):
    planned = plan(line)
    assert planned["problems"] == plan(f"MODEL --engine {flags}", "")["problems"]
    assert planned["command"] == shlex.split(line.replace("MODEL", str(model)))


def test_a_config_file_is_read_and_the_line_overrides_it(plan, tmp_path, model):
    text = f"model: {model}\r\ntensor_parallel_size: 4\r\nenforce-eager: false\r\nport:\r\nmax-num-seqs: 8\r\n"
    (tmp_path / "c.yaml").write_text(text + "speculative-config:\r\n  num_speculative_tokens: 1\r\n", "utf-8-sig")
    planned = plan(f"vllm serve -tp 2 --config {tmp_path / 'c.yaml'}")
    assert planned["problems"] == plan("MODEL --engine vllm --tp 2 --max-requests 8 --queries 2", "")["problems"]
    assert planned["shaped_by"] == ["--tensor-parallel-size 2", "--max-num-seqs 8", "--speculative-config"]


def test_a_servers_dtype_and_quantization_leave_quantised_weights_as_they_are(plan):
    (layer,) = ours(plan(f"vllm serve {shared('models/Qwen--Qwen3-30B-A3B-FP8')} --dtype bfloat16 -q fp8"), "moe")
    assert (layer["dtype"], layer["block_shape"]) == ("fp8", [128, 128])
    (layer,) = ours(plan("vllm serve MODEL -q fp8"), "moe")
    assert (layer["dtype"], layer["scales"]) == ("fp8", "tensor")
    assert ours(plan("vllm serve MODEL -q fp8_per_block"), "moe")[0]["block_shape"] == [128, 128]
    assert ours(plan("vllm serve MODEL -q bitsandbytes"), "moe") == []


def test_overrides_change_the_models_config(plan):
    assert ours(plan("vllm serve MODEL --hf-overrides.num_experts_per_tok 4"), "moe")[0]["topk"] == 4


@pytest.mark.parametrize("flags", ["--dp 4 --enable-dp-attention", "--attn-dp-size 4"])
def test_sglangs_dp_attention_divides_attention_and_not_the_experts(flags, plan):
    planned = plan(f"sglang serve MODEL --tp 4 {flags}")
    assert ours(planned, "decode")[0]["heads"] == 16 and ours(planned, "moe")[0]["intermediate"] == 64


@pytest.mark.parametrize(
    ("line", "by", "left"),
    [
        ("vllm serve MODEL --enforce-eager", "--enforce-eager", {"moe", "decode", "varlen"}),
        ("vllm serve MODEL -cc.cudagraph_mode=NONE", "--compilation-config", {"moe", "decode", "varlen"}),
        ("vllm serve MODEL -O0", "--optimization-level", {"moe", "decode", "varlen"}),
        ("vllm serve MODEL --enable-lora", "--enable-lora", {"decode", "varlen"}),
        ("VLLM_PLUGINS=other vllm serve MODEL", "VLLM_PLUGINS", set()),
        (
            "sglang serve MODEL --tp 2 --moe-a2a-backend deepep",
            "--moe-a2a-backend",
            {"decode", "linear", "norm", "route"},
        ),
    ],
)
def test_a_flag_that_we_cannot_serve_leaves_out_only_its_layers(line, by, left, plan):
    planned = plan(line)
    assert {each["op"] for each in planned["problems"] if "engine" not in each} == left
    assert [each["by"] for each in planned["kept_out"]] == [by] and by not in planned["shaped_by"]
    assert any(each["why"].startswith(f"{by} keeps it out") for each in planned["left_out"])


@pytest.mark.parametrize(("name", "line"), recipes.VLLM + recipes.SGLANG)
def test_the_recipes_plan_our_experts(name, line, plan):
    assert ours(plan(line.replace("MODEL", str(shared(f"models/{name}")))), "moe")


def test_sglang_on_blackwell_runs_qwen_on_a_runner_that_we_cannot_join(run, model):
    for flags, has_ours in (("", False), ("--moe-runner-backend triton", True)):
        _, printed, _ = run(f"model --dry-run --json --device-name B200 -- sglang serve {model} {flags}")
        assert bool(ours(json.loads(printed), "moe")) == has_ours


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("-- ollama serve --key SECRET", "start 'ollama'"),
        ("-- vllm bench MODEL", "not a server that we know"),
        ("-- 'vllm serve MODEL --api-key SECRET'", "no quotes"),
        ("--", "not a server that we know"),
        ("", "Give a model"),
        ("-- vllm serve --port 8000", "which model"),
        ("-- sglang serve --tp 2", "which model"),
        ("-- vllm serve MODEL --config absent.yaml", "absent.yaml cannot be read"),
        ("-- vllm serve MODEL --config", "names no file"),
        ("-- vllm serve MODEL/absent", "absent cannot be read"),
        ("-- vllm serve MODEL -tp two", "'two' is not a whole number"),
        ("-- vllm serve MODEL -tp", "expected one argument"),
        ("-- vllm serve MODEL -tp 3", "These work"),
        ("-- vllm serve MODEL --hf-overrides {token:SECRET}", "not a JSON object"),
        ("-- vllm serve MODEL -sc.num_speculative_tokens many", "must be a whole number"),
        ("-- sglang serve MODEL --tp 4 --attn-dp-size 3", "does not divide"),
        ("--tp 2 -- vllm serve MODEL", "Drop the split"),
        ("MODEL --engine sglang -- vllm serve MODEL", "Drop the model and --engine"),
    ],
)
def test_a_bad_line_gives_one_error_and_shows_no_key(words, told, run, model):
    code, printed, said = run(f"model --dry-run --device-name H200 {words.replace('MODEL', str(model))}")
    assert (code, printed, said.count("error:")) == (2, "", 1) and told in said and "SECRET" not in said


def test_a_dry_run_says_what_is_shipped(run, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED", raising=False)
    monkeypatch.setattr("autotune.store.loader.triton_series", lambda: "3.8")
    line = f"vllm serve {shared('models/Qwen--Qwen3-30B-A3B-FP8')}"
    (layer,) = ours(json.loads(run(f"model --dry-run --json --device-name H100 -- {line}")[1]), "moe")
    assert 1 in layer["shipped"] and layer["tuned"] == []
    assert "Already shipped: " in run(f"model --dry-run --device-name H100 -- {line}")[1]


def test_a_lines_token_and_revision_fetch_the_config_and_the_token_is_not_shown(run, model, monkeypatch):
    def download(repository, name, revision):
        assert (repository, revision, os.environ["HF_TOKEN"]) == ("org/gated", "v 2", "SECRET")
        return model / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    code, printed, said = run(
        "model --dry-run --device-name H200 -- vllm serve org/gated --hf-token SECRET --revision 'v 2'"
    )
    assert code == 0 and "--revision 'v 2'" in said and "SECRET" not in printed + said
