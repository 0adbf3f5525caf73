"""The search on a made-up landscape, whose best configs are known."""

import math
from statistics import median

from autotune import EngineTarget, MoEProblem, MoETarget, VllmProblem
from autotune.engines.tuned.moe.vllm import VllmConfig
from autotune.measure.results import Outcome, Timing
from autotune.moe.config import TiledConfig
from autotune.search.history import History
from autotune.search.plan import make_plan
from autotune.search.samplers import make_sampler
from autotune.search.study import Search
from autotune.search.surrogate import Encoded, likeness
from benchmarks.replay import ReplayRunner, Sweep
from tests.support import H100, ROOT

BEST = {
    128: {"block_m": 16, "up_block_n": 64, "up_stages": 5, "down_walk": 1, "down_block_k": 256},
    4096: {"block_m": 32, "up_block_n": 128, "up_stages": 3, "down_walk": 16, "down_block_k": 64},
}


def time_us(config, bucket):
    return bucket * (
        1 + 0.1 * sum(abs(math.log2(getattr(config, name, 1) / best)) for name, best in BEST[bucket].items())
    )


class Landscape:
    capacity, width = 8, 1

    def __init__(self):
        self.queue, self.clock, self.abandoned = [], 0, None

    def now(self):
        return self.clock

    def submit(self, config, cutoffs_us):
        timings = {bucket: Timing(time_us(config, bucket)) for bucket in cutoffs_us}
        self.queue.append(Outcome(config, timings, measure_s=1))

    def collect(self, timeout_s):
        self.clock += 1
        return [self.queue.pop(0)] if self.queue else []  # the sampler may have proposed only what was refused

    def abandon(self):
        self.abandoned, self.queue = self.queue, []


def search(trials, deadline=math.inf, seed=0, runner=None, sampler="bucket"):
    plan = make_plan(MoETarget(MoEProblem(dtype="fp8")), H100, list(BEST), None, None)
    history, problem = History(plan.buckets, plan.feasible_at), plan.target.problem
    run = Search(
        plan.space, history, make_sampler(sampler, plan.space, history, seed, False), runner or Landscape(), id
    )
    run.require({problem.default_config(bucket, H100): [bucket] for bucket in BEST})
    run.run(trials, deadline)
    return plan, history


def test_finds_each_buckets_own_best_among_millions_trying_only_feasible_configs_once():
    plan, history = search(160)
    assert plan.space.structures[TiledConfig].size > 10**7
    assert {bucket: history.best_us(bucket) for bucket in BEST} == {128: 128, 4096: 4096}
    assert len({outcome.config for outcome in history.outcomes}) == len(history.outcomes) == 162
    assert all(plan.feasible(outcome.config, bucket) for outcome in history.outcomes[2:] for bucket in outcome.timings)


def test_a_deadline_ends_the_search_but_the_defaults_are_always_tried():
    assert len(search(1000, deadline=9)[1].outcomes) == 9
    assert len(search(1000, deadline=0)[1].outcomes) == 2


def test_the_gpu_is_given_no_more_than_it_can_time_by_the_deadline():
    _, history = search(1000, deadline=20, runner=(runner := Landscape()))
    assert len(history.outcomes) == 20 and runner.abandoned == []


def test_the_seed_decides_what_is_tried():
    first, again, other = (list(search(12, seed=seed)[1].sent) for seed in (0, 0, 1))
    assert first == again != other


def test_a_whole_sweep_finds_the_best_and_leaves_the_quickest_compilations_for_its_end():
    sweep = Sweep.read(ROOT / "benchmarks/sweeps/qwen3-next-fp8.parquet", largest=2)
    plan = make_plan(EngineTarget(VllmProblem(dtype="fp8")), H100, sweep.buckets, None, None)
    history, runner = History(plan.buckets, plan.feasible_at), ReplayRunner(sweep, 14)
    Search(plan.space, history, make_sampler("bucket", plan.space, history, 0, True), runner, id).run(512, math.inf)
    seconds = [sweep.outcomes[config].compile_s for config in history.sent]
    assert max(seconds[-28:]) < median(seconds)
    assert all(history.best_us(bucket) == sweep.best_us(bucket) for bucket in plan.buckets)


def test_of_two_configs_equally_many_steps_away_the_one_with_as_many_bytes_in_flight_is_more_alike():
    space = make_plan(EngineTarget(VllmProblem(dtype="bf16")), H100, None, None, None).space
    start = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "num_warps": 4, "num_stages": 2}
    here, traded, quartered = (
        VllmConfig.from_entries(start | {"GROUP_SIZE_M": 1} | changes)
        for changes in ({}, {"BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64}, {"BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64})
    )
    assert space.trait(here) == 9 * 64 * 128 * 2  # registers allow nine blocks, each with one tile of weights ahead
    near, far = likeness(Encoded(space, [here]), Encoded(space, [traded, quartered]))[0]
    assert near > 1.5 * far
