"""Draws the README's plot from the table that moe_layer.py wrote."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

HERE = Path(__file__).parent


def main() -> None:
    rows = pd.read_csv(HERE / "results/moe_layer.csv").query("shape == 'qwen3-next-fp8' and routing == 'uniform'")
    figure = Figure(figsize=(8, 3), layout="constrained")
    best_us = rows[["vllm_us", "vllm_default_us", "vllm_grid_us"]].min(axis=1)
    axes, ratios = figure.subplots(), best_us / rows["ours_us"]
    buckets = [f"{tokens}\n{ratio:.2f}x" for tokens, ratio in zip(rows["tokens"], ratios, strict=True)]
    axes.bar(buckets, ratios - 1, bottom=1, label="autotune")
    axes.plot(buckets, best_us / rows["limit_us"], "_", color="black", markersize=16, label="roofline")
    axes.set(
        xlabel="tokens, and our speed",
        ylabel="speed over vLLM 0.36's best",
        title="Qwen3-Next's MoE layer in fp8, on an H100",
    )
    axes.tick_params(axis="x", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(HERE.parent / "docs/plots/moe.png", dpi=110)


if __name__ == "__main__":
    main()
