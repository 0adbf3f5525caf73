"""Times rivals in rounds, in changing order, so that drift and heat fall on all of them alike."""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

Rival = TypeVar("Rival", bound=Hashable)
Sample = TypeVar("Sample")


def _orders(rivals: Sequence[Rival]) -> Iterator[list[Rival]]:
    """Each shuffle is rotated through all its places, so that even in a few rounds no rival is mostly last."""
    shuffler = random.Random(0)
    while rivals:
        shuffled = shuffler.sample(rivals, len(rivals))
        for first in range(len(shuffled)):
            yield shuffled[first:] + shuffled[:first]


def time_in_rounds(
    rivals: Iterable[Rival],
    sample: Callable[[Rival], Sample],
    rounds: int,
    are_enough: Callable[[Mapping[Rival, list[Sample]]], bool] = lambda samples: False,
) -> dict[Rival, list[Sample]]:
    """Returns each rival's samples, one for each round. It ends early after a round of which `are_enough` holds."""
    samples: dict[Rival, list[Sample]] = {rival: [] for rival in rivals}
    for order in islice(_orders(list(samples)), rounds):
        for rival in order:
            samples[rival].append(sample(rival))
        if are_enough(samples):
            break
    return samples
