"""Each takes the trials of one run, and returns a Matplotlib figure. No name from a file is read as markup."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from autotune.analysis import tables
from autotune.registry import OPERATIONS


def _plain(text: object, width: int = 40) -> str:
    """Between dollar signs, Matplotlib would read formulas."""
    return "\n".join(textwrap.wrap(str(text), width, max_lines=2, placeholder="...")).replace("$", r"\$")


def _canvas(title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _saying(figure: Figure, text: str) -> Figure:
    axes = figure.axes[0]
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
    axes.set_axis_off()
    return figure


def _bars_around_one(axes: Axes, ratios: pd.Series, run: pd.DataFrame) -> None:
    axes.bar(range(len(ratios)), ratios - 1, bottom=1, color=["C0" if ratio >= 1 else "C3" for ratio in ratios])
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(ratios)), map(str, ratios.index), rotation=60)
    operation = OPERATIONS.get(run["op"].iloc[0])
    axes.set_xlabel(operation.bucket_label if operation else "bucket")
    axes.use_sticky_edges = False
    axes.yaxis.set_major_formatter("{x:.3f}x")


def gain(run: pd.DataFrame) -> Figure:
    (figure, axes), found = _canvas("Gain over the default"), tables.results(run).dropna(subset="gain")
    if found.empty:
        return _saying(figure, "No default was timed beside a winner in this run.")
    _bars_around_one(axes, found["gain"], run)
    axes.errorbar(range(len(found)), found["gain"], found["spread_us"] / found["time_us"], fmt="none", color="black")
    return figure


def roofline(run: pd.DataFrame) -> Figure:
    (figure, axes), found = _canvas("The winners under the roofline"), tables.results(run)
    found = found[(found["limit_us"] > 0) & (found["bytes"] > 0) & (found["operations"] > 0)]
    if found.empty:
        return _saying(figure, "No roofline was measured: that takes a GPU, and a target that counts its work.")
    found = found.assign(intensity=found["operations"] / found["bytes"]).sort_values("intensity")
    axes.loglog(
        found["intensity"], found["operations"] / found["limit_us"] / 1e6, "k_-", markersize=12, label="roofline"
    )
    rates = found["operations"] / found["time_us"] / 1e6
    axes.loglog(found["intensity"], rates, "o", markersize=4, label="winner of a bucket")
    shown: list[np.ndarray] = []
    for bucket, intensity in found["intensity"].items():
        point = np.array([intensity, rates[bucket]])
        if all(np.abs(np.log(point / other)).max() > np.log(1.6) for other in shown):
            shown.append(point)
            axes.annotate(str(bucket), (intensity, rates[bucket]), (5, -10), textcoords="offset points")
    axes.set(xlabel="operations a byte", ylabel="TFLOP/s")
    axes.set_xlim(found["intensity"].min() / 2, found["intensity"].max() * 2)  # decode's is all but constant
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend()
    return figure


def heat_map(run: pd.DataFrame, bucket: int | None = None, between: Sequence[str] | None = None) -> Figure:
    """The best time for each pair of values of two choices; by default, the two block sizes that matter most."""
    timed = tables.at_bucket(run, bucket)
    names = between or sorted(tables.importance(run, bucket).index, key=lambda name: "block" not in name)[:2]
    figure, axes = _canvas(
        "Best time, over the bucket's best" + (f", at {timed['bucket'].iloc[0]}" if len(timed) else "")
    )
    if len(names) < 2:
        return _saying(figure, "Fewer than two choices varied.")
    grid = (
        tables.choices(timed).assign(slowdown=timed["slowdown"]).pivot_table("slowdown", *names, "min", observed=True)
    )
    values = grid.to_numpy(float, na_value=np.nan)
    axes.imshow(values, cmap="YlOrRd", norm=LogNorm(1, 3), origin="lower", aspect="auto", alpha=0.7)
    for (row, column), value in np.ndenumerate(values):
        axes.text(column, row, "not tried" if np.isnan(value) else f"{value:.2f}x", ha="center", va="center")
    axes.set_yticks(range(len(grid)), map(_plain, grid.index))
    axes.set_xticks(range(len(grid.columns)), map(_plain, grid.columns))
    axes.set(ylabel=_plain(names[0]), xlabel=_plain(names[1]))
    return figure


def _ranking(axes: Axes, values: pd.Series) -> None:
    axes.barh(range(len(values)), values)
    axes.set_yticks(range(len(values)), map(_plain, values.index))
    axes.invert_yaxis()


def importance(run: pd.DataFrame, bucket: int | None = None) -> Figure:
    timed, shares = tables.at_bucket(run, bucket), tables.importance(run, bucket)
    figure, axes = _canvas("Which choices mattered" + (f", at {timed['bucket'].iloc[0]}" if len(timed) else ""))
    if shares.empty:
        return _saying(figure, "No choice varied.")
    _ranking(axes, shares.head(12))
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set_xlabel("share of what single choices explain")
    return figure


def convergence(run: pd.DataFrame) -> Figure:
    (figure, axes), found = _canvas("Best so far, behind the final best"), tables.convergence(run)
    if found.empty:
        return _saying(figure, "No config was timed.")
    for name, values in found.items():
        axes.step(found.index, 100 * (values - 1), where="post", label=f"{name} bucket", marker="." * (len(found) < 20))
    axes.set_xlabel("trials")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set_yscale("symlog", linthresh=1)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.legend()
    return figure


def failures(run: pd.DataFrame) -> Figure:
    (figure, axes), counts = _canvas("Failures by cause"), tables.failures(run)
    if counts.empty:
        return _saying(figure, "No config failed.")
    _ranking(axes, counts)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set_xlabel("configs")
    return figure


def comparison(run: pd.DataFrame, other: pd.DataFrame) -> Figure:
    """How much faster the winners of `run` are than those of `other`: after a Triton upgrade, or on another GPU."""
    figure, axes = _canvas(f"Speed against {_plain(tables.run_name(other), 44)}")
    ratios = (tables.results(other)["time_us"] / tables.results(run)["time_us"]).dropna()
    if ratios.empty:
        return _saying(figure, "The two runs have no winner at the same bucket.")
    _bars_around_one(axes, ratios, run)
    return figure
