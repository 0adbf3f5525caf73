from collections import Counter

import pytest

from autotune.measure.rounds import time_in_rounds


@pytest.mark.parametrize("rivals", ["ab", "abc", "abcdef"])
def test_in_a_few_rounds_each_rival_is_last_about_as_often(rivals):
    order = []
    samples = time_in_rounds(rivals, lambda rival: order.append(rival) or len(order), 7)
    last = Counter(order[len(rivals) - 1 :: len(rivals)])
    assert set(last) == set(rivals) and max(last.values()) - min(last.values()) <= 1
    assert all(order[turn - 1] == rival for rival, turns in samples.items() for turn in turns)


def test_it_ends_after_the_round_that_is_enough():
    samples = time_in_rounds("ab", str.upper, 9, lambda so_far: len(so_far["a"]) == 3)
    assert samples == {"a": ["A"] * 3, "b": ["B"] * 3}


def test_no_rivals_take_no_time():
    assert time_in_rounds([], str, 9) == {}
