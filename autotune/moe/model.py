"""A model's MoE layers, whole and on each GPU."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from autotune.errors import InputError, UnsupportedError, printable
from autotune.log import log
from autotune.models.experts import FIELDS, has_experts
from autotune.models.files import Fields, Model, size
from autotune.models.quantisation import expert_format, format_note, half_dtype, has_fixed_groups
from autotune.models.quantisers import ExpertFormat
from autotune.models.split import Split, SplitError, distinct, share
from autotune.moe.activations import NAMES, Activation
from autotune.moe.flags import MoEFlags
from autotune.moe.formats import FORMATS
from autotune.moe.shape import MoELayer

_ACTIVATION_FLAGS = ("activation", "ungated")
_LIMITS_AFTER_SILU = ("swiglu_limits", "expert_swiglu_limit_list")  # by layer
# Families whose experts are clamped, though some of their published configs do not say so.
_CLAMPED = ("step3p5", "step3p7", "deepseek_v4", "deepseek_ref")


def _limit_field(model: Model) -> str | None:
    return next(filter(model.text.get, ("swiglu_limit", *_LIMITS_AFTER_SILU)), None)


def _activation(model: Model, fields: Fields) -> Activation:
    spellings = ("moe_hidden_act", "mlp_hidden_act", "hidden_activation", "hidden_act")
    name = next((str(fields[field]) for field in spellings if fields.get(field)), "silu")
    if model.is_of("gpt_oss") or (name == "silu" and fields.get("swiglu_alpha")):  # Their hidden_act says silu.
        name = "swigluoai"
    if name not in NAMES:
        raise UnsupportedError(
            f"experts with the activation {printable(name, 40)}",
            "autotune lacks it. Supply --activation to tune anyway.",
        )
    named = {"swigluoai": ("swiglu_alpha",), "situ": ("activation_situ_beta", "activation_situ_linear_beta")}
    constants = tuple(fields[field] for field in named.get(name, ()) if fields.get(field)) or None
    field = _limit_field(model)
    limit = fields[field] if field and not isinstance(fields[field], list) else None
    clamps_after = field in _LIMITS_AFTER_SILU and not model.is_of("exaone_moe")
    return Activation("swiglustep" if limit and clamps_after else name, limit or None, constants)


def _format(model: Model, layer: int, flags: MoEFlags) -> ExpertFormat:
    """Returns the layer's own format, or else the one that the flags ask for."""
    typed = flags.layer_fields()
    if "dtype" not in typed:
        found = expert_format(model, layer)
    else:
        found = ExpertFormat(typed["dtype"], scales=flags.usual_scales)
        for at in dict.fromkeys((layer, model.moe_layers()[-1])):  # An exception takes the details of the other layers.
            with suppress(InputError):
                if (own := expert_format(model, at)).dtype == typed["dtype"]:
                    found = own
                    break
    return found if typed.keys().isdisjoint(("block_shape", "scales")) else ExpertFormat(found.dtype)


def _whole_layer(model: Model, layer: int, flags: MoEFlags) -> MoELayer | UnsupportedError:
    typed, fields = flags.layer_fields(), model.fields_of(layer)
    sizes: dict[str, Any] = {"bias": model.is_of("gpt_oss")}
    for flag, (what, names) in FIELDS.items():
        sizes[flag] = typed[flag] if flag in typed else size(fields, names) or size(model.text, names)
        if sizes[flag] is None:
            raise model.missing(what, ("hidden_size",) if flag == "hidden" else names, f"--{flag}")
    try:
        activation = _activation(model, fields) if typed.keys().isdisjoint(_ACTIVATION_FLAGS) else Activation("silu")
        weights = _format(model, layer, flags)
    except UnsupportedError as error:
        return error
    input_dtype = None if weights.dtype in ("bf16", "fp16") else half_dtype(model)
    return MoELayer(**{"input_dtype": input_dtype, **sizes, **vars(weights), **activation.fields(), **typed})


def whole_layers(model: Model, flags: MoEFlags) -> list[MoELayer | UnsupportedError]:
    """Returns each distinct layer. What the flags do not state comes from the model."""
    if flags.experts is None and not has_experts(model):
        raise InputError(
            f"{model.name} has no experts: no field num_experts, or like. If it is a dense model, tune its attention "
            "with `autotune model`; else supply --experts N."
        )
    return distinct(_whole_layer(model, layer, flags) for layer in model.moe_layers())


def planned_layers(model: Model, flags: MoEFlags) -> list[MoELayer | UnsupportedError]:
    """Returns the whole layers, and logs a note on each thing that neither the flags nor the config tell."""
    layers = whole_layers(model, flags)
    if not any(isinstance(each, MoELayer) for each in layers):
        return layers
    typed = flags.layer_fields()
    is_told = not typed.keys().isdisjoint(("swiglu_limit", *_ACTIVATION_FLAGS))
    if model.is_of(*_CLAMPED) and not is_told and _limit_field(model) is None:
        log.warning(
            "note: %s gives no swiglu_limit, though its family has one. An engine would not clamp with this config, "
            "so neither does the plan. To change that, supply --swiglu-limit.",
            model.name,
        )
    if "dtype" not in typed and (note := format_note(model)):
        log.warning("%s", note)
    return layers


def on_each_gpu(whole: MoELayer, split: Split) -> list[MoELayer]:
    """Returns the distinct shares. Where the experts do not divide evenly, the first GPUs hold one more."""
    for name in ("experts", "intermediate", "hidden"):
        if (value := getattr(whole, name)) < 1:
            raise InputError(f"--{name} {printable(value)} is not a size. Use a whole number from 1.")
    sliced = replace(whole, intermediate=share("an expert's width", whole.intermediate, split.expert_tp))
    if whole.dtype in FORMATS and (split.expert_tp > 1 or whole.group_size or FORMATS[whole.dtype].is_packed):
        sliced = FORMATS[whole.dtype].on_shard(sliced)
    if split.ep > 1:
        sliced = replace(sliced, global_experts=whole.experts + split.redundant)
    return [with_shared_experts(replace(sliced, experts=count)) for count in split.experts_held(whole.experts)]


def require_whole_groups(whole: MoELayer, model: Model | None, split: Split, group: int | None = None) -> None:
    """Raises where an engine cannot load a shard, because it would cut a group of scales.

    `group` is that of a floating-point format, if the engine needs those whole too.
    """
    group = group or (whole.group_size if model is not None and has_fixed_groups(model) else None)
    if group and whole.intermediate % group:
        raise UnsupportedError(
            f"experts of width {whole.intermediate}", f"that is no multiple of their groups of {group}."
        )
    if group and (width := share("an expert's width", whole.intermediate, split.expert_tp)) % group:
        raise SplitError(f"an expert's shard, {width} wide, would cut the scale groups of {group}")


def with_shared_experts(layer: MoELayer) -> MoELayer:
    """An engine that fuses shared experts into the layer gives each GPU a copy of them, and sends every token there."""
    shared = layer.shared_experts or 0
    if shared < 0:
        raise InputError(f"--shared-experts {printable(shared)} must be 0 or more.")
    return replace(
        layer,
        experts=layer.experts + shared,
        topk=layer.topk and layer.topk + shared,
        global_experts=layer.global_experts and layer.global_experts + shared,
        shared_experts=shared or None,
    )


def expert_bytes(model: Model) -> float:
    """Returns the bytes of all routed experts, in the model's smallest format. An unknown one counts as 4 bits."""
    if not has_experts(model):
        return 0
    experts, width, hidden = (size(model.text, FIELDS[flag][1]) or 0 for flag in ("experts", "intermediate", "hidden"))
    layers = whole_layers(model, MoEFlags())
    bits = min(4 if isinstance(each, UnsupportedError) else FORMATS[each.dtype].bits for each in layers)
    matrices = 2 if any(isinstance(each, MoELayer) and each.ungated for each in layers) else 3
    return len(model.moe_layers()) * experts * matrices * width * hidden * bits / 8
