"""Enters runs of `autotune profile --json` in the table of whole steps, and prints their rows for docs/benchmarks.md.

python benchmarks/whole_step.py RUN.json ... [--csv FILE]

A run takes the place of an earlier one of the same model, in the same engine and on the same GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd

SIDES = "without", "with"


def rows_of(run: dict[str, Any]) -> pd.DataFrame:
    about = {name: run[name] for name in ("engine", "device", "layers")}
    rows = [
        {"model": Path(run["model"]).name, **about, "load": load["load"], "side": side}
        | {name: load[side][name] for name in ("clock_us", "gpu_us", "layers_us")}
        | {f"{part} us": time_us for part, time_us in load[side]["parts_us"].items()}
        for load in run["loads"]
        for side in SIDES
    ]
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("--csv", type=Path, default=Path(__file__).parent / "results/whole_step.csv")
    flags = parser.parse_args()
    tables = [pd.read_csv(flags.csv)] if flags.csv.exists() else []
    for path in flags.runs:
        run = json.loads(path.read_bytes())
        tables.append(rows_of(run))
        for measure in ("clock_us", "layers_us"):
            gains = (f"{load['without'][measure] / load['with'][measure]:.2f}x" for load in run["loads"])
            print("|", " | ".join([f"{Path(run['model']).name}, {run['layers']} layers", measure, *gains]), "|")
    whole = pd.concat(tables).drop_duplicates(["model", "engine", "device", "load", "side"], keep="last")
    whole.to_csv(flags.csv, index=False)


if __name__ == "__main__":
    main()
