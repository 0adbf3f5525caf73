"""Any Optuna sampler drives the search, and the study that it leaves is true."""

import math

import optuna
import pytest
from optuna.distributions import CategoricalDistribution
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances

import autotune
from autotune import EngineTarget, VllmProblem
from autotune.errors import InputError
from autotune.search import study
from autotune.search.history import History
from autotune.search.journal import open_journal
from autotune.search.plan import make_plan
from autotune.search.samplers import NAMES, make_sampler
from autotune.search.study import Search
from benchmarks.replay import ReplayRunner, Sweep
from tests.search.broken import Choice, broken
from tests.search.test_study import search
from tests.support import H100, ROOT

SWEEP = Sweep.read(ROOT / "benchmarks/sweeps/qwen3-next-fp8.parquet", largest=4)
PLAN = make_plan(EngineTarget(VllmProblem(dtype="fp8")), H100, SWEEP.buckets, None, None)


class Counting(ReplayRunner):
    def __init__(self):
        super().__init__(SWEEP, 4)
        self.compiled = []

    def submit(self, config, cutoffs_us):
        self.compiled.append(config)
        super().submit(config, cutoffs_us)


def replay(folder, sampler, trials):
    """Searches the sweep, going on from the folder's journal. Returns what was compiled, and the journal's study."""
    with open_journal(folder, "key", "name", PLAN.target.problem, PLAN.buckets) as journal:
        history, runner = History(PLAN.buckets, PLAN.feasible_at), Counting()
        for outcome in journal.outcomes:
            history.add(outcome)
        made = make_sampler(sampler, PLAN.space, history, 0, False)
        Search(PLAN.space, history, made, runner, journal.study.add_trial, journal.trials).run(trials, math.inf)
        return runner.compiled, journal.study


class Stuck(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, param_name, param_distribution):
        return param_distribution.choices[0]


@pytest.mark.parametrize("sampler", [*NAMES, optuna.samplers.NSGAIISampler(population_size=8, seed=0)], ids=str)
def test_each_sampler_resumes_and_compiles_only_feasible_configs_once(sampler, tmp_path):
    first, _ = replay(tmp_path, sampler, 15)
    second, journalled = replay(tmp_path, sampler, 40)
    assert (len(first), len(second), len({*first, *second}), len(journalled.trials)) == (15, 25, 40, 40)
    assert all(any(PLAN.feasible(config, bucket) for bucket in PLAN.buckets) for config in first + second)


@pytest.mark.parametrize("sampler", NAMES)
def test_each_sampler_searches_a_space_of_several_structures(sampler):
    plan, history = search(12, sampler=sampler)
    assert len(history.sent) == 14 and all(outcome.config in plan.space for outcome in history.outcomes[2:])


def test_the_grid_ends_when_it_has_tried_every_feasible_config(tmp_path):
    compiled, _ = replay(tmp_path, "grid", 10_000)
    feasible = [config for config in SWEEP.outcomes if any(PLAN.feasible(config, bucket) for bucket in PLAN.buckets)]
    assert len(compiled) == len(feasible) and set(compiled) == set(feasible)


def test_the_samplers_proposals_are_what_is_tried(tmp_path):
    grid = {name: [value] for name, value in PLAN.space.parameters(next(iter(SWEEP.outcomes))).items()}
    compiled, _ = replay(tmp_path, optuna.samplers.GridSampler(grid | {"stages": [2, 3, 4]}, seed=0), 100)
    assert sorted(config.stages for config in compiled) == [2, 3, 4]


def test_a_sampler_that_repeats_itself_ends_the_search(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(study, "_MOST_REFUSALS", 50)
    compiled, journalled = replay(tmp_path, Stuck(), 100)
    assert len(compiled) == len(journalled.trials) == 1 and "nothing new and feasible 50 times" in caplog.text


def test_a_sampler_that_does_not_suit_the_space_is_told_its_parameters(tmp_path):
    with pytest.raises(InputError, match=r"The sampler failed.*block_m"):
        replay(tmp_path, optuna.samplers.GridSampler({"tile": [1]}), 3)


@pytest.mark.parametrize("sampler", ["bucket", "random"])
def test_the_study_has_the_true_space_and_optunas_importances_read_it(sampler, tmp_path):
    compiled, journalled = replay(tmp_path, sampler, 60)
    tried = [PLAN.space.parameters(config) for config in SWEEP.outcomes]
    true = {name: CategoricalDistribution(sorted({each[name] for each in tried})) for name in tried[0]}
    for trial in journalled.trials:
        assert trial.distributions == true
        assert PLAN.target.problem.parse_config(trial.params) in compiled
    importances = get_param_importances(journalled, evaluator=PedAnovaImportanceEvaluator())
    assert importances.keys() == true.keys() and importances["block_m"] > importances["group"]


def test_tune_takes_an_optuna_sampler(tmp_path):
    sampler = optuna.samplers.GridSampler({"fault": ["none"], "variant": [3, 5]}, seed=0)
    result = autotune.tune(broken(tmp_path, ["none"], range(1, 11)), buckets=[4], trials=9, sampler=sampler)
    assert result.trials == 3 and result.winners[0].config in (Choice(), Choice("none", 3), Choice("none", 5))


def test_an_unknown_sampler_is_refused_even_in_a_dry_run(run):
    code, _, said = run("moe --sampler tep --dry-run --device-name H100")
    assert code == 2 and "tpe" in said
