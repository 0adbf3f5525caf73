"""The benchmarks that can run without a GPU write whole tables. No time is judged."""

import csv
import importlib
import json
import socket
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from autotune import MoEProblem
from autotune import device as devices
from autotune.store import schema
from benchmarks.replay import ReplayRunner, Sweep
from tests.support import ROOT, python

pytestmark = pytest.mark.interpreter


def rows_of(script, flags, folder):
    ran = python(ROOT / "benchmarks" / script, *flags.split(), "--csv", folder / "rows.csv", TRITON_INTERPRET="1")
    assert ran.returncode == 0 and "only tries" in ran.stdout, ran.stderr[-3000:]
    return list(csv.DictReader((folder / "rows.csv").read_text().splitlines()))


@pytest.mark.slow
def test_a_users_kernel_is_timed_against_tritons_own_choice(tmp_path):
    (row,) = rows_of("own_kernel.py", "--rows 2 --width 300", tmp_path)
    assert row["rows"] == "2" and {"ours_us", "triton_us", "ours_tuning_s", "triton_tuning_s"} <= row.keys()


def test_a_recorded_sweep_reads_back_as_it_was_measured(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script, source = (
        importlib.import_module("sweep"),
        Sweep.read(ROOT / "benchmarks/sweeps/mixtral-bf16-tp2.parquet", 2),
    )
    dropped, *fitting = source.outcomes
    rows = list(script.rows_of(dropped, source.buckets, None))
    for outcome in script.measure_all(ReplayRunner(source, 4), fitting, source.buckets):
        rows += script.rows_of(outcome.config, source.buckets, outcome)
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "sweep.parquet")
    outcomes = dict(Sweep.read(tmp_path / "sweep.parquet").outcomes)
    assert outcomes.pop(dropped).failure.status == "dropped"
    assert outcomes == {config: source.outcomes[config] for config in fitting}


def test_a_whole_engines_run_replaces_only_that_of_as_many_layers(tmp_path):
    run = {"model": "a/b", "engine": "e", "device": "c", "kv_cache_tokens": {"without": 1, "with": 1}, "gain": 1.0}
    for layers, gain in ((2, 0.5), (4, 1.5), (2, 1.25)):
        load = {"load": "prompt", "gain": gain, "gain_uncertainty": 0.1, "is_slower": False}
        whole = {**run, "layers": layers, "loads": [load], "log_probabilities": {"median": 0.0}}
        (tmp_path / "run.json").write_text(json.dumps(whole))
        ran = python(ROOT / "benchmarks/whole_engine.py", tmp_path / "run.json", "--csv", tmp_path / "rows.csv")
        assert ran.returncode == 0, ran.stderr
    rows = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert [(row["layers"], row["gain"]) for row in rows] == [("4", "1.5"), ("2", "1.25")]


@pytest.mark.slow
def test_a_servers_start_is_timed_until_it_answers_on_each_side(tmp_path):
    (tmp_path / "health").touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    server = [sys.executable, "-m", "http.server", port, "--bind", "127.0.0.1", "--directory", str(tmp_path)]
    ran = python(ROOT / "benchmarks/start_time.py", "--port", port, "--csv", tmp_path / "rows.csv", "--", *server)
    assert ran.returncode == 0 and ran.stderr.count('"GET /health HTTP/1.1" 200') == 5, ran.stderr
    rows = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert [row["side"] for row in rows] == ["without", "with"]


@pytest.mark.extra
def test_transformers_decodes_on_our_kernels_and_on_each_of_its_own(tmp_path):
    pytest.importorskip("transformers")
    rows = rows_of("in_transformers.py", "--layers 1 --batches 2 --prompt 3 --steps 1 --rounds 1", tmp_path)
    both = [f"{name}, {mode}" for mode in ("plain", "compiled") for name in ("grouped_mm", "batched_mm", "ours")]
    assert [row["entrant"] for row in rows] == ["eager, plain", *both]


@pytest.mark.slow
def test_the_files_of_two_runs_are_timed_in_the_buckets_that_both_hold(tmp_path):
    problem = MoEProblem(4, 128, 128, 2, "fp8")
    device, files = devices.select("cpu"), []
    for name, buckets in (("long", (1, 64)), ("short", (64,))):
        entries = {tokens: schema.Entry(problem.default_config(tokens, device).to_dict()) for tokens in buckets}
        files.append(schema.merge(tmp_path / name, problem, device.name, entries)[0])
    (row,) = rows_of("moe_files.py", " ".join(map(str, files)), tmp_path)
    assert row["tokens"] == "64" and {"long_us", "short_us"} <= row.keys()
