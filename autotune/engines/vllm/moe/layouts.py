"""Reads 4-bit experts as each of vLLM's methods has loaded them from a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autotune.engines.fallback import require_none
from autotune.models.quantisers import ExpertFormat
from autotune.moe.formats import FORMATS
from autotune.moe.formats.checkpoints import zeros_by_row
from autotune.moe.formats.packed import WIDTH_UNIT
from autotune.moe.problem import MoEProblem

Named = dict[str, Any]


class Layout(NamedTuple):
    """How one of vLLM's methods holds a checkpoint before it repacks it."""

    dtype: str  # as `Experts` takes it
    names: Named  # for each suffix of an argument of `Experts`, what follows "w13_" or "w2_" in a parameter's name
    integers: Callable[[Any], tuple[int, int, bool]] | None = None  # a method's bits, group, and if it has zeros


def _compressed(method: Any) -> tuple[int, int, bool]:
    return method.num_bits, method.group_size, not method.symmetric


def _auto(has_zeros: Callable[[Any], bool]) -> Callable[[Any], tuple[int, int, bool]]:
    def integers(method: Any) -> tuple[int, int, bool]:
        given = method.quant_config
        require_none({"its checkpoint has desc_act": getattr(given, "desc_act", False)})
        return given.weight_bits, given.group_size, has_zeros(given)

    return integers


_PLAIN = {"": "weight", "_scale": "weight_scale"}
_COMPRESSED = {"": "weight_packed", "_scale": "weight_scale"}
_AUTO = {"": "qweight", "_scale": "scales", "_zero": "qzeros"}
# By exact name, since a subclass may add a step that we would drop.
LAYOUTS = {
    "GptOssMxfp4MoEMethod": Layout("mxfp4", _PLAIN),
    "Mxfp4MoEMethod": Layout("mxfp4", _PLAIN),
    "PackedMxfp4MoEMethod": Layout("mxfp4", _COMPRESSED),
    "INCMxfp4MoEMethod": Layout("mxfp4", _COMPRESSED),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Layout("mxfp4", _COMPRESSED),
    "CompressedTensorsW4A8Mxfp4MoEMethod": Layout("mxfp4", _COMPRESSED),
    "ModelOptNvFp4FusedMoE": Layout("nvfp4", {**_PLAIN, "_global_scale": "weight_scale_2"}),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Layout("nvfp4", {**_COMPRESSED, "_global_scale": "weight_global_scale"}),
    "CompressedTensorsWNA16MoEMethod": Layout("int4", {**_COMPRESSED, "_zero": "weight_zero_point"}, _compressed),
    "MoeWNA16Method": Layout("int4", _AUTO, _auto(lambda given: given.has_zp)),
    "AutoGPTQMoEMethod": Layout("gptq", _AUTO, _auto(lambda given: not given.is_sym)),
    "AutoAWQMoEMethod": Layout("awq", _AUTO, _auto(lambda given: given.zero_point)),
}


def is_interleaved(layer: Any) -> bool:
    """Only gpt-oss has this activation, and vLLM's back ends for it know its constants by heart."""
    return bool(layer.activation.value == "swigluoai")


def format_of(layer: Any, method: Any) -> ExpertFormat:
    layout = LAYOUTS[type(method).__name__]
    require_none({"its experts move between GPUs (EPLB)": layer.moe_parallel_config.enable_eplb})
    if layout.integers is None:
        require_none({"its scales are compressed": getattr(method, "csf_scales", False)})
        weights, group = ExpertFormat(layout.dtype), getattr(FORMATS[layout.dtype], "group", WIDTH_UNIT)
    else:
        bits, group, has_zeros = layout.integers(method)
        require_none({f"its weights have {bits} bits": bits != 4, "its weights have no groups": group < 1})
        weights = ExpertFormat("int4", group_size=group, zero_points=bool(has_zeros))
        group = WIDTH_UNIT  # The methods for integers check their groups, or make them finer.
    # Only gpt-oss's loader cuts at whole groups. The general one divides weights and scales each by itself.
    width = layer.intermediate_size_per_partition
    require_none({f"its width of {width} cuts a group of {group}": width % group and not is_interleaved(layer)})
    return weights


def parameter_names(layout: Layout) -> dict[str, str]:
    """Returns the layer's parameter for each tensor of `Experts`. One that the checkpoint lacks gets a new name."""
    suffixes = {"_global_scale": "autotune_global_scale", **layout.names, "_bias": "bias"}
    matrices = ("w1", "w13"), ("w2", "w2")
    return {ours + suffix: f"{theirs}_{name}" for ours, theirs in matrices for suffix, name in suffixes.items()}


def loaded_arguments(layer: Any, layout: Layout, problem: MoEProblem) -> Named:
    """Returns the layer's tensors as `Experts` takes them."""
    is_loaded = {"zero": problem.zero_points, "bias": problem.bias, "global_scale": layout.dtype == "nvfp4"}
    found = {}
    for ours, theirs in parameter_names(layout).items():
        kind = ours.partition("_")[2]
        if not is_loaded.get(kind, True):
            continue
        values = getattr(layer, theirs).data
        if theirs.endswith("weight_global_scale"):  # compressed-tensors divides by it.
            values = 1 / values
        elif kind == "zero" and layout.dtype == "int4":
            values = zeros_by_row(values)
        elif kind == "scale" and layout.dtype == "nvfp4":  # Only dummy weights have signs there.
            values.view(torch.uint8).bitwise_and_(0x7F)
        found[ours] = values
    return found
