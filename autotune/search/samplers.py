"""The samplers that `--sampler` names."""

import warnings

from optuna.exceptions import ExperimentalWarning
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from autotune.errors import InputError, printable
from autotune.problem import suggest
from autotune.search.bucket_sampler import BucketSampler
from autotune.search.grid_sampler import GridSampler
from autotune.search.history import History
from autotune.search.space import Space

NAMES = ("bucket", "tpe", "random", "grid")


def sampler_name(given: str | BaseSampler) -> str:
    """What tells one run's sampler from another's. Refuses what is no sampler."""
    if isinstance(given, BaseSampler):
        return type(given).__qualname__
    if not isinstance(given, str) or given not in NAMES:
        raise InputError(
            f"--sampler {printable(given)} is neither an Optuna sampler nor a name of one. {suggest(given, NAMES)}"
        )
    return given


def make_sampler(given: str | BaseSampler, space: Space, history: History, seed: int, tries_all: bool) -> BaseSampler:
    """`tries_all` says that the run has the trials and the time for the whole space."""
    if isinstance(given, BaseSampler):
        return given
    if given == "bucket":
        return BucketSampler(space, history, seed, slow_first=tries_all)
    if given == "grid":
        return GridSampler(space, history, seed)
    seed = (seed + 7919 * len(history.outcomes)) % (1 << 32)  # a resumed run would draw its first trials again
    if given == "random":
        return RandomSampler(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExperimentalWarning)
        # Each structure's choices are modelled together; one at a time, a proposal takes five times as long.
        return TPESampler(seed=seed, constant_liar=True, multivariate=True, group=True)
