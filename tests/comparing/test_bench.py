"""`autotune bench`: its models, its verdicts, and on a GPU the whole of it."""

import json
import math
import random
from types import SimpleNamespace

import pytest

from autotune import device as devices
from autotune.cli import benching
from autotune.comparing import loads, servers
from autotune.comparing.gains import gain_on
from autotune.errors import AutotuneError
from autotune.models.files import read_model
from autotune.models.shorten import shortened
from tests.support import package_folder, shared


def took(seconds, first=0.0):
    return servers.Sample([first], [seconds])


@pytest.fixture
def one_h100(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("autotune.engines.engine.installed_version", lambda name: "0.36.0")
    monkeypatch.setattr("autotune.cli.options.Shared.planned_devices", lambda flags: [devices.named("NVIDIA H100")])
    monkeypatch.setattr("autotune.machine.free_bytes", lambda device: 80e9)
    monkeypatch.setattr("autotune.machine.why_busy", lambda device: None)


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


@pytest.fixture
def path_given_to_the_engine(run, one_h100, monkeypatch, tmp_path):
    """For a model with so many experts, cut to so many layers. The config there is checked as the engine starts."""

    def path(experts, layers):
        def measure(engine, setups, *others):
            (folder,) = {setup.words[2] for setup in setups}
            text = read_model(folder).text
            assert (text["num_experts"], text["num_hidden_layers"]) == (experts, layers)
            raise AutotuneError(folder)

        sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts_per_tok": 2, "num_attention_heads": 4}
        config = {**sizes, "num_experts": experts, "num_hidden_layers": 8}
        (tmp_path / "config.json").write_text(json.dumps(config))
        monkeypatch.setattr(servers, "measure", measure)
        code, _, said = run(f"bench {tmp_path / 'config.json'} --engine vllm --layers {layers}")
        assert code == 1 and "/" in said, said
        return said

    return path


def test_a_shortened_model_has_the_same_path_in_each_run_and_shares_it_with_no_other(path_given_to_the_engine):
    first, *others, again = (path_given_to_the_engine(*each) for each in [(8, 2), (8, 3), (16, 2), (8, 2)])
    assert first == again and len({first, *others}) == 3


def test_a_shortened_model_needs_no_cache_folder(path_given_to_the_engine, tmp_path):
    (tmp_path / "cache").write_text("no folder")
    assert str(tmp_path / "cache") not in path_given_to_the_engine(8, 2)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_model_cut_to_one_moe_layer_gets_a_warning(layers, path_given_to_the_engine):
    assert ("With one MoE layer" in path_given_to_the_engine(8, layers)) == (layers == 1)


def test_answers_are_compared_only_while_they_have_the_same_text_before_them():
    first = {"alone": [[{1: -1.0, 2: -1.1}, {3: -0.5}], [{4: -2.0}]]}
    tipped = loads.agreement(first, {"alone": [[{2: -1.0, 1: -1.05}, {9: -9.0}], [{4: -2.0}]]})
    assert tipped.holds and tipped.tokens == 2
    for wrong in ({7: -0.1, 8: -6.0}, {1: math.nan, 4: math.nan}):
        assert not loads.agreement(first, {"alone": [[wrong, wrong], [wrong]]}).holds


def answers_with_a_fault_in(where):
    """Of an engine that chooses another token in that kind of step."""

    def answers(prompts, new_tokens):
        kinds = [
            f"{'decoding' if at else 'prompts'} {'in batches' if prompts[1:] else 'alone'}" for at in range(new_tokens)
        ]
        return [[{0: -0.1, p[0]: -5.0} if kind == where else {p[0]: -1.0} for kind in kinds] for p in prompts]

    served = servers.EngineWorker(SimpleNamespace(whole="any", load=lambda *_, **__: None))
    served._engine = SimpleNamespace(context=128, vocabulary=1000, answers=answers, said=list)
    return served.check()[0]


@pytest.mark.parametrize("where", ["prompts alone", "prompts in batches", "decoding alone", "decoding in batches"])
def test_a_fault_in_one_kind_of_step_is_not_hidden_by_the_others(where):
    right = answers_with_a_fault_in(None)
    assert loads.agreement(right, right).holds
    tokens = 512 if where.startswith("prompts") else 128
    assert loads.agreement(right, answers_with_a_fault_in(where)) == loads.Agreement(where, 4.0, 4.0, tokens)


@pytest.mark.parametrize(
    ("seconds", "is_slower"),
    [
        ([1.01] * 3, False),
        ([1.05] * 3, True),
        ([0.9, 1.05, 1.2], False),
        ([0.95, 1.1, 1.25] * 16, True),  # within the spread, but beyond the uncertainty
        ([0.95, 1.1, 1.25], True),  # the other way round
    ],
)
def test_a_load_is_called_slower_beyond_two_percent_and_what_its_rounds_leave_open(seconds, is_slower):
    row = gain_on(loads.Load("x", [8], 10), [took(1.0, 0.5)] * len(seconds), [took(each, each / 2) for each in seconds])
    assert row["is_slower"] == is_slower and row["with"]["seconds"] == seconds
    assert (row["without"]["tokens_a_second"], row["without"]["first_token_ms"]) == (10, 500)


def test_equal_engines_are_within_the_uncertainty_about_nineteen_times_in_twenty():
    rng, within = random.Random(0), 0
    for _ in range(400):
        without_us, with_us = ([took(rng.gauss(1, 0.1), 1) for _ in range(50)] for _ in range(2))
        row = gain_on(loads.Load("x", [8], 10), without_us, with_us)
        within += abs(row["gain"] - 1) <= row["gain_uncertainty"]
    assert 0.9 < within / 400 < 0.98


@pytest.mark.parametrize(("fault", "layers"), [(None, 1), ("decoding alone", 48)])
def test_the_report_gives_the_gain_the_room_and_where_answers_differ(fault, layers, run, one_h100, monkeypatch):
    found = {
        benching.WITHOUT: servers.Measured(1000, [], answers_with_a_fault_in(None), {"x": [took(1.0, 0.5)] * 7}),
        benching.WITH: servers.Measured(840, [], answers_with_a_fault_in(fault), {"x": [took(1.25, 0.5)] * 7}),
    }
    monkeypatch.setattr(servers, "measure", lambda *given: ([loads.Load("x", [8], 10)], found))
    code, out, err = run(f"bench {shared('models/Qwen--Qwen3-30B-A3B-FP8')} --engine vllm --layers {layers}")
    assert ("slower on: x" in err) == (fault is None)
    assert ("one ran after the other" in out) == (layers == 48)
    assert code == 1 and "0.80x ± 0.00" in out and "slower" in out and "840 with us (0.84x)" in out
    assert ("DO NOT AGREE. They differ most for decoding alone" in out) == bool(fault)


@pytest.mark.parametrize(("own_fault", "words"), [(None, "Leave AUTOTUNE_VLLM off"), ("prompts alone", "from itself")])
def test_a_disagreement_says_if_the_engine_differs_from_itself_too(own_fault, words, run, one_h100, monkeypatch):
    faults = {benching.WITHOUT: own_fault, benching.WITH: "decoding alone"}
    found = {
        name: servers.Measured(1, [], answers_with_a_fault_in(each), {"x": [took(1, 1)]})
        for name, each in faults.items()
    }
    monkeypatch.setattr(servers, "measure", lambda *given: ([loads.Load("x", [8], 10)], found))
    code, _, err = run(f"bench {shared('models/Qwen--Qwen3-30B-A3B-FP8')} --engine vllm --layers 1")
    assert code == 1 and words in err
    assert "Leave AUTOTUNE_VLLM off" in err and ("from itself" in err) == bool(own_fault)


@pytest.mark.parametrize(("seconds", "counted"), [(1.0, 3), (0.125, 5), (0.001, 90)])
def test_a_brief_load_gets_further_rounds_and_the_first_never_count(seconds, counted, monkeypatch):
    monkeypatch.setattr(servers, "_ask", lambda *call: took(9.0 if call[-1] < 2 else seconds))
    children = [(None, servers.Setup(name, [], {})) for name in "ab"]
    samples = servers._take_turns(children, loads.Load("x", [8], 1), 3)
    assert samples == {name: [took(seconds)] * counted for name in "ab"}


@pytest.mark.parametrize(("noise", "least", "most"), [(0.002, 7, 7), (0.01, 8, 14), (0.1, 21, 22)])
def test_a_noisy_load_gets_rounds_until_it_is_known_to_a_percent_or_its_time_is_up(noise, least, most, monkeypatch):
    monkeypatch.setattr(servers, "_ask", lambda *call: took(0.5 * (1 + noise * (call[-1] % 3 - 1))))
    samples = servers._take_turns([(None, servers.Setup("a", [], {}))], loads.Load("x", [8], 1), 7)
    assert least <= len(samples["a"]) <= most


@pytest.mark.parametrize(("flags", "words"), [("--tp 8", "needs 8 GPUs, and there are 1"), ("", "they need 10 GPUs")])
def test_a_model_that_needs_more_gpus_is_refused_before_anything_starts(flags, words, run, one_h100):
    code, _, err = run(f"bench {shared('models/deepseek-ai--DeepSeek-V3')} --engine vllm {flags}")
    assert code == 2 and words in err


@pytest.mark.extra
@pytest.mark.gpu
@pytest.mark.slow
def test_both_engines_run_each_load_and_answer_alike(run, monkeypatch):
    package_folder("vllm")
    monkeypatch.setenv("AUTOTUNE_VLLM", "all")
    code, out, err = run(f"bench {shared('models/Qwen--Qwen3-30B-A3B-FP8')} --engine vllm --layers 1 --rounds 1 --json")
    assert code == 0, err
    found = json.loads(out)
    assert found["log_probabilities"]["agree"] and len(found["loads"]) == 6 and found["plugin"]


def test_a_users_own_load_runs_on_the_users_own_line_and_gives_latencies(run, one_h100, monkeypatch):
    model, right = shared("models/Qwen--Qwen3-30B-A3B-FP8"), answers_with_a_fault_in(None)

    def measure(engine, setups, asked, *others):
        assert asked == [loads.Load("100:11:512", [100] * 512, 11)]
        assert [each.words for each in setups] == [["sglang", "serve", str(model), "--port", "1"]] * 2
        firsts = [0.001 * at for at in range(101)]
        sample = servers.Sample(firsts, [first + 1 for first in firsts])
        return asked, {each.name: servers.Measured(1, [], right, {asked[0].name: [sample] * 3}) for each in setups}

    monkeypatch.setattr(servers, "measure", measure)
    code, out, err = run(f"bench --load 100:11:512 --json -- sglang serve {model} --port 1")
    assert code == 0, err
    latency = json.loads(out)["loads"][0]["with"]["latency_ms"]
    assert latency["first_token"] == {"median": 50, "p99": 99} and latency["next_token"]["median"] == 100


@pytest.mark.parametrize("load", ["1:1", "0:1:1", "1:1:513", "1k:1:1"])
def test_a_bad_load_is_refused(load, run):
    code, _, err = run(f"bench --load {load} -- vllm serve model")
    assert code == 2 and "INPUT:OUTPUT:REQUESTS" in err
