"""From a model's MoE layer, or the name of a file that an engine missed, to that engine's target."""

from __future__ import annotations

from autotune.engines.engine import Engine
from autotune.engines.names import Name
from autotune.engines.target import EngineTarget
from autotune.errors import InputError, UnsupportedError
from autotune.log import log
from autotune.models.files import Model
from autotune.models.quantisation import half_dtype
from autotune.models.split import Sizes
from autotune.moe.formats import FORMATS
from autotune.moe.model import FORMAT_FLAGS, planned_layers, with_shared_experts

_MOST_SHARED = 2


def engine_target(engine: Engine, sizes: Sizes) -> EngineTarget:
    """From one GPU's sizes."""
    if (dtype := sizes.get("dtype", "")) in FORMATS and FORMATS[dtype].is_packed:
        fix = (
            f"it reads no tuned file for them. Tune ours: drop --engine, or use autotune model --engine {engine.name}."
        )
        raise UnsupportedError(f"{engine.title}'s own kernel for {dtype} experts", fix)
    fields = {name: value for name, value in sizes.items() if name not in ("routing", "zero_points")}
    return EngineTarget(engine.problem(**fields), sizes.get("routing", "uniform"))


def _known(name: Name, model: Model | None, given: Sizes) -> Sizes:
    """The whole layer in the name's format. The model and the flags add what the name does not tell."""
    named = name.format_flags()
    half = given["dtype"] if given.get("dtype") in ("bf16", "fp16") else half_dtype(model) if model else "bf16"
    dtype = named.get("dtype", half)
    flags = {
        flag: value for flag, value in given.items() if given.get("dtype", dtype) == dtype or flag not in FORMAT_FLAGS
    }
    flags.pop("usual_scales", None)
    known = {**flags, "dtype": dtype} if model is None else planned_layers(model, {**flags, "dtype": dtype})[0]
    if isinstance(known, UnsupportedError):
        raise known
    if lacking := [f"--{flag} N" for flag in ("hidden", "topk") if flag not in known]:
        raise InputError(
            f"The file's name holds neither the hidden size nor top-k. Supply --model, or {' and '.join(lacking)}."
        )
    return known


def _experts(name: Name, known: Sizes, redundant: int, is_whole_width: bool) -> Sizes | None:
    """The routed experts here and on all GPUs, and the shared ones. None if the name is no share of the layer."""
    total = known.get("global_experts") or known.get("experts", 0) + redundant
    choices = [known["shared_experts"]] if "shared_experts" in known else range(_MOST_SHARED + 1)
    for shared in choices:
        if (routed := name.experts - shared) > 0 and total % routed == 0:
            return {"experts": routed, "global_experts": total or None, "shared_experts": shared}
    routed = name.experts - choices[0]
    if not is_whole_width or not 0 < routed < total:
        return None
    gpus = round(total / routed)
    is_uneven = routed in (total // gpus, total // gpus + 1)
    log.warning(
        f"note: E={name.experts} is no even share of {total} experts. It is timed as "
        + ("an uneven split" if is_uneven else "a split with redundant copies")
        + "; if the server has copies, say how many with --redundant-experts."
    )
    return {
        "experts": routed,
        "global_experts": total if is_uneven else total + -total % routed,
        "shared_experts": choices[0],
    }


def named_layer(name: Name, engine: Engine, model: Model | None, given: Sizes, redundant: int = 0) -> Sizes:
    """One GPU's sizes for the layer that a file's name stands for. What the name lacks is never guessed."""
    name.require_asked_by(engine)
    named = name.format_flags()
    if named.get("dtype", "bf16") not in FORMATS:
        raise InputError(f"This file is for dtype={name.dtype}, which autotune cannot tune. --static can check it.")
    known = _known(name, model, given)
    weights = FORMATS[known["dtype"]]
    width = name.width * (weights.per_byte if engine.packs_width else 1)
    whole_width = known.get("intermediate", width)
    experts = _experts(name, known, redundant, whole_width == width and engine.splits_unevenly)
    if whole_width % width or experts is None:
        raise InputError(
            f"E={name.experts},N={name.width} is no share of {known.get('experts', name.experts)} experts of width "
            f"{whole_width}. Check --model; if the server has redundant experts, supply --redundant-experts N."
        )
    known.pop("block_shape", None)
    if "block_shape" in named:
        known.pop("scales", None)
    elif "scales" in known and not engine.names_channels:
        named.pop("scales", None)
    refined = weights.on_shard(known, width) if known.get("group_size") else {}
    return with_shared_experts({**known, **named, **refined, **experts, "intermediate": width})
