"""Every feasible config once. Optuna's own grid is built whole, which a space of millions does not allow."""

import math
from collections.abc import Iterator
from itertools import count, islice, zip_longest

from autotune.problem import Config
from autotune.search.history import History
from autotune.search.proposing import ConfigSampler
from autotune.search.space import Space, Structure

_LONGEST_GAP = 200_000  # of configs that are not worth trying; after so many, the rest are taken to be alike


def _spread_out(structure: Structure, seed: int) -> Iterator[Config]:
    """In steps of the golden ratio, so that a run that ends early has still seen every part of the space."""
    size = structure.size
    step = next(step for step in count(size * 618 // 1000) if math.gcd(step, size) == 1)
    return (structure[(seed + nth * step) % size] for nth in range(size))


class GridSampler(ConfigSampler):
    def __init__(self, space: Space, history: History, seed: int) -> None:
        super().__init__(space, history)
        in_turns = zip_longest(*(_spread_out(structure, seed) for structure in space.structures.values()))
        self._left = (config for turn in in_turns for config in turn if config is not None)

    def propose(self) -> Config | None:
        return next(filter(self._history.is_worth_trying, islice(self._left, _LONGEST_GAP)), None)
