"""Enters runs of `autotune profile --json` in the table of whole steps, and prints their rows for docs/benchmarks.md.

python benchmarks/whole_step.py RUN.json ... [--csv FILE]

A run takes the place of an earlier one of the same model, in the same engine and on the same GPU.
"""

from collections.abc import Iterator

import pandas as pd
from run_tables import Run, about, enter_runs

SIDES = "without", "with"


def rows_of(run: Run) -> pd.DataFrame:
    rows = [
        {**about(run), "load": load["load"], "side": side}
        | {name: load[side][name] for name in ("clock_us", "gpu_us", "layers_us")}
        | {f"{part} us": time_us for part, time_us in load[side]["parts_us"].items()}
        for load in run["loads"]
        for side in SIDES
    ]
    return pd.DataFrame(rows)


def lines_of(run: Run, rows: pd.DataFrame) -> Iterator[list[str]]:
    for measure in ("clock_us", "layers_us"):
        gains = (f"{load['without'][measure] / load['with'][measure]:.2f}x" for load in run["loads"])
        yield [f"{rows['model'][0]}, {run['layers']} layers", measure, *gains]


if __name__ == "__main__":
    enter_runs(__doc__, "whole_step.csv", ["model", "engine", "device", "load", "side"], rows_of, lines_of)
