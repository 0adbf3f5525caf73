"""A stored profile as a figure."""

from typing import Any

from matplotlib.figure import Figure

from autotune.parts import PARTS

CAPTION = (
    "A bar is one step's GPU time, by part. The roofline is the least time that the GPU's memory and tensor cores "
    "allow for the parts that have one."
)


def title_of(profile: dict[str, Any]) -> str:
    return f"{profile['model']}, {profile['layers']} layers, in {profile['engine']} on {profile['device']}"


def step(load: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    bars = {"without us": load["without"]["parts_us"], "with us": load["with"]["parts_us"]}
    bars["roofline"] = load["roofline_us"]
    lefts = [0.0] * len(bars)
    for at, part in enumerate(PARTS):
        if any(widths := [float(bar.get(part, 0)) for bar in bars.values()]):
            axes.barh(list(bars), widths, left=lefts, label=part, color=f"C{at}" if at < 10 else "lightgrey")
            lefts = [left + width for left, width in zip(lefts, widths, strict=True)]
    axes.set_title(str(load["load"]).replace("$", r"\$"), loc="left")
    axes.set_xlabel("us")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
