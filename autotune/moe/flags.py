"""The flags of `autotune moe`, and what they say of a layer."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

from typer import Option

from autotune.errors import InputError, printable
from autotune.models.files import Model
from autotune.moe.shape import MoELayer
from autotune.parsing import parse_sizes, stated


def _constants(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace(",", "x").split("x")))
    except ValueError:
        raise InputError(f"--activation-constants {printable(text)} is not a list of numbers, such as 4x25.") from None


@dataclass(frozen=True)
class MoEFlags:
    """Tune the fused MoE layer. Sizes that you leave out are those of --model, or else of Qwen3-Next-80B-A3B."""

    experts: Annotated[int | None, Option(help="Routed experts.  [default: 512]")] = None
    hidden: Annotated[int | None, Option(help="The experts' input width.  [default: 2048]")] = None
    intermediate: Annotated[int | None, Option(help="An expert's width.  [default: 512]")] = None
    topk: Annotated[int | None, Option(help="Experts for each token.  [default: 10]")] = None
    dtype: Annotated[
        str | None,
        Option(help="Of the weights: bf16, fp16, fp8, mxfp4, nvfp4, int4; for engines int8_w8a16.  [default: bf16]"),
    ] = None
    block_shape: Annotated[
        str | None, Option(metavar="NxK", help="fp8 weights under one scale, or none.  [default: 128x128]")
    ] = None
    scales: Annotated[str | None, Option(help="fp8 without blocks: channel or tensor.")] = None
    per_channel_quant: Annotated[bool, Option("--per-channel-quant", help="The same as --scales channel.")] = False
    static_scales: Annotated[bool, Option("--static-scales", help="fp8 activation scales are given.")] = False
    group_size: Annotated[int | None, Option(help="Integer weights under one scale.  [default: 128 for int4]")] = None
    zero_points: Annotated[bool, Option("--zero-points", help="Each group of int4 weights has one.")] = False
    input_dtype: Annotated[str | None, Option(help="Beside quantised weights: bf16 or fp16.  [default: bf16]")] = None
    activation_dtype: Annotated[
        str | None, Option(help="fp8 lets 4-bit weights multiply fp8 rows, which rounds more coarsely.")
    ] = None
    global_experts: Annotated[int | None, Option(help="Experts on all GPUs, when --experts are one GPU's.")] = None
    shared_experts: Annotated[
        int | None,
        Option(
            "--shared-experts", "--n-share-experts-fusion", help="Shared experts that the engine fuses into the layer."
        ),
    ] = None
    disable_shared_experts_fusion: Annotated[
        bool, Option("--disable-shared-experts-fusion", help="The same as --shared-experts 0.")
    ] = False
    activation: Annotated[
        str | None,
        Option(help="silu, gelu, gelu-tanh, swigluoai, swiglustep, situ, or relu2 without a gate.  [default: silu]"),
    ] = None
    ungated: Annotated[bool, Option("--ungated", help="The same as --activation relu2.")] = False
    swiglu_limit: Annotated[float | None, Option(help="Clamps gate and up.")] = None
    activation_constants: Annotated[
        str | None, Option(metavar="4x25", help="swigluoai's factor, or situ's bounds, if not the usual ones.")
    ] = None
    bias: Annotated[bool, Option("--bias", help="Both GEMMs have a bias.")] = False
    routing: Annotated[
        str | None,
        Option(help="The load to time: uniform, skewed, both, or a file of recorded ids. A stored one is kept."),
    ] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None
    layer_counts: tuple[int, ...] = ()  # No flag: the model's layers, and those of them that have experts.

    def for_model(self, model: Model) -> "MoEFlags":
        return replace(self, layer_counts=(model.layers, len(model.moe_layers()))) if self.routing else self

    @property
    def usual_scales(self) -> str | None:
        """In the engines' tuning scripts, fp8_w8a8 has blocks only if the checkpoint does."""
        return "tensor" if self.dtype == "fp8_w8a8" else None

    def layer_fields(self) -> dict[str, Any]:
        """Returns the fields of an `MoELayer` that these flags state, in the layer's spelling."""
        from autotune.moe.activations import Activation
        from autotune.moe.formats import ALIASES

        names = {each.name for each in fields(MoELayer)} - {"dtype", "block_shape"}
        found = {name: value for name, value in stated(self).items() if name in names}
        if self.dtype is not None and self.dtype != "auto":
            found["dtype"] = ALIASES.get(self.dtype, self.dtype)
        if self.per_channel_quant:
            found["scales"] = "channel"
        if self.disable_shared_experts_fusion:
            found["shared_experts"] = 0
        if self.block_shape is not None and self.block_shape.lower() != "none":
            found["block_shape"] = parse_sizes("--block-shape", self.block_shape, "128x128")
        elif self.block_shape is not None and found.get("dtype") == "fp8":
            found.setdefault("scales", "tensor")
        if self.activation is not None:
            found["activation"] = Activation(self.activation.replace("-", "_")).name
        if self.ungated and found.get("activation") == "silu":
            del found["activation"]
        if self.activation_constants is not None:
            found["activation_constants"] = _constants(self.activation_constants)
        return found
