"""Works out the layer that the name of an engine's MoE file stands for."""

from dataclasses import replace

from autotune.engines.tuned.moe.names import MoEName
from autotune.engines.tuned.moe.problem import EngineProblem
from autotune.errors import InputError, UnsupportedError
from autotune.log import log
from autotune.models.files import Model
from autotune.models.quantisation import half_dtype
from autotune.moe.flags import MoEFlags
from autotune.moe.formats import FORMATS
from autotune.moe.model import planned_layers, with_shared_experts
from autotune.moe.shape import MoELayer

_MOST_SHARED = 2
_UNKNOWN = 0  # a whole layer's experts or width, where only the name tells of them


def _dtype(name: MoEName, model: Model | None, typed: str | None) -> str:
    if name.dtype is not None:
        return "fp8" if name.dtype == "fp8_w8a8" else name.dtype
    if typed in ("bf16", "fp16"):
        return typed
    return half_dtype(model) if model else "bf16"


def _whole_layer(name: MoEName, model: Model | None, flags: MoEFlags) -> MoELayer:
    """Returns the whole layer in the name's format. The model and the flags add what the name does not tell."""
    typed = flags.layer_fields().get("dtype")
    dtype = _dtype(name, model, typed)
    if dtype not in FORMATS:
        raise InputError(f"This file is for dtype={name.dtype}, which autotune cannot tune. --static can check it.")
    if typed not in (None, dtype):  # The flags describe another format than the file's.
        flags = replace(flags, block_shape=None, scales=None, per_channel_quant=False, static_scales=False)
        flags = replace(flags, group_size=None, zero_points=False)
    flags = replace(flags, dtype=dtype)
    if model is not None:
        layer = planned_layers(model, flags)[0]
        if isinstance(layer, UnsupportedError):
            raise layer
        return layer
    if lacking := [f"--{flag} N" for flag in ("hidden", "topk") if getattr(flags, flag) is None]:
        raise InputError(
            f"The file's name holds neither the hidden size nor top-k. Supply --model, or {' and '.join(lacking)}."
        )
    return MoELayer(**{"experts": _UNKNOWN, "intermediate": _UNKNOWN, **flags.layer_fields()})


def _with_experts(name: MoEName, whole: MoELayer, redundant: int, may_be_uneven: bool) -> MoELayer | None:
    """Returns the layer with the name's routed and shared experts, or None if the name is no share of it."""
    total = whole.global_experts or whole.experts + redundant
    shared_counts = range(_MOST_SHARED + 1) if whole.shared_experts is None else [whole.shared_experts]
    for shared in shared_counts:
        routed = name.experts - shared
        if routed > 0 and total % routed == 0:
            return replace(whole, experts=routed, global_experts=total or None, shared_experts=shared)
    routed = name.experts - shared_counts[0]
    if not may_be_uneven or not 0 < routed < total:
        return None
    gpus = round(total / routed)
    is_uneven = routed in (total // gpus, total // gpus + 1)
    log.warning(
        f"note: E={name.experts} is no even share of {total} experts. It is timed as "
        + ("an uneven split" if is_uneven else "a split with redundant copies")
        + "; if the server has copies, say how many with --redundant-experts."
    )
    everywhere = total if is_uneven else total + -total % routed
    return replace(whole, experts=routed, global_experts=everywhere, shared_experts=shared_counts[0])


def _with_scales(name: MoEName, layer: MoELayer, kind: type[EngineProblem]) -> MoELayer:
    if name.dtype != "fp8_w8a8":
        return replace(layer, block_shape=None)
    if name.block_shape:
        return replace(layer, block_shape=name.block_shape, scales=None)
    if layer.scales and not kind.names_channels:
        return replace(layer, block_shape=None)
    return replace(layer, block_shape=None, scales="channel" if name.per_channel else "tensor")


def named_layer(
    name: MoEName, kind: type[EngineProblem], model: Model | None, flags: MoEFlags, redundant: int
) -> MoELayer:
    """Returns one GPU's share of the layer. What the name lacks is never guessed."""
    whole = _whole_layer(name, model, flags)
    weights = FORMATS[whole.dtype]
    width = name.width * (weights.per_byte if kind.packs_width else 1)
    whole_width = whole.intermediate or width
    layer = _with_experts(name, whole, redundant, whole_width == width and kind.splits_unevenly)
    if whole_width % width or layer is None:
        raise InputError(
            f"E={name.experts},N={name.width} is no share of {whole.experts or name.experts} experts of width "
            f"{whole_width}. Check --model; if the server has redundant experts, supply --redundant-experts N."
        )
    layer = _with_scales(name, replace(layer, intermediate=width), kind)
    return with_shared_experts(weights.on_shard(layer) if layer.group_size else layer)
