import base64
import csv
import json
import re
import shutil

import pyarrow as pa
import pytest
from pyarrow import parquet

import autotune
from autotune.analysis import plots, tables
from tests.search.broken import broken
from tests.support import ROOT

REAL = ROOT / "notebooks/data/qwen3-next-fp8-h100.parquet"


def altered(path, **values):
    table = parquet.read_table(REAL)
    rows = [{**row, **{name: value(row) for name, value in values.items()}} for row in table.to_pylist()]
    parquet.write_table(pa.Table.from_pylist(rows, table.schema), path)
    return path


@pytest.mark.extra
def test_a_run_loads_with_its_failures_and_its_final_selection_and_opens_in_the_dashboard(tmp_path):
    result = autotune.tune(broken(tmp_path, ["none", "wrong"]), trials=4)
    trials = autotune.load_trials()
    assert tables.failures(trials).to_dict() == {"wrong_result": 1}
    assert set(trials["config_fault"]) == {"none", "wrong"}
    raced = tables.results(trials)
    assert raced["gain"].to_dict() == pytest.approx({winner.bucket: winner.gain for winner in result.winners})

    dashboard = pytest.importorskip("optuna_dashboard")
    from wsgiref.util import setup_testing_defaults

    from optuna.storages.journal import JournalFileBackend, JournalStorage

    setup_testing_defaults(request := {"PATH_INFO": "/api/studies/0"})
    app = dashboard.wsgi(JournalStorage(JournalFileBackend(str(result.journal))))
    assert len(json.loads(b"".join(app(request, lambda *response: None)))["trials"]) == result.trials


def test_the_shipped_trials_are_those_of_the_shipped_config():
    (path,) = (ROOT / "configs").glob("moe,experts=512,hidden=2048,intermediate=512,*fp8*H100*")
    entries, raced = json.loads(path.read_text())["buckets"], tables.results(autotune.load_trials(REAL))
    assert {str(bucket): json.loads(config) for bucket, config in raced["config"].items()} == {
        bucket: entry["config"] for bucket, entry in entries.items()
    }


def test_bad_files_are_named_and_the_other_runs_still_load(tmp_path, caplog):
    shutil.copy(REAL, tmp_path)
    (tmp_path / "empty.parquet").touch()
    (tmp_path / "cut.parquet").write_bytes(REAL.read_bytes()[:5000])
    parquet.write_table(pa.table({"a": [1]}), tmp_path / "foreign.parquet")
    later = parquet.read_table(REAL).replace_schema_metadata({"autotune_trials_format": "2"})
    parquet.write_table(later, tmp_path / "later.parquet")
    assert len(autotune.load_trials(tmp_path)) == parquet.read_metadata(REAL).num_rows
    expected = {"cut": "cut short", "empty": "empty", "foreign": "not a table of", "later": "Upgrade"}
    for record, (name, words) in zip(caplog.records, expected.items(), strict=True):
        assert f"{name}.parquet" in record.getMessage() and words in record.getMessage()


def test_with_no_runs_the_frame_is_empty_and_the_report_says_what_to_do(run, tmp_path):
    assert autotune.load_trials().empty and "time_us" in autotune.load_trials()
    code, _, said = run(f"report --out {tmp_path}/report.html")
    assert code == 2 and "Tune something first" in said


def test_runs_that_give_one_name_values_of_two_types_load_together(tmp_path):
    other = altered(tmp_path / "a.parquet", config=lambda row: '{"block_m": "auto"}')
    assert {"auto", "16"} <= set(autotune.load_trials([REAL, other])["config_block_m"].dropna())


def test_importance_finds_the_choice_that_sets_the_time(tmp_path):
    path = altered(tmp_path / "a.parquet", time_us=lambda row: 10.0 + json.loads(row["config"]).get("down_warps", 99))
    assert tables.importance(autotune.load_trials(path), 1024)["down_warps"] > 0.99


def test_the_report_is_one_file_in_which_names_stay_text(run, tmp_path):
    name = '=HYPERLINK("x")<script>alert(1)</script>$\\oops$'
    other = altered(tmp_path / "other.parquet", device=lambda row: name)
    code, _, said = run(f"report {other} {REAL} --out {tmp_path}/report.html --csv {tmp_path}/trials.csv")
    assert code == 0, said
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == page.count("<figcaption>") == 6 + 7  # the second run is also set against the first
    assert all(base64.b64decode(each.removeprefix("data:image/png;base64,"))[1:4] == b"PNG" for each in sources)
    with (tmp_path / "trials.csv").open(newline="") as file:
        assert {row["device"] for row in csv.DictReader(file)} == {f"'{name}", "NVIDIA H100 80GB HBM3"}


def test_a_roofline_is_readable_where_the_intensity_hardly_varies_as_in_decode():
    run = autotune.load_trials(REAL)
    run["bytes"] = run["operations"] / (8 - 1e-5 * run["bucket"])
    (axes,) = plots.roofline(run).axes
    axes.figure.draw_without_rendering()
    low, high = axes.get_xlim()
    labels = [tick.get_text() for tick in axes.get_xticklabels(which="both") if low < tick.get_position()[0] < high]
    assert list(filter(None, labels)) == ["5", "10"] and len(axes.texts) > 3
