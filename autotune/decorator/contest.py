"""Tries a call's candidates, counts which of them agree, and finds the fastest of those."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autotune.decorator.job import BUCKET, Candidate
from autotune.decorator.judge import Judged
from autotune.measure.results import Failure, Outcome

_FINALISTS = 6
_CLOSE = 1.1
FATAL = ("crash", "compiler_crash", "illegal_access", "timeout")


def time_us(outcome: Outcome) -> float:
    return outcome.timings[BUCKET].time_us if outcome.timings else math.inf


def number_of(outcome: Outcome) -> int:
    assert isinstance(outcome.config, Candidate)
    return outcome.config.number


class Contest:
    """`runner` is a `Pipeline`, or the like in this process. `candidate` makes the one of a number."""

    def __init__(self, runner: Any, candidate: Callable[[int], Candidate], has_reference: bool) -> None:
        self.runner, self._candidate, self._has_reference = runner, candidate, has_reference
        self.outcomes: list[Outcome] = []
        self.finals: list[Outcome] = []
        self.right: Judged | None = None  # the first of the group that counts as right
        self.is_tied = False  # Then that group is only the safest guess, and no other is called wrong.

    @property
    def ran(self) -> list[Judged]:
        return [each for each in self.outcomes if isinstance(each, Judged) and not each.failure]

    def submit(self, number: int) -> None:
        self.runner.submit(self._candidate(number), {BUCKET: math.inf})

    def collect(self, timeout_s: float) -> list[Outcome]:
        self.outcomes += (ended := [self._settled(each) for each in self.runner.collect(timeout_s)])
        return ended

    def try_all(self, numbers: Sequence[int]) -> None:
        total = len(self.outcomes) + len(numbers)
        for number in numbers:
            self.submit(number)
            self.collect(0)
        while len(self.outcomes) < total:
            self.collect(0.2)

    def try_some(self, numbers: Sequence[int], voters: int, most: int) -> None:
        """Tries a random few, until so many have run. A search would crowd around a config that is fast but wrong."""
        left = random.Random(0).sample(list(numbers), min(most, len(numbers)))
        while left and (lacking := voters - len(self.ran)) > 0:
            self.try_all(left[:lacking])
            del left[:lacking]

    def vote(self) -> None:
        """The largest group is right. Against a reference, any that has passed may be.

        Speed never decides between groups, since a config that skips work is always the fastest. Of those that tie, the
        ones that skip stores are set aside, and then the first listed config's is taken.
        """
        sizes: Counter[int | None] = Counter(each.group for each in self.ran if each.group is not None)
        firsts = {each.group: each for each in sorted(self.ran, key=number_of, reverse=True) if each.group in sizes}

        def standing(first: Judged) -> tuple[int, ...]:
            evidence = (bool(first.written), first.rewritten) if self._has_reference else ()
            return *evidence, sizes[first.group], first.stores, -number_of(first)

        if firsts:
            self.right = max(firsts.values(), key=standing)
            self.is_tied = not self._has_reference and list(sizes.values()).count(sizes[self.right.group]) > 1
            self.outcomes = [self._settled(each) for each in self.outcomes]

    def _settled(self, outcome: Outcome) -> Outcome:
        right = self.right
        if right is None or self.is_tied or not isinstance(outcome, Judged) or outcome.group == right.group:
            return outcome
        cause = outcome.differences.get(right.group) or right.differences.get(outcome.group)  # type: ignore[arg-type]
        return replace(outcome, timings={}, failure=Failure("wrong_result", cause or "its result differs"))

    def select(self, is_timed_again: bool) -> Outcome | None:
        """The search's best is biased by luck, so those close to it are timed again, beside the first config."""
        agreeing = (each for each in self.ran if self.right and each.group == self.right.group)
        ranked: list[Outcome] = sorted(agreeing, key=lambda each: (time_us(each), number_of(each)))
        while ranked:
            close = [each for each in ranked[:_FINALISTS] if time_us(each) <= _CLOSE * time_us(ranked[0])]
            entrants = close + [each for each in ranked[len(close) :] if number_of(each) == 0]
            finals = entrants
            if is_timed_again and self.right:
                finals = self.runner.call("head_to_head", [each.config for each in entrants], self.right.group)
            if isinstance(finals, Failure):  # one of them fails only now and then
                finals = [Outcome(each.config, failure=finals) for each in close]
            self.finals += finals
            if sound := [each for each in finals if not each.failure]:
                return min(sound, key=time_us)
            ranked = ranked[len(close) :]
        return None
