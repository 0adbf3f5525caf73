"""Enters runs of `autotune bench --json` in the table of whole engines, and prints their rows for docs/benchmarks.md.

python benchmarks/whole_engine.py RUN.json ... [--csv FILE]

A run takes the place of an earlier one of the same model with as many layers, in the same engine and on the same GPU.
"""

from collections.abc import Iterator

import pandas as pd
from run_tables import Run, about, enter_runs


def rows_of(run: Run) -> pd.DataFrame:
    loads = pd.json_normalize(run["loads"], sep="_").dropna(axis="columns", how="all")
    figures = [name for name in loads.select_dtypes("number") if name.startswith("with")]
    room = {f"{side}_kv_cache_tokens": tokens for side, tokens in run["kv_cache_tokens"].items()}
    first, verdict = about(run), ["gain", "gain_uncertainty", "is_slower"]
    rows = loads.assign(**first)[[*first, "load", *figures, *verdict]].round(dict.fromkeys(figures, 2))
    return rows.assign(**room, log_probability_median=run["log_probabilities"]["median"]).round(4)


def lines_of(run: Run, rows: pd.DataFrame) -> Iterator[list[str]]:
    room = run["kv_cache_tokens"]
    gains = [*(f"{gain:.2f}x" for gain in rows["gain"]), f"{run['gain']:.3f}x"]
    name = rows["model"][0] + (f", {run['layers']} layers" if run["layers"] else "")
    yield [name, *gains, f"{room['with'] / room['without']:.2f}x"]


if __name__ == "__main__":
    enter_runs(__doc__, "whole_engine.csv", ["model", "engine", "device", "layers", "load"], rows_of, lines_of)
