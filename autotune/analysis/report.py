"""The trials as one HTML page that needs no other file, and as CSV."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from autotune.analysis import comparisons, plots, profiles, tables
from autotune.errors import InputError
from autotune.store import profiles as stored

_PLOTTED_RUNS = 24
_CAPTIONS = {
    plots.gain: "A bar is the default's time over the winner's, so above 1 tuning helped. A black line is the spread: "
    "a gain within it is noise.",
    plots.roofline: "The line is the most that this GPU allows, and a dot is a bucket's winner. "
    "The gap between them is all that any kernel could still gain.",
    plots.heat_map: "A cell is the best time that was seen with these two values, at the title's bucket. An empty "
    "cell was not tried.",
    plots.importance: "The longer the bar, the more of the differences in time that choice explains alone. The search "
    "tries more of what looks good, so this describes only the configs that were tried.",
    plots.convergence: "How much slower the best config so far was than the last best. If a line still falls "
    "at the right edge, more trials may help.",
    plots.failures: "How many configs were skipped, for each cause. None of them can be a winner.",
}
_COMPARISON = "A bar is the earlier run's time over this one's. Below 1, this run's winner is the slower."
_GAIN = (
    "A gain is the layer's speed with the plugin over that without it, as a geometric mean over the sizes. "
    "<code>autotune bench</code> measures what that comes to in a whole engine."
)
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>autotune report</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 84rem; margin: 2rem auto; padding: 0 1rem }
h2, p, details td:last-child { overflow-wrap: anywhere }
section { border-top: 1px solid #bbb; margin-top: 2rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1rem }
img { width: 100% } figure { margin: 0 } figcaption { color: #555; font-size: 90% }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; text-align: right; border-bottom: 1px solid #eee; vertical-align: top }
summary { cursor: pointer } details td:last-child { text-align: left }
</style>
<h1>autotune report</h1>"""


def _figure(figure: Figure, caption: str) -> str:
    data = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the headings have those names in full
        figure.savefig(data, format="png", dpi=110)
    title = escape(figure.axes[0].get_title("left"))
    image = f'<img alt="{title}" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'
    return f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"


def _table(frame: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        return frame.to_html(escape=True, index=False, border=0, na_rep="", float_format="{:.2f}".format)


def _section(run: pd.DataFrame, before: pd.DataFrame | None, is_plotted: bool) -> Iterator[str]:
    found = tables.results(run).reset_index()
    yield f"<section><h2>{escape(tables.problem_name(run))}</h2>"
    yield f"<p>{escape(tables.run_name(run))}: {run['config'].nunique()} configs.</p>"
    if is_plotted:
        figures = [_figure(plot(run), caption) for plot, caption in _CAPTIONS.items()]
        if before is not None:
            figures.append(_figure(plots.comparison(run, before), _COMPARISON))
        yield f'<div class="plots">{"".join(figures)}</div>'
    if found.empty:
        yield "<p>This run did not finish its final selection.</p>"
    else:
        yield _table(found[["bucket", "structure", "default_us", "time_us", "spread_us", "gain", "limit_us"]])
        yield f"<details><summary>Winning configs</summary>{_table(found[['bucket', 'config']])}</details>"
    if len(failed := run[run["status"] != "ok"]):
        causes = failed.groupby(["status", "cause"], observed=True).size().nlargest(50).reset_index(name="configs")
        yield f"<details><summary>Failures</summary>{_table(causes[['configs', 'status', 'cause']])}</details>"
    yield "</section>"


def _profile(path: Path) -> str:
    try:
        profile = stored.read(path)
        figures = "".join(_figure(profiles.step(load), profiles.CAPTION) for load in profile["loads"])
        return f'<section><h2>{escape(profiles.title_of(profile))}</h2><div class="plots">{figures}</div></section>'
    except InputError as error:
        return f"<p>{escape(str(error))}</p>"
    except (AttributeError, KeyError, TypeError, ValueError):
        return f"<p>{escape(str(path))} is left out: it is damaged.</p>"


def _against_the_engine(paths: Sequence[Path]) -> Iterator[str]:
    found = []
    for path in paths:
        try:
            found.append(comparisons.read(path))
        except InputError as error:
            yield f"<p>{escape(str(error))} It is left out.</p>"
    if found:
        yield f"<section><h2>Against the engine</h2><p>{_GAIN}</p>{_table(comparisons.summary(found))}"
        for each in found:
            title = escape(f"{each.layer} on {each.device}, in {each.comparison.software.engine}")
            yield f"<details><summary>{title}</summary>{_table(comparisons.times(each))}</details>"
        yield "</section>"


def page(trials: pd.DataFrame, profile_files: Sequence[Path] = (), choice_files: Sequence[Path] = ()) -> str:
    """Each run is also set against the one before it of the same problem, if there is one."""
    runs, latest = list(tables.runs(trials)), dict[str, pd.DataFrame]()
    parts = [_HEAD, *(f"<p>{escape(line)}</p>" for line in trials.attrs.get("skipped", ()))]
    parts += _against_the_engine(choice_files)
    parts += map(_profile, profile_files)
    if len(runs) > _PLOTTED_RUNS:
        parts.append(f"<p>Of {len(runs)} runs, the first {_PLOTTED_RUNS} have plots. Name other files for theirs.</p>")
    for at, run in enumerate(runs):
        parts += _section(run, latest.get(name := tables.problem_name(run)), at < _PLOTTED_RUNS)
        latest[name] = run
    return "\n".join([*parts, "</html>\n"])


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip("\n ").startswith(tuple("=+-@\t\r")) else value


def write_csv(trials: pd.DataFrame, path: Path) -> None:
    text = {name: values.map(_as_text, na_action="ignore") for name, values in trials.select_dtypes("category").items()}
    trials.assign(**text).to_csv(path, index=False, encoding="utf-8", compression=None)
