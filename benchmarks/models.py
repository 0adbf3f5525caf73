"""For in_transformers.py: a few layers of Qwen3-30B-A3B, and a table of decode speeds."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from timing import Row
from transformers import Qwen3MoeConfig

from autotune.measure.timer import summarise

FULL_WIDTH = {
    "vocab_size": 151_936, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
}  # fmt: skip
SMALL = {
    "vocab_size": 128, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
    "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
}  # fmt: skip


def model_config(layers: int, is_small: bool = False) -> Qwen3MoeConfig:
    sizes = SMALL if is_small else FULL_WIDTH
    return Qwen3MoeConfig(
        **sizes, num_hidden_layers=layers, norm_topk_prob=True, dtype="bfloat16", architectures=["Qwen3MoeForCausalLM"]
    )


def decode_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=512, help="tokens of each request")
    parser.add_argument("--steps", type=int, default=64, help="decode steps of each round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--csv", type=Path)
    return parser


def decode_row(entrant: str, batch: int, rates: Sequence[float], peak_bytes: int) -> Row:
    """From each round's tokens a second."""
    middle = summarise(rates)
    rate, spread = middle.time_us, middle.spread_us
    print(f"{entrant:22} batch {batch:3}  {rate:9.1f} ±{spread:6.1f} tokens/s  {peak_bytes / 1e9:.2f} GB", flush=True)
    return {"entrant": entrant, "batch": batch, "tokens_per_s": rate, "spread": spread, "peak_bytes": peak_bytes}


def print_gains(rows: Sequence[Row]) -> None:
    """At each batch size, our fastest entrant against the fastest of the others."""
    for batch in dict.fromkeys(row["batch"] for row in rows):
        ranked = sorted((row for row in rows if row["batch"] == batch), key=lambda row: -row["tokens_per_s"])
        ours = next(row for row in ranked if row["entrant"].startswith("ours"))
        peer = next(row for row in ranked if not row["entrant"].startswith("ours"))
        is_noise = abs(ours["tokens_per_s"] - peer["tokens_per_s"]) <= ours["spread"] + peer["spread"]
        print(
            f"batch {batch}: {ours['entrant']} is {ours['tokens_per_s'] / peer['tokens_per_s']:.3f}x {peer['entrant']}"
            f"{' (within the noise)' * is_noise}, with a peak of {ours['peak_bytes'] - peer['peak_bytes']:+,} bytes"
        )
