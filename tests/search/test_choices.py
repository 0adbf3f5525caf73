"""`one_of` takes any plain values, and the search reaches each of them."""

import math
from dataclasses import dataclass, make_dataclass
from typing import ClassVar

import pytest

import autotune
from autotune import Config, InputError, Problem, one_of
from autotune.measure.results import Outcome, Timing
from autotune.search.history import History
from autotune.search.plan import make_plan
from autotune.search.samplers import NAMES, make_sampler
from autotune.search.study import Search
from tests.search.broken import Broken
from tests.search.test_study import Landscape
from tests.support import DEVICE, store


class Flat(Landscape):
    def submit(self, config, cutoffs_us):
        self.queue.append(Outcome(config, dict.fromkeys(cutoffs_us, Timing(1 + len(repr(config))))))


@pytest.mark.parametrize("sampler", NAMES)
@pytest.mark.parametrize(
    "values", [(-1, 0, 1), (None, 64, 128), (1, 1.5, 2), (0.25, 0.5, 0.75), (-0.5, None, "wide")], ids=str
)
def test_each_value_is_searched_stored_and_served(values, sampler, tmp_path, home):
    kind = make_dataclass("Knob", [("value", object, one_of(*values, default=values[0]))], bases=(Config,), frozen=True)

    @dataclass(frozen=True)
    class Dial(Problem):
        op: ClassVar = "dial"
        structures: ClassVar = (kind,)
        buckets: ClassVar = (1,)

        def default_config(self, size, device):
            return kind()

    (space := tmp_path / "space.toml").write_text(
        f"[kernel]\nvalue = {['none' if each is None else each for each in values]}"
    )
    plan = make_plan(Broken(Dial(), space), DEVICE, [1], None, None)
    history = History(plan.buckets, plan.feasible_at)
    search = Search(plan.space, history, make_sampler(sampler, plan.space, history, 0, False), Flat(), id)
    search.require({kind(): [1]})
    search.run(10, math.inf)
    assert {outcome.config.value for outcome in history.outcomes} == set(values)
    for value in values:
        assert plan.space.structures[kind].snap(kind(value)) == kind(value)
        store(home, Dial(), {1: kind(value)})
        autotune.reload()
        assert autotune.lookup(Dial(), 1, DEVICE.torch_name) == kind(value)


@pytest.mark.parametrize("values", [(1, math.nan), (1, [2]), (1, object())], ids=["nan", "list", "object"])
def test_a_value_that_no_file_can_hold_is_refused_where_it_is_declared(values):
    with pytest.raises(InputError):
        one_of(*values, default=1)
