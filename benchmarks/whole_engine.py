"""Enters runs of `autotune bench --json` in the table of whole engines, and prints their rows for docs/benchmarks.md.

python benchmarks/whole_engine.py RUN.json ... [--csv FILE]

A run takes the place of an earlier one of the same model with as many layers, in the same engine and on the same GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd


def rows_of(run: dict[str, Any]) -> pd.DataFrame:
    loads = pd.json_normalize(run["loads"], sep="_").dropna(axis="columns", how="all")
    figures = [name for name in loads.select_dtypes("number") if name.startswith("with")]
    about = {"model": Path(run["model"]).name, **{name: run[name] for name in ("engine", "device", "layers")}}
    room = {f"{side}_kv_cache_tokens": tokens for side, tokens in run["kv_cache_tokens"].items()}
    verdict = ["gain", "gain_uncertainty", "is_slower"]
    rows = loads.assign(**about)[[*about, "load", *figures, *verdict]].round(dict.fromkeys(figures, 2))
    return rows.assign(**room, log_probability_median=run["log_probabilities"]["median"]).round(4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("--csv", type=Path, default=Path(__file__).parent / "results/whole_engine.csv")
    flags = parser.parse_args()
    tables = [pd.read_csv(flags.csv)] if flags.csv.exists() else []
    for path in flags.runs:
        run = json.loads(path.read_bytes())
        tables.append(rows := rows_of(run))
        room = run["kv_cache_tokens"]
        gains = [*(f"{gain:.2f}x" for gain in rows["gain"]), f"{run['gain']:.3f}x"]
        name = rows["model"][0] + (f", {run['layers']} layers" if run["layers"] else "")
        print("|", " | ".join([name, *gains, f"{room['with'] / room['without']:.2f}x"]), "|")
    whole = pd.concat(tables).drop_duplicates(["model", "engine", "device", "layers", "load"], keep="last")
    whole.to_csv(flags.csv, index=False)


if __name__ == "__main__":
    main()
