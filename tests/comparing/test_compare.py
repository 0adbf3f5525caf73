"""`autotune compare`, with real children, on an engine that is made up."""

import json

import pytest

from autotune import MoEProblem
from autotune.engines.choosing import Choice
from autotune.registry import ENGINES, HOSTS
from autotune.store import choices
from autotune.store.comparisons import OURS
from tests.comparing.fake_engine import Fake
from tests.support import DEVICE

MODEL = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_attention_heads": 2, "dtype": "bfloat16"}
SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model/config.json").write_text(json.dumps({**MODEL, **SIZES}))
    return f"'{tmp_path}/my model'"


@pytest.mark.interpreter
def test_each_broken_back_end_costs_one_line_and_the_others_are_compared_and_stored(model, run, monkeypatch):
    for registry in (ENGINES, HOSTS):
        monkeypatch.setitem(registry, "vllm", Fake())
    monkeypatch.setenv("FAKE_BACK_ENDS", "SLOW QUICK WRONG CRASHES HANGS")
    code, out, err = run(f"compare {model} --engine vllm --batch-sizes 2,8 --timeout 8s")
    assert code == 0, err
    reasons = dict(line.split(": ", 2)[1:] for line in out.splitlines() if line.startswith("Not run"))
    expected = {"ABSENT": "no GPU", "WRONG": "wrong result", "CRASHES": "SIGABRT", "HANGS": "hung"}
    assert reasons.keys() == expected.keys(), out
    assert all(words in reasons[name] for name, words in expected.items()), reasons
    assert "runs SLOW without us" in out and "With --moe-backend quick, and no plugin" in out and "8*" in out
    assert out.endswith(f"AUTOTUNE_VLLM=1 vllm serve {model}\n")
    choice = Choice(Fake(), MoEProblem(4, 64, 32, 2), DEVICE, "SLOW", is_forced=False)
    assert [choice.is_ours(size) for size in (1, 8, 17)] == [False, True, False]
    rows = choices.find(choice.problem, DEVICE.name, Fake().software(choice.problem), "SLOW").rows
    assert not rows[2].gpu_times and rows[8].gpu_times.keys() == {OURS, "SLOW", "QUICK"}
    assert "ours beat SLOW in vLLM 1.0" in run("list")[1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compare {}", "or --engine vllm or sglang"),
        ("compare {} --engine transformers", "goes only with `autotune model`"),
        ("compare {} --engine vllm --device-name H200", "only plans"),
        ("compare {} --engine vllm", "needs the installed vLLM, and there is none"),
        ("compare {} --engine vllm --queries 2 --num-speculative-tokens 2", "give 2 and 3 queries"),
        ("compare {} --engine vllm --speculative-config mtp", "does not give num_speculative_tokens"),
        ("profile {}", "or --engine vllm or sglang"),
        ("bench {} --engine vllm --layers 0", "--layers 0 must be from 1"),
        ('bench {} --engine vllm --engine-flags "\'"', "cannot be read"),
        ("bench {} --engine vllm", "needs the installed vLLM, and there is none"),
    ],
)
def test_bad_input_gets_one_line(line, words, model, run, monkeypatch):
    monkeypatch.setattr("autotune.engines.engine.installed_version", lambda name: None)
    code, _, err = run(line.format(model))
    assert code == 2 and words in err.splitlines()[-1] and "Traceback" not in err


@pytest.mark.interpreter
@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "flags", "timed"), [("SLOW QUICK", "", 2), ("SLOW QUICK", "--all-backends", 3), ("QUICK", "", 2)]
)
def test_a_back_end_with_a_long_build_is_timed_only_as_the_default_or_on_request(
    names, flags, timed, model, run, monkeypatch
):
    for registry in (ENGINES, HOSTS):
        monkeypatch.setitem(registry, "vllm", Fake())
    monkeypatch.setattr(Fake, "slow_to_build", ("QUI",))
    monkeypatch.setattr("autotune.comparing.layers._USUAL_CHILDREN", 1)
    monkeypatch.setenv("FAKE_BACK_ENDS", names)
    (found,) = json.loads(run(f"compare {model} --engine vllm --batch-sizes 2 --json {flags}")[1])["comparisons"]
    assert len(found["rows"]["2"]["times"]) == timed
    assert ("--all-backends" in found["not_run"].get("QUICK", "")) == ("QUICK" not in found["rows"]["2"]["times"])
