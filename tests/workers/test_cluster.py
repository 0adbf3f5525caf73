"""A real Ray cluster on loopback, whose workers run the interpreter."""

import json

import psutil
import pytest

import autotune
from tests.search.broken import broken
from tests.search.test_faults import is_gone, wait_until
from tests.support import ROOT, cli, user_environment

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.interpreter, pytest.mark.extra]


@pytest.mark.slow
def test_a_worker_that_is_killed_mid_run_costs_no_trial_and_leaves_no_child(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", user_environment()["PYTHONPATH"])
    monkeypatch.chdir(ROOT)
    killed = []

    def kill_one(state):
        if state.done >= 2 and not killed:
            ours = psutil.Process().children(recursive=True)
            workers = [each for each in ours if not is_gone(each) and "autotune.workers.child" in each.cmdline()]
            agent = workers[0].parent()
            killed.extend([agent, *workers])
            agent.kill()

    target = broken(tmp_path, ["none"], range(1, 12), pause_s=0.5)
    result = autotune.tune(target, ray="local", jobs=1, trials=11, progress=kill_one)
    assert len(killed) == 5 and "a worker was lost" in caplog.text
    assert (result.trials, dict(result.failures), len(result.winners)) == (12, {}, 2)
    wait_until(lambda: all(map(is_gone, killed)))


@pytest.mark.slow
@pytest.mark.release
def test_the_command_runs_on_a_cluster():
    ran = cli("moe", "--ray", "local", "--trials", "2", "--batch-sizes", "4", "--json")
    assert ran.returncode == 0, ran.stderr
    assert [result["bucket"] for result in json.loads(ran.stdout)["problems"][0]["results"]] == [4]
