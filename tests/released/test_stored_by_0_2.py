"""The kinds of file that 0.2 added keep opening whole. The H100's two are copies of those that it shipped."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from pyarrow import parquet

import autotune
from autotune.machine import triton_series
from autotune.store import choices, schema
from autotune.store.comparisons import Software

RELEASE = Path(__file__).parent / "v0.2"
STORED = {
    "moe": autotune.MoEProblem(4, 128, 128, 2, "mxfp4", activation="swigluoai", swiglu_limit=7.0),
    "sparse-mla": autotune.SparseMLAProblem(heads=4, latent=64, rope=32, topk=64),
}


@pytest.fixture
def old_home(home):
    return shutil.copytree(RELEASE / "home", home)


@pytest.mark.parametrize("op", STORED)
def test_a_config_is_served(op, old_home):
    (path,) = old_home.glob(f"{op},*.json")
    ((bucket, entry),) = json.loads(path.read_text())["buckets"].items()
    assert entry["config"].items() <= autotune.lookup(STORED[op], int(bucket), device="cpu").to_dict().items()


def test_every_config_is_listed_as_served_and_passes_the_static_check(old_home, run):
    listed = json.loads(run("list --json --device-name 'Triton interpreter'")[1])["files"]
    assert sorted(file["served"] for file in listed if file["served"]) == [[1], [2]]
    for path in (next(old_home.glob(f"{op},*.json")) for op in STORED):
        assert run(f"verify '{path}' --static")[0] == 0, path.name


@pytest.mark.parametrize(
    ("series", "served", "notes"),
    [
        ("3.8", [64, 256, 1024, 4096, 16384], []),
        (
            "3.6",
            [],
            [
                "not usable here: bucket 64: the structure hopper needs Triton 3.8 or later.",
                "stale: tuned with Triton 3.8.0, and this is 3.6",
            ],
        ),
    ],
)
def test_a_config_for_hopper_is_served_where_triton_can_compile_it(series, served, notes, old_home, run, use_triton):
    use_triton(series)
    listed = json.loads(run("list --json --device-name 'NVIDIA H100 80GB HBM3'")[1])["files"]
    (file,) = (file for file in listed if Path(file["path"]).name.startswith("varlen"))
    assert (file["served"], file["notes"]) == (served, notes)


def test_the_entries_of_other_triton_series_and_of_kinds_of_batch_are_read(old_home):
    moe, varlen = (schema.read(next(old_home.glob(f"{op},*.json"))) for op in ("moe", "varlen"))
    assert [entry.provenance.triton for entry in moe.versions[2]] == ["3.9.0", "3.8.0"]
    assert {kind: config["head_group"] for kind, config in varlen.entries[1024].kinds.items()} == {
        "cached": 4,
        "mixed": 4,
    }


def test_a_choice_gives_ours_the_steps_that_it_won(old_home):
    problem = autotune.VarlenProblem(32, 4, 128, causal=True, page_size=64)
    found = choices.find(problem, "NVIDIA H100 80GB HBM3", Software("vllm", "0.36.0", "3.8", 2), "FLASH_ATTN")
    assert found.won("FLASH_ATTN") == [(tokens, "mixed") for tokens in (64, 256, 1024, 4096)]
    assert all(row.gpu_times.keys() == row.times.keys() for row in found.rows.values())


def test_a_replaced_file_is_restored(old_home, run):
    (path,), (kept,) = old_home.glob("moe,*.json"), old_home.glob("replaced/1/*")
    before = kept.read_bytes()
    assert run(f"restore '{path}'")[0] == 0 and path.read_bytes() == before


def test_a_note_of_a_missing_comparison_is_listed(old_home, run):
    (problem,) = json.loads(run("missing --json")[1])["problems"]
    assert (problem["engine"], problem["op"], problem["experts"]) == ("vllm", "moe", 2)


def test_trial_tables_load_whole(old_home):
    rows = [parquet.read_metadata(path).num_rows for path in old_home.rglob("*.parquet")]
    assert len(rows) == 4 and len(autotune.load_trials()) == sum(rows)


@pytest.mark.interpreter
@pytest.mark.skipif(triton_series() != "3.9", reason="the winner is of Triton 3.9, and is stale under another series")
def test_a_decorated_kernel_is_served_its_winner_without_tuning(old_home, monkeypatch):
    monkeypatch.syspath_prepend(RELEASE)
    module, trials = import_module("released_double"), len(autotune.load_trials())
    assert module.double(torch.arange(200.0)).equal(2 * torch.arange(200.0))
    assert module.kernel.best_config.kwargs == {"BLOCK": 128} and len(autotune.load_trials()) == trials
