"""Replays a recorded sweep in real time, through the real search and pool, on 1 to 8 workers. Needs no GPU.

python benchmarks/scaling.py [--workers 1 2 4 8] [--jobs 14]
"""

import argparse
import time

import optuna
from replay import ReplayRunner, Sweep
from shapes import SWEEPS
from strategies import search

from autotune.search.selection import FINALISTS, Selection, side_by_side
from autotune.target import Case
from autotune.workers.pool import PoolRunner


def run(sweep: Sweep, workers: int, jobs: int) -> tuple[int, float]:
    """Every config that the command would compile, then the final selection."""
    runner = PoolRunner([ReplayRunner(sweep, jobs, waits=True) for _ in range(workers)])
    started = time.monotonic()
    history = search(sweep, runner, "bucket", len(sweep.outcomes), seed=0, is_fp8=True)
    selection, cases = Selection(runner, history, id), [Case(1, "uniform")] * 4

    def decide(bucket: int) -> object:
        return selection.decide(bucket, history.best(bucket, 9)[-1], None, cases, FINALISTS)

    assert all(side_by_side(decide, sweep.buckets[::-1], runner.width))
    return len(history.outcomes), time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--jobs", type=int, default=14, help="compilers of each worker")
    flags, sweep, first_s = parser.parse_args(), Sweep.read(SWEEPS / "qwen3-next-fp8.parquet"), None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for workers in flags.workers:
        configs, seconds = run(sweep, workers, flags.jobs)
        first_s = first_s or seconds
        print(f"{workers} workers: {configs} configs in {seconds:.1f} s, {first_s / seconds:.2f}x", flush=True)


if __name__ == "__main__":
    main()
