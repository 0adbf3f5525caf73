"""The MoE layers that the benchmarks time, and the folder of their recorded sweeps."""

from pathlib import Path

from autotune import MoEProblem

SWEEPS = Path(__file__).parent / "sweeps"
MOE_SHAPES = {
    "qwen3-next-fp8": MoEProblem(512, 2048, 512, 10, "fp8"),
    "qwen3-next-fp8-tp4": MoEProblem(512, 2048, 128, 10, "fp8"),
    "deepseek-v3-fp8-tp8": MoEProblem(256, 7168, 256, 8, "fp8"),
    "qwen3-30b-bf16": MoEProblem(128, 2048, 768, 8, "bf16"),
    "mixtral-bf16-tp2": MoEProblem(8, 4096, 7168, 2, "bf16"),
}
