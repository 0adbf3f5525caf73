"""The kinds of file that 0.3 added keep opening whole. The H100's configs and choices are copies of shipped ones."""

import json
import shutil
from pathlib import Path

import pytest
from pyarrow import parquet

import autotune
from autotune.store import choices
from autotune.store.comparisons import Software
from autotune.store.loader import Loader
from tests.support import H100

RELEASE = Path(__file__).parent / "v0.3"
PROJECTION = autotune.LinearProblem(5120, 2048, "fp8")
STORED = [
    PROJECTION,
    autotune.NormProblem(2048, fp8=True),
    autotune.RopeProblem(32, 4, 128),
    autotune.RouteProblem(256, 8, "sigmoid", bias=True, groups=8, topk_groups=4),
    autotune.ActivateProblem(512, gate_width=2048),
    autotune.DeltaProblem(16, 32, 128, 128, state_dtype="bf16"),
    autotune.MoEProblem(128, 2880, 2880, 4, "mxfp4", activation="swigluoai", bias=True, activation_dtype="fp8"),
]


@pytest.fixture
def old_home(home):
    return shutil.copytree(RELEASE / "home", home)


@pytest.mark.parametrize("problem", STORED, ids=lambda problem: problem.op)
def test_every_entry_of_a_config_is_served(problem, old_home, use_triton):
    use_triton("3.8")
    (path,) = old_home.glob(f"{problem.op},*H100*")
    loader = Loader(problem, H100, [old_home])
    for bucket, entry in json.loads(path.read_text())["buckets"].items():
        served = loader.serve(int(bucket))
        assert served.path == path and entry["config"].items() <= served.config.to_dict().items()
        assert served.entry.kinds == entry.get("kinds", {})


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.36.0"), ("sglang", "1.0.1")])
def test_a_choice_is_found_with_its_libraries(engine, version, old_home):
    found = choices.find(PROJECTION, H100.name, Software(engine, version, "3.8", 1), None)
    assert found.software.libraries["flashinfer-python"] == "0.7.6.post1"
    assert {bucket for bucket, _ in found.won(found.default)} == {1, 2, 4, 8, 16, 32, 64}


def test_a_profile_is_drawn(old_home, run, tmp_path):
    (path,) = old_home.glob("runs/*.profile.json")
    assert run(f"report '{path}' --out {tmp_path / 'page.html'}")[0] == 0
    assert (tmp_path / "page.html").read_text().count("<img") == 4


def test_its_runs_are_undone_in_turn(old_home, run):
    for record in old_home.glob("runs-to-undo/*"):  # They name their files by the folder in which they were written.
        record.write_text(record.read_text().replace("/srv/autotune", str(old_home)))
    (path,) = old_home.glob("linear,n=32,*.json")
    assert run("restore")[0] == 0 and list(json.loads(path.read_text())["buckets"]) == ["1"]
    assert run("restore")[0] == 0 and not path.exists()


def test_trial_tables_load_whole(old_home):
    rows = [parquet.read_metadata(path).num_rows for path in old_home.rglob("*.parquet")]
    assert len(rows) == 2 and len(autotune.load_trials()) == sum(rows)
