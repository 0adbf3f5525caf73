"""What the plots and the report show, as DataFrames. All but `runs` take the trials of one run."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd

from autotune.analysis.trials import CHOICE


def runs(trials: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for _, run in trials.groupby(["op", "shape", "device", "run"], observed=True, sort=False, dropna=False):
        yield run


def problem_name(run: pd.DataFrame) -> str:
    first = run.iloc[0]
    try:
        sizes = ", ".join(f"{name} {value}" for name, value in json.loads(first["shape"]).items())
    except (ValueError, AttributeError, TypeError):
        sizes = str(first["shape"])
    return f"{first['op']} ({sizes})"


def run_name(run: pd.DataFrame) -> str:
    first = run.iloc[0]
    return f"{first['device']}, Triton {first['triton']}, run {first['run']}"


def searched(run: pd.DataFrame) -> pd.DataFrame:
    """The search's times, each with `slowdown`: how many times its bucket's best it is."""
    wrong = run.loc[run["status"] != "ok", "config"]
    timed = run[(run["phase"] == "search") & (run["time_us"] > 0) & ~run["config"].isin(wrong)]
    return timed.assign(slowdown=timed["time_us"] / timed.groupby("bucket")["time_us"].transform("min"))


def results(run: pd.DataFrame) -> pd.DataFrame:
    """By bucket: the winner's time and the default's, from the final selection. Empty if the run ended before it."""
    finals = run[(run["phase"] == "race") & (run["status"] == "ok")]
    winners, defaults = (
        finals[finals[flag].fillna(False).astype(bool)].drop_duplicates("bucket", keep="last").set_index("bucket")
        for flag in ("is_winner", "is_default")
    )
    table = winners[["structure", "time_us", "spread_us", "limit_us", "bytes", "operations", "config"]].sort_index()
    table.insert(1, "default_us", defaults["time_us"].reindex(table.index))
    table.insert(4, "gain", table["default_us"] / table["time_us"])
    return table


def choices(trials: pd.DataFrame) -> pd.DataFrame:
    """Those that vary among these trials, under their own names."""
    found = trials[[name for name in trials if name.startswith(CHOICE) and trials[name].nunique() > 1]]
    return found.rename(columns=lambda name: name.removeprefix(CHOICE))


def at_bucket(run: pd.DataFrame, bucket: int | None = None) -> pd.DataFrame:
    """The search's times for the best structure at a bucket; by default, at the one with the most."""
    timed = searched(run)
    if len(timed):
        timed = timed[timed["bucket"] == (timed["bucket"].mode().max() if bucket is None else bucket)]
    return timed[timed["structure"] == timed.loc[timed["time_us"].idxmin(), "structure"]] if len(timed) else timed


def importance(run: pd.DataFrame, bucket: int | None = None) -> pd.Series:
    """For each choice: how much worse an additive model of log time fits without it, as a share of all such losses."""
    timed = at_bucket(run, bucket)
    varied = choices(timed)
    if varied.empty:
        return pd.Series(dtype=float)
    target = np.log(timed["slowdown"].to_numpy(float))
    levels = {name: pd.get_dummies(values.astype(str)).to_numpy(float) for name, values in varied.items()}

    def misfit(without: object) -> float:
        design = np.hstack([np.ones((len(target), 1)), *(each for name, each in levels.items() if name != without)])
        # A little shrinkage, or with few trials any set of choices would fit them exactly.
        weights = np.linalg.solve(design.T @ design + 0.1 * np.eye(design.shape[1]), design.T @ target)
        return float(np.square(design @ weights - target).sum())

    losses = (pd.Series({name: misfit(name) for name in levels}) - misfit(None)).clip(lower=0)
    return (losses / (losses.sum() or 1)).sort_values(ascending=False)


def convergence(run: pd.DataFrame) -> pd.DataFrame:
    """By trial, once every bucket has a time: how many times its final best the `mean` and the `worst` bucket take."""
    best = searched(run).pivot_table("slowdown", "trial", "bucket", "min").ffill().cummin().dropna()
    return pd.DataFrame({"mean": best.mean(axis=1), "worst": best.max(axis=1)})


def failures(run: pd.DataFrame) -> pd.Series:
    """How many configs failed, by status."""
    failed = run[run["status"] != "ok"].drop_duplicates(["config", "status"])
    return failed["status"].astype(str).value_counts()
