"""`autotune moe`."""

from typing import Annotated

from typer import Option

from autotune.cli.options import Shared, parse_sizes, with_shared_flags


@with_shared_flags
def moe(
    shared: Shared,
    experts: Annotated[int, Option(help="Experts on this GPU.")] = 512,
    hidden: Annotated[int, Option(help="The model's width.")] = 2048,
    intermediate: Annotated[int, Option(help="An expert's width on this GPU.")] = 512,
    topk: Annotated[int, Option(help="Experts for each token.")] = 10,
    dtype: Annotated[str, Option(help="Of the weights: bf16, fp16 or fp8.")] = "bf16",
    block_shape: Annotated[
        str | None, Option(metavar="NxK", help="fp8 weights under one scale, or none.  [default: 128x128]")
    ] = None,
    scales: Annotated[str | None, Option(help="fp8 without blocks: channel or tensor.")] = None,
    static_scales: Annotated[bool, Option("--static-scales", help="fp8 activation scales are given.")] = False,
    global_experts: Annotated[int | None, Option(help="Experts on all GPUs, when an expert_map is used.")] = None,
    activation: Annotated[str, Option(help="silu, gelu or gelu-tanh.")] = "silu",
    routing: Annotated[str, Option(help="The load to time: uniform or skewed.")] = "uniform",
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None,
) -> None:
    """Tune the fused MoE layer. Sizes that you leave out are those of Qwen3-Next-80B-A3B."""
    from autotune.kernels.moe.problem import MoEProblem

    block = None
    if block_shape is not None and block_shape.lower() != "none":
        block = parse_sizes("--block-shape", block_shape, "128x128")
    elif block_shape is not None and dtype == "fp8":
        scales = scales or "tensor"
    problem = MoEProblem(experts, hidden, intermediate, topk, dtype, block, scales, static_scales, global_experts)  # type: ignore[arg-type]

    from autotune.cli.tuning import run
    from autotune.targets.moe import MoETarget

    target = MoETarget(problem, routing, activation.replace("-", "_"))
    run(target, shared, "fused_moe", max_tokens)
