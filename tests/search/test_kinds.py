"""A kind of batch with a config of its own: how it is chosen, stored, served and verified."""

import json
from statistics import geometric_mean

import pytest

import autotune
from autotune.attention import op
from autotune.attention.config import RaggedConfig
from autotune.measure.results import Failure, HeadToHead, Outcome, Timing
from autotune.search.history import History
from autotune.search.selection import Selection
from autotune.store import schema
from tests.attention.test_op import varlen_call
from tests.support import DEVICE

DEFAULT, ROUND, PROMPTS, TURNS, OLD = (RaggedConfig(programs=programs) for programs in range(5))
TIMES = {  # of full, cached and mixed batches
    DEFAULT: (120, 120, 120),
    ROUND: (100, 100, 100),
    PROMPTS: (90, 300, 99),
    TURNS: (400, 60, 200),
    OLD: (500, 500, 98.5),
}
PROBLEM = autotune.VarlenProblem(4, 2, 32)


class Scripted:
    def __init__(self, wrong):
        self.wrong = wrong

    def head_to_head(self, bucket, configs):
        kinds = {config: dict(zip(("full", "cached", "mixed"), TIMES[config], strict=True)) for config in configs}
        return HeadToHead({each: Timing(geometric_mean(TIMES[each]), kinds_us=kinds[each]) for each in configs}, None)

    def verify(self, config, cases):
        return Failure("wrong_result", "") if config in self.wrong else None


def decide(wrong=(), today=None):
    history, runner = History([1]), Scripted(wrong)
    for config, timing in runner.head_to_head(1, TIMES).timings.items():
        history.add(Outcome(config, {1: timing}))
    selection = Selection(runner, history, lambda outcome: None, set(), PROBLEM.told_kinds, {1: today or {}})
    return selection.decide(1, DEFAULT, None, [], 1)


def test_a_kind_gets_its_own_config_only_where_that_is_clearly_faster():
    winner = decide()
    assert (winner.config, winner.kinds) == (PROMPTS, {"cached": TURNS, "mixed": ROUND})
    assert winner.timing.time_us == pytest.approx(geometric_mean((90, 60, 100)))


def test_no_kind_gets_a_wrong_config():
    winner = decide(wrong=(TURNS, PROMPTS))
    assert (winner.config, winner.kinds) == (ROUND, {})


def test_no_kind_gets_slower_than_it_is_served_today():
    winner = decide(today={"mixed": OLD})
    assert winner.kinds["mixed"] == OLD and winner.served.kinds_us == {"full": 120, "cached": 120, "mixed": 98.5}


@pytest.mark.parametrize(
    ("times", "is_taken"),
    [((130, 112, 112), False), ((122, 117, 117), True), ((130, 100, 100), True), ((150, 100, 100), False)],
)
def test_where_a_call_cannot_tell_a_gain_in_the_mean_may_not_cost_one_kind_more(times, is_taken, monkeypatch):
    monkeypatch.setitem(TIMES, ROUND, times)
    history, runner = History([1]), Scripted(())
    for config, timing in runner.head_to_head(1, [DEFAULT, ROUND]).timings.items():
        history.add(Outcome(config, {1: timing}))
    winner = Selection(runner, history, lambda outcome: None).decide(1, DEFAULT, None, [], 1)
    assert geometric_mean(times) < 119 and winner.config == (ROUND if is_taken else DEFAULT)


def stored(home, **kinds):
    home.mkdir(exist_ok=True)
    return schema.merge(home, PROBLEM, DEVICE.name, {64: schema.Entry(ROUND.to_dict(), kinds=kinds)})[0]


@pytest.mark.parametrize(
    ("keys", "queries", "config"),
    [((20, 20), (20, 20), ROUND), ((90,), (20,), TURNS), ((79,), (20,), ROUND), ((90, 5, 20), (1, 4, 20), OLD)],
)
def test_each_call_is_served_the_config_of_its_kind(keys, queries, config, home, monkeypatch):
    path, launched = stored(home, cached=TURNS.to_dict(), mixed=OLD.to_dict()), []
    monkeypatch.setattr(op, "launch", lambda *given: launched.append(given[2]))
    autotune.varlen_attention(**varlen_call(keys, queries))
    assert launched == [config] and json.loads(path.read_text())["format"] == 2


def test_a_file_without_kinds_stays_in_the_first_format(home):
    document = json.loads(stored(home).read_text())
    assert document["format"] == 1 and "kinds" not in document["buckets"]["64"]


@pytest.mark.slow
def test_verify_judges_a_kinds_config_too(home, run):
    path = stored(home, cached=RaggedConfig(in_page=True).to_dict())
    code, _, said = run(f"verify {path} --device {DEVICE.torch_name}")
    assert code == 1 and "in_page needs keys that follow each other" in said


@pytest.mark.parametrize("kinds", [[], {"cached": 3}, {"cached": {"block_m": 7}}], ids=str)
def test_damaged_kinds_are_named_and_the_default_is_served(kinds, home, caplog):
    document = json.loads((path := stored(home)).read_text())
    document["buckets"]["64"]["kinds"] = kinds
    path.write_text(json.dumps(document))
    assert autotune.lookup(PROBLEM, 64) == PROBLEM.default_config(64, DEVICE) and "bucket 64" in caplog.text
