"""`autotune moe`, and what the other commands need to know of the MoE layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from autotune.errors import InputError, UnsupportedError, printable
from autotune.models.files import Model
from autotune.models.split import Sizes, Split
from autotune.operation import Operation
from autotune.parsing import parse_sizes
from autotune.problem import Config, Problem

if TYPE_CHECKING:
    from autotune.device import Device
    from autotune.moe.target import MoETarget

_USUAL = {"experts": 512, "hidden": 2048, "intermediate": 512, "topk": 10, "dtype": "bf16"}


@dataclass(frozen=True)
class Flags:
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
        Option(help="The load to time: uniform, skewed, both, or a file of recorded ids.  [default: uniform]"),
    ] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None


def _constants(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace(",", "x").split("x")))
    except ValueError:
        raise InputError(f"--activation-constants {printable(text)} is not a list of numbers, such as 4x25.") from None


def _require_ours(sizes: Sizes) -> None:
    from autotune.moe.formats import FORMATS, INT4_NAMES
    from autotune.moe.problem import MoEProblem

    if (dtype := sizes["dtype"]) in FORMATS and dtype not in (*MoEProblem.dtypes, *INT4_NAMES):
        fix = "our kernel cannot run them. Tune the engine's own kernel: add --engine vllm or sglang."
        raise UnsupportedError(f"{dtype} experts", fix)


class MoE(Operation):
    name, layer_name, function, flags = "moe", "the MoE layer", "fused_moe", Flags
    model_flags = (
        *("experts", "hidden", "intermediate", "topk", "dtype", "per_channel_quant", "routing"),
        *("activation", "swiglu_limit", "shared_experts", "disable_shared_experts_fusion"),
    )
    has_run: ClassVar = {"sm_90": ("bf16", "fp16", "fp8", "mxfp4", "nvfp4", "int4")}

    @property
    def problem(self) -> type[Problem]:
        from autotune.moe.problem import MoEProblem

        return MoEProblem

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        from autotune.moe.problem import MoEProblem

        return {
            MoEProblem(8, 4096, 3584, 2, "bf16"): (1, 64, 128, 4096),
            MoEProblem(128, 2048, 768, 2, "fp16", activation="swigluoai", bias=True): (1, 64),
            MoEProblem(dtype="fp8"): (1, 8, 64, 1024, 4096),
            MoEProblem(32, 2880, 736, 2, "mxfp4", activation="swigluoai", bias=True): (1, 64, 4096),
            MoEProblem(128, 2688, 1856, 2, "nvfp4", ungated=True, input_dtype="fp16"): (1, 64),
            MoEProblem(128, 2048, 768, 2, "int4", zero_points=True): (1, 64),
        }

    def read_flags(self, given: Sizes) -> Sizes:
        from autotune.moe.activations import Activation
        from autotune.moe.formats import ALIASES

        sizes = dict(given)
        if (dtype := sizes.pop("dtype", "auto")) != "auto":
            sizes["dtype"] = ALIASES.get(dtype, dtype)
        if dtype == "fp8_w8a8":  # in the engines' tuning scripts, blocks are only ever the checkpoint's
            sizes["usual_scales"] = "tensor"
        if sizes.pop("per_channel_quant", False):
            sizes["scales"] = "channel"
        if sizes.pop("disable_shared_experts_fusion", False):
            sizes["shared_experts"] = 0
        if (block := sizes.pop("block_shape", None)) is not None and block.lower() != "none":
            sizes["block_shape"] = parse_sizes("--block-shape", block, "128x128")
        elif block is not None and sizes.get("dtype") == "fp8":
            sizes.setdefault("scales", "tensor")
        if "activation" in sizes:
            sizes["activation"] = Activation(sizes["activation"].replace("-", "_")).name
        if sizes.get("ungated") and sizes.get("activation") == "silu":
            del sizes["activation"]
        if "activation_constants" in sizes:
            sizes["activation_constants"] = _constants(sizes["activation_constants"])
        return sizes

    def layers(self, model: Model | None, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        from autotune.moe.model import planned_layers

        if model is not None:
            return iter(planned_layers(model, given))
        return iter([{**_USUAL, **{name: value for name, value in given.items() if name != "usual_scales"}}])

    def layers_in(self, model: Model, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        from autotune.moe.model import has_experts

        if "experts" in given or has_experts(model):
            yield from self.layers(model, given)

    def on_each_gpu(self, layer: Sizes, split: Split) -> list[Sizes]:
        from autotune.moe.model import on_each_gpu

        _require_ours(layer)  # or a split that does not suit them would end a whole model's plan
        return on_each_gpu(layer, split)

    def target(self, sizes: Sizes) -> "MoETarget":
        from autotune.moe.problem import MoEProblem
        from autotune.moe.target import MoETarget

        _require_ours(sizes)
        fields = {name: value for name, value in sizes.items() if name not in ("routing", "shared_experts")}
        return MoETarget(MoEProblem(**fields), sizes.get("routing", "uniform"))

    def shared_bytes(self, problem: Any, config: Config, device: "Device") -> int:
        from autotune.moe import limits

        return limits.shared_bytes(problem, config, device)
