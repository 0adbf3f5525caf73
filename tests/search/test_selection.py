import pytest

from autotune.measure.results import Failure, HeadToHead, Outcome, Timing
from autotune.moe.target import MoEProblem, MoETarget
from autotune.search.history import History
from autotune.search.selection import Selection, edge_cases
from autotune.store.loader import served_range
from tests.search.broken import Choice

DEFAULT, INCUMBENT, LUCKY, GOOD = (Choice(variant=variant) for variant in range(4))


class Scripted:
    def __init__(self, times, crashes=()):
        self.times, self.crashes = times, crashes

    def head_to_head(self, bucket, configs):
        if set(configs) & set(self.crashes):
            return Failure("illegal_access", "")
        return HeadToHead({config: Timing(self.times[config], 1.0) for config in configs}, None)

    def verify(self, config, cases):
        return None


def decide(times, crashes=()):
    history, recorded = History([1]), []
    for config, time_us in {DEFAULT: 100, INCUMBENT: 100, LUCKY: 50, GOOD: 90}.items():
        history.add(Outcome(config, {1: Timing(time_us)}))
    runner = Scripted(dict(zip((DEFAULT, INCUMBENT, LUCKY, GOOD), times, strict=True)), crashes)
    return Selection(runner, history, recorded.append).decide(1, DEFAULT, INCUMBENT, [], 4), recorded


@pytest.mark.parametrize(
    ("times", "config", "source", "within_noise"),
    [
        ((100, 100, 99, 90), GOOD, "search", False),
        ((100, 91, 99, 90), INCUMBENT, "incumbent", False),
        ((100, 120, 99, 98.5), DEFAULT, "default", True),
        ((100, 100.5, 105, 105), DEFAULT, "default", True),
    ],
    ids=[
        "luck-is-not-crowned",
        "a-tie-keeps-the-incumbent",
        "a-tie-keeps-the-default",
        "never-slower-than-the-default",
    ],
)
def test_the_head_to_head_decides_and_its_times_are_reported(times, config, source, within_noise):
    winner, _ = decide(times)
    assert (winner.config, winner.source, winner.within_noise) == (config, source, within_noise)
    assert winner.timing.time_us == times[config.variant]


def test_a_finalist_that_crashes_the_head_to_head_is_found_and_dropped():
    winner, recorded = decide((100, 100, 50, 90), crashes=[LUCKY])
    assert winner.config == GOOD
    assert [outcome.config for outcome in recorded if outcome.failure] == [LUCKY]


@pytest.mark.parametrize(("bucket", "sizes"), [(256, {193, 225, 384}), (4096, {3585, 3841, 8192}), (1, {1})])
def test_winners_are_checked_at_both_ends_of_their_range_and_at_an_odd_size(bucket, sizes):
    cases = edge_cases(MoETarget(MoEProblem()), bucket, *served_range(bucket, MoEProblem.buckets))
    assert {case.size for case in cases} == sizes
    assert {"crowded", "padded"} <= {case.kind for case in cases}


class WrongAt(Scripted):
    width = 1

    def __init__(self, bucket):
        super().__init__({DEFAULT: 100, LUCKY: 50, GOOD: 90})
        self.bucket = bucket

    def verify(self, config, cases):
        return Failure("wrong_result", "") if config == LUCKY and cases == [self.bucket] else None


@pytest.mark.parametrize("order", [(4, 16), (16, 4)], ids=str)
@pytest.mark.parametrize("wrong_at", [4, 16])
def test_a_config_that_fails_at_one_bucket_wins_none(wrong_at, order):
    history, runner, winners = History([4, 16]), WrongAt(wrong_at), {}
    for config, time_us in runner.times.items():
        history.add(Outcome(config, dict.fromkeys(order, Timing(time_us))))
    selection = Selection(runner, history, lambda outcome: None)
    for decided in selection.decide_all(lambda bucket: selection.decide(bucket, DEFAULT, None, [bucket], 4), order):
        winners.update(decided)
    assert {bucket: winner.config for bucket, winner in winners.items()} == {4: GOOD, 16: GOOD}
