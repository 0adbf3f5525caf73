"""The MoE layers that the benchmarks time, their inputs and their recorded sweeps."""

from pathlib import Path

from replay import Sweep

from autotune import MoEProblem
from autotune.moe.arguments import MoEArguments
from autotune.problem import Config
from autotune.search.history import History
from autotune.target import Case, Site, Target

SWEEPS = Path(__file__).parent / "sweeps"
MOE_SHAPES = {
    "qwen3-next-fp8": MoEProblem(512, 2048, 512, 10, "fp8"),
    "qwen3-next-fp8-tp4": MoEProblem(512, 2048, 128, 10, "fp8"),
    "deepseek-v3-fp8-tp8": MoEProblem(256, 7168, 256, 8, "fp8"),
    "qwen3-30b-bf16": MoEProblem(128, 2048, 768, 8, "bf16"),
    "mixtral-bf16-tp2": MoEProblem(8, 4096, 7168, 2, "bf16"),
}
PACKED_SHAPES = {
    "gpt-oss-120b-mxfp4": MoEProblem(128, 2880, 2880, 4, "mxfp4", activation="swigluoai", bias=True),
    "deepseek-v4-flash-mxfp4-tp4": MoEProblem(256, 4096, 512, 6, "mxfp4", swiglu_limit=10),
    "kimi-k2.5-int4-tp8": MoEProblem(384, 7168, 256, 8, "int4", group_size=32),
    "qwen3-next-nvfp4": MoEProblem(512, 2048, 512, 10, "nvfp4"),
}
LEADERS = 4  # a sweep's own times are too short to tell them apart, so they are timed again


def grid_leaders(shape: str) -> dict[int, list[Config]]:
    """vLLM's fastest configs in each bucket of the full grid."""
    sweep = Sweep.read(SWEEPS / f"{shape}.parquet")
    grid = History(sweep.buckets)
    for outcome in sweep.outcomes.values():
        grid.add(outcome)
    return {tokens: grid.best(tokens, LEADERS) for tokens in sweep.buckets}


def moe_draws(target: Target, tokens: int, routing: str, site: Site) -> list[MoEArguments]:
    """Inputs to time on. A few tokens touch a few experts, so they take more draws to leave the L2 cache cold."""
    return [target.inputs(Case(tokens, routing, draw), site) for draw in range(32 if tokens <= 16 else 8)]
