"""Replaces the `run` of Triton's tuner. It is called as Triton is imported, so it must import nothing itself."""

from collections.abc import Callable
from functools import cache
from typing import Any


def replace_run(triton: Any, load: Callable[[], Callable[..., Any]]) -> None:
    """`load` gives the new one, at the first launch. Subclasses get it too, if they call their base's."""
    tuner, loaded = triton.runtime.Autotuner, cache(load)
    if not hasattr(tuner, "tritons_run"):
        tuner.tritons_run = tuner.run
        tuner.run = lambda self, *args, **kwargs: loaded()(self, *args, **kwargs)
