"""Real children, really broken."""

import json
import signal
import subprocess
import sys
import time

import optuna
import psutil
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from pyarrow import parquet

import autotune
from tests.search.broken import Choice, broken
from tests.support import DEVICE, user_environment


def failures(table):
    rows = parquet.read_table(table).to_pylist()
    return {json.loads(row["config"])["fault"]: (row["status"], row["cause"]) for row in rows if row["status"] != "ok"}


@pytest.mark.slow
def test_each_kind_of_fault_is_recorded_and_skipped(tmp_path):
    expected = {
        "wrong": ("wrong_result", "rows are off by over 0.01"),
        "unwritten": ("wrong_result", "row 0 by inf"),
        "refused": ("compile_error", "this one does not compile"),
        "abort": ("compiler_crash", "SIGABRT: LLVM ERROR: deliberately"),
        "shared": ("out_of_shared_memory", "bytes of shared memory"),
        "illegal": ("crash", "SIGSEGV") if DEVICE.is_interpreter else ("illegal_access", "illegal"),
    }
    result = autotune.tune(broken(tmp_path, ["none", *expected]), trials=20)
    found = failures(result.table)
    assert {fault: status for fault, (status, _) in found.items()} == {f: status for f, (status, _) in expected.items()}
    for fault, (_, words) in expected.items():
        assert words in found[fault][1]
    assert [winner.config.fault for winner in result.winners] == ["none", "none"]
    assert not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_hang_in_the_compiler_or_the_kernel_is_ended(tmp_path):
    result = autotune.tune(broken(tmp_path, ["none", "hang", "compile_hang"]), trials=20, timeout_s=10)
    assert failures(result.table) == dict.fromkeys(["hang", "compile_hang"], ("timeout", "no answer in 10 s"))
    assert [winner.config for winner in result.winners] == [Choice("none", 1)] * 2
    assert not psutil.Process().children()


@pytest.mark.interpreter
def test_a_winner_that_is_wrong_only_at_an_odd_size_loses(tmp_path):
    result = autotune.tune(broken(tmp_path, ["wrong_when_odd"]), buckets=[16])
    assert [(winner.source, winner.within_noise) for winner in result.winners] == [("default", True)]
    assert "batch of 13" in failures(result.table)["wrong_when_odd"][1]


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_failing_default_is_replaced_and_nothing_wrong_is_ever_written(tmp_path):
    with pytest.raises(autotune.AutotuneError, match=r"No config was right.*wrong_result"):
        autotune.tune(broken(tmp_path, ["unwritten"], default_fault="wrong"), out=tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.json"))
    result = autotune.tune(broken(tmp_path, ["none"], default_fault="wrong"), buckets=[4])
    assert [(winner.config, winner.default) for winner in result.winners] == [(Choice("none", 1), None)]


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill-9"])
@pytest.mark.slow
def test_the_same_command_resumes_and_no_child_is_left(stop, code, tmp_path, home):
    program = (
        "import signal; signal.signal(2, signal.default_int_handler); from tests.search.broken import *; command()"
    )
    command = [sys.executable, "-c", program, str(tmp_path)]
    options = {"env": user_environment(), "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    first = subprocess.Popen(command, **options)
    wait_until(lambda: sum(path.read_text().count("timings") for path in home.rglob("*.journal")) >= 3)
    children = psutil.Process(first.pid).children(recursive=True)
    first.send_signal(stop)
    said = first.communicate()[1]
    assert first.returncode == code and "Traceback" not in said
    assert len(children) >= 2
    wait_until(lambda: all(map(is_gone, children)))

    (journal,) = home.rglob("*.journal")
    finished = journal.read_text().count("timings")
    with journal.open("a") as file:
        file.write('{"op_code": 4, "torn in the mid')
    second = subprocess.run(command, **options)
    (run,) = json.loads(second.stdout)["problems"]
    assert 3 <= run["resumed"] == finished < run["trials"] == 11
    trials = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(journal)))).trials
    assert sorted(trial.user_attrs["config"]["variant"] for trial in trials) == list(range(11))
