"""Lets the workers of several runs share one GPU. Each has it alone for one call at a time."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum

LOCK = "AUTOTUNE_TURN_LOCK"  # tells a child which file stands for its GPU


class Turn(Enum):
    """A child tells its supervisor of these, so that a wait does not count as a hang."""

    AWAITED = "awaited"
    BEGUN = "begun"


@contextmanager
def own_turn(tell: Callable[[Turn], None]) -> Iterator[None]:
    """The system takes the lock from a child that dies."""
    if LOCK not in os.environ:
        yield
        return
    with open(os.environ[LOCK], "a") as lock:
        tell(Turn.AWAITED)
        fcntl.flock(lock, fcntl.LOCK_EX)
        tell(Turn.BEGUN)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
