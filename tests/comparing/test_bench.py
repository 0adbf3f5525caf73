"""`autotune bench`: its models, its verdicts, and on a GPU the whole of it."""

import json
import math

import pytest

from autotune.cli import benching
from autotune.comparing import loads, servers
from autotune.models.files import read_model
from autotune.models.shorten import shortened
from tests.support import package_folder, shared


@pytest.mark.parametrize(
    ("name", "layers", "with_experts"),
    [
        ("Qwen--Qwen3-30B-A3B-FP8", 1, [0]),
        ("Qwen--Qwen3-Next-80B-A3B-Thinking", 4, [0, 1, 2, 3]),
        ("deepseek-ai--DeepSeek-V3", 2, [1]),
        ("openai--gpt-oss-20b", 2, [0, 1]),
        ("google--gemma-4-26B-A4B", 6, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_shortened_model_keeps_a_layer_of_each_kind(name, layers, with_experts, tmp_path):
    whole = read_model(str(shared(f"models/{name}")))
    model, kept = shortened(whole, 1, tmp_path)
    assert (kept, list(model.moe_layers()), model.quantisation) == (layers, with_experts, whole.quantisation)
    assert set(model.text.get("layer_types", ())) == set(whole.text.get("layer_types", ()))


def test_answers_are_compared_only_while_they_have_the_same_text_before_them():
    first = [[{1: -1.0, 2: -1.1}, {3: -0.5}], [{4: -2.0}]]
    tipped = loads.agreement(first, [[{2: -1.0, 1: -1.05}, {9: -9.0}], [{4: -2.0}]])
    assert tipped.holds and tipped.tokens == 2
    for wrong in ({7: -0.1, 8: -6.0}, {1: math.nan, 4: math.nan}):
        assert not loads.agreement(first, [[wrong, wrong], [wrong]]).holds


@pytest.mark.parametrize(("seconds", "is_slower"), [([1.01] * 3, False), ([1.05] * 3, True), ([0.9, 1.05, 1.2], False)])
def test_a_load_is_called_slower_beyond_two_percent_and_its_spread(seconds, is_slower):
    load = loads.Load("x", [8], 10)
    times = {benching.WITHOUT: [1.0] * 3, benching.WITH: seconds}
    found = {name: servers.Measured(samples={"x": [(s, s / 2) for s in each]}) for name, each in times.items()}
    row = benching._row(load, found)
    assert (row["is_slower"], row["without"]["tokens_a_second"], row["without"]["first_token_ms"]) == (
        is_slower,
        10,
        500,
    )


@pytest.mark.parametrize(("seconds", "counted"), [(1.0, 3), (0.125, 5), (0.001, 30)])
def test_a_brief_load_gets_further_rounds_and_the_first_never_count(seconds, counted, monkeypatch):
    monkeypatch.setattr(servers, "_ask", lambda *call: [9.0 if call[-1] < 2 else seconds, 0.0])
    children = [(None, servers.Setup(name, [], {})) for name in "ab"]
    samples = servers._take_turns(children, loads.Load("x", [8], 1), 3)
    assert samples == {name: [(seconds, 0.0)] * counted for name in "ab"}


@pytest.mark.parametrize(("flags", "words"), [("--tp 8", "needs 8 GPUs, and there are 1"), ("", "they need 10 GPUs")])
def test_a_model_that_needs_more_gpus_is_refused_before_anything_starts(flags, words, run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("autotune.engines.engine.installed_version", lambda name: "0.36.0")
    monkeypatch.setattr("autotune.cli.layers.planned_devices", lambda flags: [benching.devices.named("NVIDIA H100")])
    monkeypatch.setattr("autotune.machine.free_bytes", lambda device: 80e9)
    monkeypatch.setattr("autotune.machine.why_busy", lambda device: None)
    code, _, err = run(f"bench {shared('models/deepseek-ai--DeepSeek-V3')} --engine vllm {flags}")
    assert code == 2 and words in err


@pytest.mark.gpu
@pytest.mark.slow
def test_both_engines_run_each_load_and_answer_alike(run, monkeypatch):
    package_folder("vllm")
    monkeypatch.setenv("AUTOTUNE_VLLM", "all")
    code, out, err = run(f"bench {shared('models/Qwen--Qwen3-30B-A3B-FP8')} --engine vllm --layers 1 --rounds 1 --json")
    assert code == 0, err
    found = json.loads(out)
    assert found["log_probabilities"]["agree"] and len(found["loads"]) == 6 and found["plugin"]
