"""The benchmarks that can rehearse without a GPU write whole tables. No time is judged."""

import csv
import importlib

import pyarrow as pa
import pytest
from pyarrow import parquet

from autotune.search.replay import ReplayRunner, Sweep
from tests.support import ROOT, python

pytestmark = pytest.mark.interpreter


def rows_of(script, flags, folder):
    ran = python(ROOT / "benchmarks" / script, *flags.split(), "--csv", folder / "rows.csv", TRITON_INTERPRET="1")
    assert ran.returncode == 0 and "only rehearses" in ran.stdout, ran.stderr[-3000:]
    return list(csv.DictReader((folder / "rows.csv").read_text().splitlines()))


def test_a_users_kernel_is_raced_against_tritons_own_choice(tmp_path):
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


def test_transformers_decodes_on_our_kernels_and_on_each_of_its_own(tmp_path):
    pytest.importorskip("transformers")
    rows = rows_of("in_transformers.py", "--layers 1 --batches 2 --prompt 3 --steps 1 --rounds 1", tmp_path)
    both = [f"{name}, {mode}" for mode in ("plain", "compiled") for name in ("grouped_mm", "batched_mm", "ours")]
    assert [row["entrant"] for row in rows] == ["eager, plain", *both]
