"""Replays recorded sweeps: each sampler of `--sampler` through the real search. Needs no GPU.

python benchmarks/strategies.py [SWEEP.parquet ...] [--seeds 20] [--plot FILE]
"""

import argparse
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import optuna
from matplotlib.figure import Figure
from replay import ReplayRunner, Sweep
from shapes import SWEEPS

import autotune
from autotune import device as devices
from autotune.measure.results import Outcome
from autotune.problem import Config
from autotune.search.history import History
from autotune.search.samplers import NAMES, make_sampler
from autotune.search.space import Space, Structure
from autotune.search.study import Search
from autotune.workers.runner import Runner

LARGEST = {"mixtral-bf16-tp2": 512}  # beyond it, that sweep's minima did not repeat
JOBS = 14
TRIALS = 50
H100 = devices.named("H100")


class Logged(ReplayRunner):
    """Notes when each trial ends. The sampler's own computing counts too."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep, JOBS)
        self.log: list[tuple[float, Outcome]] = []
        self._left = time.process_time()

    def collect(self, timeout_s: float) -> list[Outcome]:
        self.spend(time.process_time() - self._left)
        ended = super().collect(timeout_s)
        self.log += [(self.now(), outcome) for outcome in ended]
        self._left = time.process_time()
        return ended


def target_of(is_fp8: bool) -> autotune.EngineTarget:
    """It knows only the dtype, and not the sweep's shape."""
    return autotune.EngineTarget(autotune.VllmProblem(dtype="fp8" if is_fp8 else "bf16"))


def space_of(sweep: Sweep, is_fp8: bool) -> Space:
    kind = type(next(iter(sweep.outcomes)))
    choices = {name: tuple(sorted({getattr(config, name) for config in sweep.outcomes})) for name in kind.choices()}
    return Space({kind: Structure(kind, choices, {})}, target_of(is_fp8).trait(H100))


def feasibility(sweep: Sweep, is_fp8: bool) -> Callable[[Config, Iterable[int]], list[int]]:
    """What the command drops before compiling."""
    target = target_of(is_fp8)
    return lambda config, buckets: [
        each for each in buckets if config in sweep.outcomes and target.feasible(config, each, H100)
    ]


def search(sweep: Sweep, runner: Runner, sampler: str, trials: int, seed: int, is_fp8: bool) -> History:
    space, history = space_of(sweep, is_fp8), History(sweep.buckets, feasibility(sweep, is_fp8))
    Search(space, history, make_sampler(sampler, space, history, seed, trials >= space.size), runner, id).run(
        trials, math.inf
    )
    return history


def regrets(sweep: Sweep, log: list[tuple[float, Outcome]]) -> np.ndarray:
    """After each trial: the seconds so far, and the mean and the worst bucket's distance from the grid's best."""
    times = [[each.timings[at].time_us if at in each.timings else math.inf for at in sweep.buckets] for _, each in log]
    behind = np.minimum.accumulate(times) / [sweep.best_us(bucket) for bucket in sweep.buckets] - 1
    return np.stack([[seconds for seconds, _ in log], behind.mean(1), behind.max(1)], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", type=Path, help='with "fp8" in the name, if the kernel was')
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", choices=NAMES, nargs="+", default=NAMES)
    parser.add_argument("--plot", type=Path)
    flags = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    paths = flags.sweeps or sorted(SWEEPS.glob("*.parquet"))
    figure = Figure(figsize=(4 * len(paths), 3.4), layout="constrained")
    print("| sweep | sampler | configs | seconds | mean bucket | worst bucket |\n" + "| --- " * 6 + "|")
    for path, axes in zip(paths, figure.subplots(1, len(paths), sharey=True, squeeze=False)[0], strict=True):
        sweep = Sweep.read(path, LARGEST.get(path.stem))
        for name in flags.only:
            runs = []
            for seed in range(1 if name == "grid" else flags.seeds):
                trials = len(sweep.outcomes) if name == "grid" else TRIALS
                search(sweep, runner := Logged(sweep), name, trials, seed, "fp8" in path.stem)
                runs.append(regrets(sweep, runner.log))
            curve = np.median([run[: min(map(len, runs))] for run in runs], axis=0)
            seconds, mean, worst = curve[-1]
            print(f"| {path.stem} | {name} | {len(curve)} | {seconds:.0f} | {mean:.2%} | {worst:.2%} |", flush=True)
            axes.step(curve[:, 0], 100 * curve[:, 2], where="post", label=name)
        axes.set(title=path.stem, xscale="log", xlabel="seconds")
        axes.set_yscale("symlog", linthresh=1)
        axes.set_ylim(0, 300)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}%")
    figure.axes[0].set_ylabel("worst bucket, behind the grid's best")
    figure.axes[0].legend()
    if flags.plot:
        figure.savefig(flags.plot, dpi=110)


if __name__ == "__main__":
    main()
