"""The loads that a whole engine is timed on, and the check that two engines answer alike."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from autotune.errors import InputError, printable

Prompt = list[int]
# For each new token: the likeliest ones, the chosen first, with their log-probabilities.
Answer = Sequence[Mapping[int, float]]
ALONE, BATCHED = "alone", "in batches"
LONGEST = 32_000
MOST_REQUESTS = 32
MOST_ASKED_REQUESTS = 512
CHECKED_TOKENS = 16
# Two right kernels round differently, and now and then that tips a router, so the median difference is what counts.
_AGREEMENT = 0.1


@dataclass(frozen=True)
class Load:
    name: str
    lengths: Sequence[int]  # of the prompts, which arrive together
    new_tokens: int
    cached: int = 0  # tokens before each prompt that the engine has seen

    @property
    def context(self) -> int:
        return self.cached + max(self.lengths) + self.new_tokens

    @property
    def tokens(self) -> int:
        """Those that count for its rate: the new ones, or else those of the prompts."""
        return len(self.lengths) * self.new_tokens if self.new_tokens > 1 else sum(self.lengths)


def loads(context: int) -> list[Load]:
    """Returns the loads for a model that takes this many tokens."""
    longest = min(LONGEST, context - 256)
    mixed = [min(longest, 64 << at % 7) for at in range(MOST_REQUESTS)]
    return [
        Load("single decoding", [128], 128),
        Load("batched decoding", [128] * MOST_REQUESTS, 128),
        Load("prompt", [longest // 4], 1),
        Load("long prompt", [longest], 1),
        Load("cached prefix", [64], 1, cached=longest),
        Load("mixed load", mixed, 64),
    ]


def parse_load(text: str) -> Load:
    """Reads INPUT:OUTPUT:REQUESTS."""
    found = re.fullmatch(r"([1-9]\d{0,6}):([1-9]\d{0,5}):([1-9]\d{0,2})", text.strip(), re.ASCII)
    if not found or int(found[3]) > MOST_ASKED_REQUESTS:
        raise InputError(
            f"--load {printable(text, 40)} is not INPUT:OUTPUT:REQUESTS. Give the tokens of a prompt, those of an "
            f"answer, and from 1 to {MOST_ASKED_REQUESTS} requests, as in 1024:256:64."
        )
    return Load(found[0], [int(found[1])] * int(found[3]), int(found[2]))


def prompts(lengths: Sequence[int], vocabulary: int, label: object) -> list[Prompt]:
    """Prompts are the same for the same label, and never a cached prefix of another label's."""
    rng = random.Random(repr(label))
    return [rng.choices(range(vocabulary // 10, vocabulary * 9 // 10), k=length) for length in lengths]


@dataclass(frozen=True)
class Agreement:
    where: str  # the kind of step
    median: float  # of the differences in log-probability
    largest: float
    tokens: int

    @property
    def holds(self) -> bool:
        return self.median <= _AGREEMENT


def _differences(first: Answer, second: Answer) -> Iterator[float]:
    """Compares at the token that the first chose, for as long as both have the same text before it."""
    for one, other in zip(first, second, strict=True):
        token, value = next(iter(one.items()))
        difference = abs(value - other.get(token, min(other.values())))
        yield math.inf if math.isnan(difference) else difference
        if token != next(iter(other)):
            return


def agreement(first: Mapping[str, Sequence[Answer]], second: Mapping[str, Sequence[Answer]]) -> Agreement:
    """Judges the kind of step where they differ most.

    Answers are given by how their prompts came: alone, or in batches.
    Each kind runs other kernels, so each has its own median. In a common one, the right kinds would hide a wrong one.
    """
    kinds: dict[str, list[float]] = defaultdict(list)
    for how, answers in first.items():
        for pair in zip(answers, second[how], strict=True):
            for at, difference in enumerate(_differences(*pair)):
                kinds[f"{'decoding' if at else 'prompts'} {how}"].append(difference)
    found = (Agreement(where, median(each), max(each), len(each)) for where, each in kinds.items())
    return max(found, key=lambda each: each.median)
