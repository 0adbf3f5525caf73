"""Several runs that share one device."""

import json
import os
import time
from contextlib import closing
from itertools import pairwise

import psutil
import pytest

import autotune
from autotune import machine
from autotune.cli.options import Shared
from autotune.cli.tuning import run_jobs
from autotune.errors import AutotuneError
from autotune.moe.target import MoETarget
from autotune.search import overlap
from autotune.workers.group import LocalGroup
from autotune.workers.supervisor import Call, Death, Supervised, call_all
from autotune.workers.turns import LOCK
from tests.search.broken import broken
from tests.support import DEVICE


class Sleeper:
    def sleep(self, seconds):
        began = time.time()
        time.sleep(seconds)
        return began, time.time()

    def die(self):
        os.abort()

    def is_spent(self):
        return False


@pytest.fixture
def roomy(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda device: 80 << 30)
    monkeypatch.setattr(overlap, "spare_cores", lambda gpus: 4)


def test_workers_take_turns_and_neither_a_wait_nor_another_ones_death_is_held_against_one(tmp_path):
    children = [Supervised(Sleeper, (), {LOCK: str(tmp_path / "lock")}) for _ in range(4)]
    calls = [Call("die", (), 60), *[Call("sleep", (0.6,), 1.1)] * 3]
    results = call_all(dict(zip(children, calls, strict=True)))
    for child in children:
        child.stop()
    assert isinstance(results.pop(children[0]), Death)
    assert all(first[1] <= second[0] for first, second in pairwise(sorted(results.values())))


def test_a_target_that_needs_much_of_the_memory_runs_alone(roomy):
    small, other, huge = (MoETarget(autotune.MoEProblem(experts, 7168, 2048, 8)) for experts in (8, 16, 256))
    assert overlap.fit_side_by_side(LocalGroup([DEVICE]), dict.fromkeys([small, huge, other], 64)) == [small, other]
    assert overlap.fit_side_by_side(LocalGroup([DEVICE]), dict.fromkeys([small, huge], 64)) == []


@pytest.mark.slow
def test_results_come_in_the_plans_order_and_one_runs_fault_stops_no_other(roomy, tmp_path, capsys):
    for name in "abc":
        (tmp_path / name).mkdir()
    slow, quick = broken(tmp_path / "a", ["none"], pause_s=2, width=1), broken(tmp_path / "b", ["none"], width=2)
    wrong = broken(tmp_path / "c", ["wrong"], default_fault="wrong")
    with pytest.raises(AutotuneError, match="No config was right"):
        run_jobs(dict.fromkeys([slow, wrong, quick], (4,)), Shared(trials=1, as_json=True))
    printed, said = capsys.readouterr()
    assert [each["width"] for each in json.loads(printed)["problems"]] == [1, 2]
    assert said.rindex("Tuning") < said.index("final selection")
    assert not psutil.Process().children()


@pytest.mark.slow
def test_when_the_command_stops_so_do_all_runs(tmp_path):
    endless = broken(tmp_path, ["compile_hang"])

    def tune(target, share):
        if target is endless:
            return autotune.tune(target, device=share.group, jobs=1, progress=lambda state: share.check())
        time.sleep(1)

    with closing(overlap.side_by_side(LocalGroup([DEVICE]), [endless, "quick"], tune)) as ending:
        assert next(ending)[0] == "quick"
    assert not psutil.Process().children()
