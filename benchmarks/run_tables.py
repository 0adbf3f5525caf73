"""Enters runs of `autotune bench --json` or `autotune profile --json` in a table of `results/`."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

Run = dict[str, Any]


def about(run: Run) -> dict[str, Any]:
    """Returns the columns that say what ran."""
    return {"model": Path(run["model"]).name, **{name: run[name] for name in ("engine", "device", "layers")}}


def enter_runs(
    description: str,
    table: str,
    keys: Sequence[str],
    rows_of: Callable[[Run], pd.DataFrame],
    lines_of: Callable[[Run, pd.DataFrame], Iterable[Sequence[str]]],
) -> None:
    """A row replaces an earlier one with the same `keys`. `lines_of` gives the cells that are printed for the docs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("--csv", type=Path, default=Path(__file__).parent / "results" / table)
    flags = parser.parse_args()
    tables = [pd.read_csv(flags.csv)] if flags.csv.exists() else []
    for path in flags.runs:
        run = json.loads(path.read_bytes())
        tables.append(rows := rows_of(run))
        for cells in lines_of(run, rows):
            print("|", " | ".join(cells), "|")
    pd.concat(tables).drop_duplicates(keys, keep="last").to_csv(flags.csv, index=False)
