"""Replays recorded sweeps: our search beside random search, plain TPE and the full grid. Needs no GPU.

python benchmarks/strategies.py [SWEEP.parquet ...] [--seeds 20] [--plot FILE]
"""

import argparse
import math
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import optuna
from matplotlib.figure import Figure
from shapes import SWEEPS

import autotune
from autotune import device as devices
from autotune.measure.results import Outcome
from autotune.problem import Config
from autotune.search.driver import Search
from autotune.search.history import History
from autotune.search.replay import ReplayRunner, Sweep
from autotune.search.space import Space, Structure

LARGEST = {"mixtral-bf16-tp2": 512}  # beyond it, that sweep's minima did not repeat
JOBS = 14
TRIALS = 50
H100 = devices.named("H100")


class Logged(ReplayRunner):
    """Notes when each trial ends. The strategy's own computing counts too."""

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


def feasibility(sweep: Sweep, is_fp8: bool) -> Callable[[Config, int], bool]:
    """What the command drops before compiling."""
    target = target_of(is_fp8)
    return lambda config, bucket: config in sweep.outcomes and target.feasible(config, bucket, H100)


def ours(sweep: Sweep, runner: Logged, seed: int, is_fp8: bool) -> None:
    history, feasible = History(sweep.buckets), feasibility(sweep, is_fp8)
    Search(autotune.VllmProblem(), space_of(sweep, is_fp8), history, feasible, runner, seed, id).run(TRIALS, math.inf)


def feed(sweep: Sweep, runner: Logged, configs: Iterator[Config], room: int, tell: Callable[[Outcome], object]) -> None:
    flying = 0
    while True:
        while flying < room and (config := next(configs, None)):
            runner.submit(config, dict.fromkeys(sweep.buckets, math.inf))
            flying += 1
        if not flying:
            return
        for outcome in runner.collect(1.0):
            flying -= 1
            tell(outcome)


def shuffled(sweep: Sweep, seed: int) -> list[Config]:
    return random.Random(seed).sample(list(sweep.outcomes), len(sweep.outcomes))


def at_random(sweep: Sweep, runner: Logged, seed: int, is_fp8: bool) -> None:
    feed(sweep, runner, iter(shuffled(sweep, seed)[:TRIALS]), runner.capacity, id)


def grid(sweep: Sweep, runner: Logged, seed: int, is_fp8: bool) -> None:
    feed(sweep, runner, iter(sweep.outcomes), runner.capacity, id)


def tpe(sweep: Sweep, runner: Logged, seed: int, is_fp8: bool) -> None:
    """One study of the mean log time, with a trial in flight for each compiler. A repeat is free, and not counted."""
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True))
    ((kind, structure),), trials, values = space_of(sweep, is_fp8).structures.items(), {}, {}

    def ask() -> Iterator[Config]:
        spare = iter(shuffled(sweep, seed))
        while len(trials) < TRIALS:
            if len(study.trials) > 4 * TRIALS:  # it has settled on what it knows
                study.enqueue_trial(vars(next(spare)))
            trial = study.ask()
            config = kind(**{name: trial.suggest_categorical(name, each) for name, each in structure.choices.items()})
            if config in sweep.outcomes and trials.setdefault(config, trial) is trial:
                yield config
            elif config in values:
                study.tell(trial, values[config])

    def tell(outcome: Outcome) -> None:
        values[outcome.config] = float(np.mean([math.log(each.time_us) for each in outcome.timings.values()] or [20]))
        study.tell(trials[outcome.config], values[outcome.config])

    feed(sweep, runner, ask(), JOBS, tell)


STRATEGIES = {"autotune": ours, "TPE": tpe, "random": at_random, "grid": grid}


def regrets(sweep: Sweep, log: list[tuple[float, Outcome]]) -> np.ndarray:
    """After each trial: the seconds so far, and the mean and the worst bucket's distance from the grid's best."""
    times = [[each.timings[at].time_us if at in each.timings else math.inf for at in sweep.buckets] for _, each in log]
    behind = np.minimum.accumulate(times) / [sweep.best_us(bucket) for bucket in sweep.buckets] - 1
    return np.stack([[seconds for seconds, _ in log], behind.mean(1), behind.max(1)], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", type=Path, help='with "fp8" in the name, if the kernel was')
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", choices=STRATEGIES, nargs="+", default=STRATEGIES)
    parser.add_argument("--plot", type=Path)
    flags = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    paths = flags.sweeps or sorted(SWEEPS.glob("*.parquet"))
    figure = Figure(figsize=(4 * len(paths), 3.4), layout="constrained")
    print("| sweep | strategy | configs | seconds | mean bucket | worst bucket |\n" + "| --- " * 6 + "|")
    for path, axes in zip(paths, figure.subplots(1, len(paths), sharey=True, squeeze=False)[0], strict=True):
        sweep = Sweep.read(path, LARGEST.get(path.stem))
        for name in flags.only:
            runs = []
            for seed in range(1 if name == "grid" else flags.seeds):
                STRATEGIES[name](sweep, runner := Logged(sweep), seed, "fp8" in path.stem)
                runs.append(regrets(sweep, runner.log))
            curve = np.median(runs, axis=0)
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
