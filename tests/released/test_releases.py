"""What each release offered and stored keeps working. A folder here was written by its release, and is never edited."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from pyarrow import parquet

import autotune
from autotune.analysis import tables
from autotune.machine import triton_series
from tests.released.documented import documented
from tests.released.interface import interface
from tests.support import HERE

FIRST = Path(__file__).parent / "v0.1"
RELEASES = sorted(Path(__file__).parent.glob("v*"))
STORED = {
    "moe,experts=4,hidden=128": autotune.MoEProblem(4, 128, 128, 2, "fp8"),
    "moe,experts=4,hidden=64": autotune.MoEProblem(4, 64, 32, 2),
    "decode": autotune.DecodeProblem(4, 2, 64),
    "mla": autotune.MLAProblem(4, 64, 32),
    "varlen": autotune.VarlenProblem(2, 2, 72, causal=True),
}


def assert_quiet(caplog):
    """The files were tuned under Triton 3.9. Under another series, one line says so."""
    notices = [] if triton_series() == "3.9" else [True]
    assert ["using one that was tuned under Triton 3.9" in text for text in caplog.messages] == notices


@pytest.fixture
def old_home(home):
    return shutil.copytree(FIRST / "home", home)


@pytest.fixture
def own_kernel(monkeypatch):
    monkeypatch.syspath_prepend(FIRST)
    return import_module("released_rms_norm")


def assert_accepts(now, then, name):
    """Every call that fitted `then` fits `now`, and means the same."""
    positional = [each for each in then if each[1].startswith("POSITIONAL")]
    assert [each[:2] for each in now[: len(positional)]] == [each[:2] for each in positional], name
    current = {each[0]: each for each in now}
    for parameter, kind, default in then:
        assert current[parameter][1] in (kind, "POSITIONAL_OR_KEYWORD"), (name, parameter)
        assert default is None or current[parameter][2] == default, (name, parameter)
    added = [each for each in now if each[0] not in {old[0] for old in then}]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_documented_name_argument_and_flag_is_still_there(release):
    then, now = documented(json.loads((release / "interface.json").read_text())), interface()
    for name, old in then["names"].items():
        if old["parameters"] or "members" not in old:
            assert_accepts(now["names"][name]["parameters"], old["parameters"], name)
        for member, parameters in old.get("members", {}).items():
            assert member in now["names"][name]["members"], f"{name}.{member}"
            assert_accepts(now["names"][name]["members"][member] or [], parameters or [], f"{name}.{member}")
    for command, flags in then["commands"].items():
        assert flags.items() <= now["commands"][command].items(), command


@pytest.mark.parametrize("start", STORED)
def test_a_config_of_each_operation_is_served(start, old_home, caplog):
    (path,) = old_home.glob(f"{start},*.json")
    for bucket, entry in json.loads(path.read_text())["buckets"].items():
        assert entry["config"].items() <= autotune.lookup(STORED[start], int(bucket), device="cpu").to_dict().items()
    assert_quiet(caplog)


def test_every_file_is_listed_as_served_and_passes_the_static_check(old_home, run):
    listed = json.loads(run("list --json --device-name 'Triton interpreter'")[1])["files"]
    assert len(listed) == 6 and all(file["served"] for file in listed)
    for path in (*(next(old_home.glob(f"{start},*.json")) for start in STORED), *FIRST.glob("vllm/E=*")):
        assert run(f"verify '{path}' --static")[0] == 0, path.name


@pytest.mark.interpreter
def test_a_space_is_searched_and_the_run_keeps_the_files_other_buckets(old_home, run):
    (path,) = old_home.glob("moe,experts=4,hidden=64,*.json")
    before = json.loads(path.read_text())
    sizes = "--experts 4 --hidden 64 --intermediate 32 --topk 2"
    code, printed, said = run(f"moe {sizes} --space {FIRST}/space.toml --batch-sizes 16 --trials 1 --json")
    assert code == 0, said
    after, (tuned,) = json.loads(path.read_text()), json.loads(printed)["problems"]
    assert (after["format"], after["buckets"]["8"], list(after["buckets"])) == (1, before["buckets"]["8"], ["8", "16"])
    assert {"op", "file", "path", "device", "buckets", "results", "unsolved", "trials", "resumed"} <= tuned.keys()
    assert {"failures", "seconds", "table"} <= tuned.keys()
    assert {"bucket", "config", "source", "time_us", "spread_us", "default_us", "limit_us", "gain", "within_noise"} <= (
        tuned["results"][0].keys()
    )
    rows, old = parquet.read_table(tuned["table"]), parquet.read_table(next(FIRST.rglob("*.parquet")))
    assert set(old.schema) <= set(rows.schema) and set(rows["phase"].to_pylist()) == {"search", "race"}


def test_trial_tables_load_whole_and_make_a_report(old_home, run, tmp_path):
    trials = autotune.load_trials()
    assert len(trials) == sum(parquet.read_metadata(path).num_rows for path in old_home.rglob("*.parquet"))
    assert sorted(len(tables.results(each)) for each in tables.runs(trials)) == [0, 1, 1, 1, 1, 1, 2]
    (interrupted,) = old_home.glob("runs/rms_norm,width=512*")
    assert run(f"report {interrupted} --out {tmp_path}/report.html")[0] == 0


def test_notes_of_missing_shapes_are_listed(old_home, run):
    assert [problem["command"] for problem in json.loads(run("missing --json")[1])["problems"]] == [
        "autotune decode --heads 4 --kv-heads 2 --head-dim 32 --page-size 16 --window 9 --dtype bf16 "
        "--max-requests 1024",
        "autotune moe --experts 2 --hidden 64 --intermediate 32 --topk 2 --dtype bf16",
    ]


@pytest.mark.interpreter
def test_a_users_kernel_is_served_its_config(old_home, own_kernel, caplog):
    stored = json.loads(next(old_home.glob("rms_norm,*.json")).read_text())["buckets"]["1"]["config"]
    assert autotune.lookup(own_kernel.RmsNorm(256), 1).to_dict() == stored
    assert own_kernel.rms_norm(torch.full((1, 256), 5.0, device=HERE)).round().eq(1).all()
    assert_quiet(caplog)


@pytest.mark.interpreter
def test_an_interrupted_journal_still_opens_and_its_best_config_is_tried_first(old_home, own_kernel):
    (journal,) = old_home.glob("runs/rms_norm,width=512*/*.journal")
    before, phases = journal.read_bytes(), set()
    old = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(journal)))).trials
    target = own_kernel.RmsNormTarget(own_kernel.RmsNorm(512))
    result = autotune.tune(target, buckets=[1], trials=4, seed=5, progress=lambda state: phases.add(state.phase))
    assert (len(old), result.resumed, phases) == (4, 0, {"search", "race"})
    assert journal.read_bytes() == before and result.journal.parent == journal.parent
    best = min(old[1:], key=lambda trial: trial.value)  # the first is the default
    assert best.params in map(json.loads, autotune.load_trials(result.table)["config"])
