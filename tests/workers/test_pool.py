"""The real search and pool, over replays of a recorded sweep."""

import math
from dataclasses import replace

import pytest

import autotune
from autotune.measure.results import Outcome, Timing
from autotune.search.bucket_sampler import BucketSampler
from autotune.search.history import History
from autotune.search.selection import Selection, Winner, drift, side_by_side
from autotune.search.space import load_space
from autotune.search.study import Search
from autotune.workers.pool import LostError, PoolRunner
from benchmarks.replay import ReplayRunner, Sweep
from tests.support import ROOT

SWEEP = Sweep.read(ROOT / "benchmarks/sweeps/qwen3-next-fp8-tp4.parquet", 4)
QUICK = replace(SWEEP, outcomes={config: replace(each, compile_s=0.01) for config, each in SWEEP.outcomes.items()})


class Fragile(ReplayRunner):
    def __init__(self, trials=math.inf, finals=math.inf):
        super().__init__(QUICK, 2, waits=True)
        self.left = {"submit": trials, "final": finals}

    def submit(self, *args):
        self.left["submit"] -= 1
        super().submit(*args)

    def collect(self, timeout_s):
        if self.left["submit"] < 0:
            raise LostError("unplugged")
        return super().collect(timeout_s)

    def head_to_head(self, *args):
        self.left["final"] -= 1
        if self.left["final"] < 0:
            raise LostError("unplugged")
        return super().head_to_head(*args)


def search(runner, trials):
    problem, history = autotune.VllmProblem(), History(SWEEP.buckets)
    space = load_space(ROOT / "search_spaces/moe-vllm.toml", problem)
    Search(space, history, BucketSampler(space, history, 0), runner, id).run(trials, math.inf)
    return history


def test_a_replay_gives_the_recorded_times_and_counts_the_recorded_costs():
    history = search(runner := ReplayRunner(SWEEP, 1), 10)
    for outcome in history.outcomes:
        assert outcome.timings.items() <= SWEEP.outcomes[outcome.config].timings.items()
    assert runner.now() == pytest.approx(sum(outcome.compile_s for outcome in history.outcomes), rel=0.01)


def test_members_lost_in_the_search_and_in_the_final_selection_cost_no_trial_and_no_bucket(caplog):
    pool = PoolRunner([Fragile(), Fragile(trials=5), Fragile(finals=0)])
    history = search(pool, 40)
    assert len({outcome.config for outcome in history.outcomes}) == 40 and pool.width == 2
    final = Selection(pool, history, id)
    winners = side_by_side(lambda at: final.decide(at, history.best(at, 9)[-1], None, [], 4), SWEEP.buckets, pool.width)
    assert [winner.timing.time_us for winner in winners] == [history.best_us(at) for at in SWEEP.buckets]
    assert pool.width == 1 and caplog.text.count("a worker was lost") == 2


def test_losing_all_members_says_how_to_go_on():
    with pytest.raises(autotune.AutotuneError, match="finished trials are kept"):
        search(PoolRunner([Fragile(trials=3), Fragile(trials=3)]), 40)


@pytest.mark.parametrize(("final", "words"), [(Timing(102, 1), None), (Timing(120), "+20%"), (Timing(100, 9), "9%")])
def test_drift_between_the_search_and_the_final_selection_is_told(final, words):
    config, history = next(iter(SWEEP.outcomes)), History([1])
    history.add(Outcome(config, {1: Timing(100)}))
    said = drift([Winner(1, config, final, None, None, "search")], history)
    assert said is None if words is None else words in said
