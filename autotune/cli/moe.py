"""`autotune moe`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from autotune.cli.options import Shared, given, parse_sizes, with_shared_flags
from autotune.errors import InputError
from autotune.models.split import Sizes

Experts = Annotated[int | None, Option(help="Routed experts.  [default: 512]")]
Hidden = Annotated[int | None, Option(help="The experts' input width.  [default: 2048]")]
Intermediate = Annotated[int | None, Option(help="An expert's width.  [default: 512]")]
Topk = Annotated[int | None, Option(help="Experts for each token.  [default: 10]")]
Dtype = Annotated[
    str | None,
    Option(help="Of the weights: bf16, fp16, fp8; for engines also int8_w8a16, int4_w4a16.  [default: bf16]"),
]
Activation = Annotated[str | None, Option(help="silu, gelu, gelu-tanh, or relu2 without a gate.  [default: silu]")]
Routing = Annotated[
    str | None, Option(help="The load to time: uniform, skewed, both, or a file of recorded ids.  [default: uniform]")
]
SharedExperts = Annotated[int | None, Option(help="Shared experts that the engine fuses into the layer.")]
GroupSize = Annotated[int | None, Option(help="Integer weights under one scale.  [default: 128 for int4]")]

# As the engines' tuning scripts, and torch, spell them.
_DTYPES = {"auto": None, "fp8_w8a8": "fp8", "bfloat16": "bf16", "float16": "fp16", "int4": "int4_w4a16"}


def layer_flags(
    dtype: str | None = None, activation: str | None = None, block_shape: str | None = None, **others: object
) -> Sizes:
    sizes = given(
        dtype=_DTYPES.get(dtype or "", dtype), activation=activation and activation.replace("-", "_"), **others
    )
    if block_shape is not None and block_shape.lower() != "none":
        sizes["block_shape"] = parse_sizes("--block-shape", block_shape, "128x128")
    elif block_shape is not None and sizes.get("dtype") == "fp8":
        sizes.setdefault("scales", "tensor")
    return sizes


@with_shared_flags
def moe(
    shared: Shared,
    experts: Experts = None,
    hidden: Hidden = None,
    intermediate: Intermediate = None,
    topk: Topk = None,
    dtype: Dtype = None,
    block_shape: Annotated[
        str | None, Option(metavar="NxK", help="fp8 weights under one scale, or none.  [default: 128x128]")
    ] = None,
    scales: Annotated[str | None, Option(help="fp8 without blocks: channel or tensor.")] = None,
    static_scales: Annotated[bool, Option("--static-scales", help="fp8 activation scales are given.")] = False,
    group_size: GroupSize = None,
    global_experts: Annotated[int | None, Option(help="Experts on all GPUs, when --experts are one GPU's.")] = None,
    shared_experts: SharedExperts = None,
    activation: Activation = None,
    ungated: Annotated[bool, Option("--ungated", help="The same as --activation relu2.")] = False,
    routing: Routing = None,
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None,
    from_log: Annotated[
        str | None, Option(metavar="FILE|-", help="Tune what an engine's warning in this log names.")
    ] = None,
) -> None:
    """Tune the fused MoE layer. Sizes that you leave out are those of --model, or else of Qwen3-Next-80B-A3B."""
    sizes = layer_flags(
        dtype, activation, block_shape, experts=experts, hidden=hidden, intermediate=intermediate, topk=topk,
        scales=scales, static_scales=static_scales, group_size=group_size, global_experts=global_experts,
        shared_experts=shared_experts, ungated=ungated, routing=routing,
    )  # fmt: skip
    from autotune import device as devices
    from autotune.cli import layers
    from autotune.cli.tuning import run
    from autotune.engines.files import device_slug
    from autotune.models.files import read_model

    model = None if shared.model is None else read_model(shared.model)
    if from_log is None:
        return run([layers.moe_layer(model, sizes, shared.split, shared.engine or "native")], shared, max_tokens)

    names = layers.names_in_log(from_log)
    targets = [layers.named_layer(name, engine, model, sizes) for engine, name in names]
    if shared.engine == "native":
        targets = [layers.as_native(target) for target in targets]
    elif shared.engine not in (None, names[0][0]):
        raise InputError(f"The warning is {names[0][0]}'s, but --engine is {shared.engine}. Drop --engine.")
    if shared.dry_run and shared.device_name is None:
        shared = replace(shared, device_name=names[0][1].device)
    elif not shared.dry_run and not (here := devices.select_kinds(shared.device)[0][0]).is_interpreter:
        for engine, name in names:
            if name.device != device_slug(engine, here.name):
                raise InputError(f"The warning is from a {name.device}, and this is a {here.name}. Run this there.")
    run(targets, shared, max_tokens)
