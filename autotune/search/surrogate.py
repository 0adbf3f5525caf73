"""Predicts a config's time at a bucket from the trials so far: a Gaussian process over the space's choices."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.problem import Config
from autotune.search.space import Space, Structure, is_number

# How much less alike two configs become for each step between their values. Stages multiply, so theirs is smaller.
_STEP = 0.25
_STAGED_STEP = 0.15
# Where the space has a trait, each doubling of that counts too, so a step counts for less.
_TRAIT_DOUBLING = 0.25
_STEP_BESIDE_TRAIT = 0.2
_NOISE = 0.005
_ENOUGH = 4  # times, to judge their spread by
# The expected improvement of a standard normal variable whose mean is z, tabulated since numpy has no erf.
_Z = np.linspace(-7, 7, 141)
_LOG_GAIN = np.log([z * math.erfc(-z / 2**0.5) / 2 + math.exp(-z * z / 2) / (2 * math.pi) ** 0.5 for z in _Z])


def _steps(structure: Structure, configs: Sequence[Config], names: Sequence[str]) -> np.ndarray:
    """Rows of 0 and 1, which differ in as many places as there are steps between two configs."""
    columns: list[np.ndarray] = [np.zeros((len(configs), 1))]
    allowed = structure.kind.choices()
    for name in names:
        known, values = structure.choices[name], [getattr(config, name) for config in configs]
        if all(map(is_number, allowed[name])):
            columns.append(np.array(values)[:, None] >= np.array(known[1:]))
        else:
            columns.append(np.array([[value == other for other in known] for value in values]))
    return np.hstack(columns).astype(np.float32)


class Encoded:
    """Configs as arrays. Making those takes longer than comparing them, so one that is compared often is kept."""

    def __init__(self, space: Space, configs: Sequence[Config]) -> None:
        self.count = len(configs)
        self.traits = np.log2([space.trait(config) for config in configs]) if space.trait else None
        # For each structure: where its configs stand, and their steps in the shared choices and in each stage's.
        self.parts: dict[type[Config], tuple[list[int], list[np.ndarray]]] = {}
        for kind, structure in space.structures.items():
            if places := [at for at, config in enumerate(configs) if type(config) is kind]:
                own, groups = [configs[at] for at in places], (structure.shared, *structure.stages.values())
                self.parts[kind] = places, [_steps(structure, own, names) for names in groups]


def likeness(left: Encoded, right: Encoded) -> np.ndarray:
    """The covariance of configs: mostly a sum over stages, so a trial tells of all that share one of its stages."""
    result = np.zeros((left.count, right.count), np.float32)
    for kind in left.parts.keys() & right.parts.keys():
        (rows, ours), (columns, theirs) = left.parts[kind], right.parts[kind]
        step = _STAGED_STEP if len(ours) > 1 else _STEP if left.traits is None else _STEP_BESIDE_TRAIT
        shared, *stages = (np.exp(-step * (a @ (1 - b).T + (1 - a) @ b.T)) for a, b in zip(ours, theirs, strict=True))
        if stages:
            shared *= 0.8 * np.mean(stages, axis=0) + 0.2 * np.prod(stages, axis=0)
        if left.traits is not None and right.traits is not None:
            shared *= np.exp(-_TRAIT_DOUBLING * np.abs(left.traits[rows, None] - right.traits[columns]))
        result[np.ix_(rows, columns)] = shared
    return result


class Forecast:
    """For one bucket: how far each candidate is likely to be below the best, and how sure that is.

    Args:
        known: The likeness among the timed configs, followed by those whose time is not in yet, or never came.
        cross: Their likeness to the candidates.
    """

    def __init__(self, times_us: Sequence[float], known: np.ndarray, cross: np.ndarray) -> None:
        timed = len(times_us)
        regrets = np.log(np.divide(times_us, min(times_us))) if timed else np.zeros(1)
        # The model is of log(regret + floor). That resolves the differences among the better configs, and keeps
        # one that is ten times slower from swamping them.
        floor = max(float(np.percentile(regrets, 30)), 0.01) if timed >= _ENOUGH else 0.3
        values = np.log(regrets + floor)
        prior = float(np.median(values))
        whiten = np.linalg.inv(np.linalg.cholesky(known.astype(np.float64) + _NOISE * np.eye(len(known))))
        self._basis = whiten.astype(np.float32) @ cross
        weights = whiten[:timed, :timed] @ (values[:timed] - prior)
        deviation = math.sqrt((weights @ weights + 1) / (timed + 1))
        self._lead = (math.log(floor) - prior - weights @ self._basis[:timed]) / deviation
        self._unit = deviation * floor
        self._variance = np.maximum(1 - np.square(self._basis).sum(axis=0), 1e-6)
        self._picks: list[np.ndarray] = []

    def chances(self) -> np.ndarray:
        """By how many standard deviations each candidate is expected to beat the best; mostly negative."""
        return self._lead / np.sqrt(self._variance)

    def expected_gain(self) -> np.ndarray:
        """As a share of the best time, so that buckets compare."""
        return self._unit * np.sqrt(self._variance) * np.exp(np.interp(self.chances(), _Z, _LOG_GAIN))

    def assume_timed(self, index: int, alike: np.ndarray) -> None:
        """A candidate has been sent off. Those like it are now less worth sending."""
        covariance = alike - self._basis[:, index] @ self._basis - sum(pick[index] * pick for pick in self._picks)
        self._picks.append(covariance / np.sqrt(self._variance[index] + _NOISE))
        self._variance = np.maximum(self._variance - self._picks[-1] ** 2, 1e-6)
