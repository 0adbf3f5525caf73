"""Shares an SM's registers out among the warp groups of a Gluon kernel on Hopper. Counts are those of one thread."""

from collections.abc import Sequence
from typing import NamedTuple

_OF_AN_SM = 512  # for each of a warp group's 128 threads
_MOST_USEFUL = 232
_STEP = 8  # They are given in multiples of this.


class Shares(NamedTuple):
    at_launch: int  # Every group starts with so many.
    further: tuple[int, ...]  # of each group but the first, which takes what they leave


def share_out(groups: int, helpers: Sequence[int], residents: int = 1) -> Shares:
    """Gives each helper group what it asks for, and the groups that multiply even parts of the rest.

    Args:
        residents: The programs that are to fit an SM at once.
    """
    count = groups + len(helpers)
    at_launch = min(_OF_AN_SM // residents, _MOST_USEFUL * groups + sum(helpers)) // count // _STEP * _STEP
    each = (at_launch * count - sum(helpers)) // groups // _STEP * _STEP
    return Shares(at_launch, (*[each] * (groups - 1), *helpers))


def programs_that_fit(needed: int) -> int:
    """Returns how many an SM holds, if a program's groups together need so many registers."""
    return _OF_AN_SM // (needed + _STEP)
