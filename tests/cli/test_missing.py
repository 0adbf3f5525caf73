"""Run your model, run one command, run your model again."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import autotune
from autotune.store import missing
from tests.moe.test_op import arguments
from tests.support import DEVICE, H100

PROBLEM = autotune.MoEProblem(2, 64, 32, 2)


def listed(run):
    return [problem["command"] for problem in json.loads(run("missing --json")[1])["problems"]]


def test_a_shape_that_was_served_untuned_is_listed_once_then_tuned_then_served(run, caplog):
    assert listed(run) == []
    for _ in range(2):
        autotune.fused_moe(**arguments(3, PROBLEM))
        autotune.reload()
    assert listed(run) == [PROBLEM.command()]
    assert run("missing --tune --trials 1")[0] == 0
    caplog.clear()
    autotune.fused_moe(**arguments(3, PROBLEM))
    assert caplog.records == [] and listed(run) == []


def test_notes_written_side_by_side_stay_whole_and_keep_the_largest_size(run):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda size: missing.note(PROBLEM, H100.name, size), [20_000, *range(1, 60)]))
    assert listed(run) == [f"{PROBLEM.command()} --max-tokens 32768"]
    assert len(list(missing.folder().iterdir())) == 2


def test_a_home_that_cannot_be_written_costs_no_call(home):
    home.write_text("a file is in the way")
    assert autotune.fused_moe(**arguments(1, PROBLEM)).isfinite().all()


def test_another_gpus_note_and_a_damaged_one_are_named_and_left(run):
    missing.note(PROBLEM, "NVIDIA GB10", 1)
    (missing.folder() / "torn.json").write_text("{")
    code, _, said = run("missing --tune")
    assert code == 0 and "torn.json" in said and f"served on NVIDIA GB10, and this is {DEVICE.name}" in said
    assert len(listed(run)) == 1


def test_the_activation_that_ran_is_the_one_to_tune(run):
    autotune.fused_moe(**arguments(3, PROBLEM) | {"activation": "gelu"})
    (command,) = listed(run)
    assert "--activation gelu" in command


@pytest.mark.parametrize(
    "changes",
    [
        {"shape": {"ungated": {"a": 1}}},
        {"shape": {"hidden": 10**400}},
        {"shape": []},
        {"device": "\ud800"},
        {"device": ""},
        {"size": "9"},
        {"op": ["moe"]},
    ],
    ids=lambda changes: ascii(changes)[:30],
)
def test_an_odd_note_is_left_out_with_a_warning(changes, run):
    missing.note(PROBLEM, H100.name, 1)
    (path,) = missing.folder().iterdir()
    path.with_name("odd.json").write_text(json.dumps(json.loads(path.read_text()) | changes))
    code, printed, said = run("missing")
    assert code == 0 and "odd.json" in said and "left out" in said and PROBLEM.command() in printed


def test_a_note_that_cannot_be_written_travels_in_its_command(home, run, monkeypatch, tmp_path):
    home.write_text("a file is in the way")
    command = missing.note(PROBLEM, H100.name, 64, "vllm", "TRITON")
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "elsewhere"))
    printed = run(command.removeprefix("autotune ").replace("--tune", "--json"))[1]
    assert [(each["engine"], each["experts"]) for each in json.loads(printed)["problems"]] == [("vllm", 2)]


@pytest.mark.parametrize("note", ["{", "[]", '{"engine": "../elsewhere"}', '{"engine": []}'])
def test_a_note_that_was_pasted_wrongly_is_refused(note, run):
    code, _, said = run(f"missing --note '{note}'")
    assert code == 2 and "Paste" in said
