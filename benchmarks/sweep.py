"""Records vLLM's kernel with every config of its search space at every bucket, for benchmarks/sweeps.

python benchmarks/sweep.py SHAPE FILE

A config that `autotune moe --engine vllm` drops as too large for the GPU is not compiled; its status says so.
A run that is interrupted goes on where FILE ends.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet
from replay import Sweep
from shapes import MOE_SHAPES
from timing import Row, announce

import autotune
from autotune import device as devices
from autotune.measure.results import Outcome
from autotune.problem import Config
from autotune.search.history import History
from autotune.search.plan import make_plan
from autotune.workers.runner import LocalRunner, Runner, Timeouts
from autotune.workers.spawning import spare_cores

_REPEATED_BELOW = 1.1  # times the best so far; slower configs are timed once


def measure_all(runner: Runner, configs: Sequence[Config], buckets: Sequence[int]) -> Iterator[Outcome]:
    history, waiting = History(buckets), list(configs)
    while len(history.outcomes) < len(configs):
        while waiting and len(configs) - len(waiting) - len(history.outcomes) < runner.capacity:
            runner.submit(waiting.pop(), {bucket: _REPEATED_BELOW * history.best_us(bucket) for bucket in buckets})
        for outcome in runner.collect(1.0):
            history.add(outcome)
            yield outcome


def rows_of(config: Config, buckets: Sequence[int], outcome: Outcome | None) -> Iterator[Row]:
    status = "dropped" if outcome is None else outcome.failure.status if outcome.failure else "ok"
    for tokens in buckets:
        timing = outcome.timings.get(tokens) if outcome else None
        yield config.to_entries()[0] | {
            "tokens": tokens,
            "status": status,
            "us": timing and timing.time_us,
            "row_error": timing and timing.row_error,
            "compile_s": outcome.compile_s if outcome else 0.0,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=MOE_SHAPES)
    parser.add_argument("table", type=Path, metavar="FILE", help="a Parquet file")
    flags, device = parser.parse_args(), devices.select("cuda")
    problem = autotune.VllmProblem(**vars(MOE_SHAPES[flags.shape]))
    plan = make_plan(autotune.EngineTarget(problem), device, None, None, None)
    configs = [config for structure in plan.space.structures.values() for config in structure]
    fitting = [config for config in configs if plan.feasible(config, plan.buckets[0])]
    if flags.table.exists():
        rows, recorded = parquet.read_table(flags.table).to_pylist(), Sweep.read(flags.table).outcomes
        fitting = [config for config in fitting if config not in recorded]
    else:
        rows = [row for config in configs if config not in fitting for row in rows_of(config, plan.buckets, None)]
    with LocalRunner(plan.target, device, plan.buckets[-1], 1234, spare_cores(), Timeouts()) as runner:
        announce(device, f"vLLM {problem.version()}; {flags.shape}; {len(fitting)} of {len(configs)} configs")
        try:
            for outcome in measure_all(runner, fitting, plan.buckets):
                rows += rows_of(outcome.config, plan.buckets, outcome)
        finally:
            parquet.write_table(pa.Table.from_pylist(rows), flags.table, compression="zstd")


if __name__ == "__main__":
    main()
