"""A model's MoE layers, whole and on each GPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from autotune.errors import InputError, UnsupportedError, printable
from autotune.log import log
from autotune.models.files import Model, size
from autotune.models.quantisation import ExpertFormat, expert_formats, format_note, half_dtype
from autotune.models.split import Split, distinct, share
from autotune.moe.activations import NAMES, Activation
from autotune.moe.flags import MoEFlags
from autotune.moe.formats import FORMATS
from autotune.moe.shape import MoELayer

# Each flag's meaning, and its spellings, the most specific first. `top_k` is never one: it is a sampling setting.
_FIELDS = {
    "experts": ("the number of experts", (
        "num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts", "num_routed_experts", "n_experts",
    )),
    "topk": ("the experts for each token", (
        "num_experts_per_tok", "top_k_experts", "num_experts_per_token", "experts_per_token", "moe_topk", "moe_top_k",
        "moe_k", "num_selected_experts", "moe_router_topk", "router_top_k", "n_activated_experts",
    )),
    "intermediate": ("an expert's width", (
        "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size",
        "moe_inter_dim", "intermediate_size", "ffn_hidden_size",
    )),
    "hidden": ("the experts' input width", (
        "moe_latent_size", "routed_expert_hidden_size", "hidden_size", "d_model", "n_embd", "dim",
    )),
}  # fmt: skip
_ACTIVATION_FLAGS = ("activation", "ungated")
_LIMITS_AFTER_SILU = ("swiglu_limits", "expert_swiglu_limit_list")  # by layer
# Families whose experts are clamped, though some of their published configs do not say so.
_CLAMPED = ("step3p5", "step3p7", "deepseek_v4", "deepseek_ref")


def has_experts(model: Model) -> bool:
    counts = (size(model.text, _FIELDS[flag][1]) or 0 for flag in ("experts", "topk"))
    return model.text.get("enable_moe_block") is not False and max(counts) > 1


def _limits(model: Model) -> tuple[str | None, list[Any]]:
    """Returns the field that gives the clamps, and each distinct one among the MoE layers. None stands for no clamp."""
    for name in ("swiglu_limit", *_LIMITS_AFTER_SILU):
        if isinstance(value := model.text.get(name), list) and value:
            return name, distinct([value[at] or None for at in model.moe_layers() if at < len(value)]) or [None]
        if value:
            return name, [value]
    return None, [None]


def _activations(model: Model) -> list[Activation]:
    """Returns each distinct activation among the layers."""
    fields = ("moe_hidden_act", "mlp_hidden_act", "hidden_activation", "hidden_act")
    name = next((str(model.text[field]) for field in fields if model.text.get(field)), "silu")
    if model.is_of("gpt_oss"):  # whose hidden_act says silu
        name = "swigluoai"
    if name not in NAMES:
        raise UnsupportedError(
            f"experts with the activation {printable(name, 40)}",
            "autotune lacks it. Supply --activation to tune anyway.",
        )
    spellings = {"swigluoai": ("swiglu_alpha",), "situ": ("activation_situ_beta", "activation_situ_linear_beta")}
    constants = tuple(model.text[field] for field in spellings.get(name, ()) if model.text.get(field)) or None
    field, limits = _limits(model)
    clamps_after = field in _LIMITS_AFTER_SILU and not model.is_of("exaone_moe")
    return [Activation("swiglustep" if limit and clamps_after else name, limit, constants) for limit in limits]


def _formats(model: Model, flags: MoEFlags) -> list[ExpertFormat | UnsupportedError]:
    """Returns each distinct format among the layers, or else the one that the flags ask for."""
    typed = flags.layer_fields()
    if "dtype" not in typed:
        found = expert_formats(model)
    else:
        try:
            own = [each for each in expert_formats(model) if isinstance(each, ExpertFormat)]
        except InputError:
            own = []
        found = [each for each in own if each.dtype == typed["dtype"]]
        found = found or [ExpertFormat(typed["dtype"], scales=flags.usual_scales)]
    if typed.keys().isdisjoint(("block_shape", "scales")):
        return found
    return [ExpertFormat(each.dtype) if isinstance(each, ExpertFormat) else each for each in found]


def whole_layers(model: Model, flags: MoEFlags) -> Iterator[MoELayer | UnsupportedError]:
    """Yields each distinct layer. What the flags do not state comes from the model."""
    typed = flags.layer_fields()
    if "experts" not in typed and not has_experts(model):
        raise InputError(
            f"{model.name} has no experts: no field num_experts, or like. If it is a dense model, tune its attention "
            "with `autotune model`; else supply --experts N."
        )
    sizes: dict[str, Any] = {"bias": model.is_of("gpt_oss")}
    for flag, (what, names) in _FIELDS.items():
        sizes[flag] = typed[flag] if flag in typed else size(model.text, names)
        if sizes[flag] is None:
            raise model.missing(what, ("hidden_size",) if flag == "hidden" else names, f"--{flag}")
    try:
        activations = _activations(model) if typed.keys().isdisjoint(_ACTIVATION_FLAGS) else [Activation("silu")]
    except UnsupportedError as error:
        yield error
        return
    for weights, activation in product(_formats(model, flags), activations):
        if isinstance(weights, UnsupportedError):
            yield weights
            continue
        input_dtype = None if weights.dtype in ("bf16", "fp16") else half_dtype(model)
        yield MoELayer(**{"input_dtype": input_dtype, **sizes, **vars(weights), **activation.fields(), **typed})


def planned_layers(model: Model, flags: MoEFlags) -> list[MoELayer | UnsupportedError]:
    """Returns the whole layers, and logs a note on each thing that neither the flags nor the config tell."""
    layers = list(whole_layers(model, flags))
    if not any(isinstance(each, MoELayer) for each in layers):
        return layers
    typed = flags.layer_fields()
    is_told = not typed.keys().isdisjoint(("swiglu_limit", *_ACTIVATION_FLAGS))
    if model.is_of(*_CLAMPED) and not is_told and _limits(model)[0] is None:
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
    if split.expert_tp > 1 and whole.dtype in FORMATS:
        sliced = FORMATS[whole.dtype].on_shard(sliced)
    if split.ep > 1:
        sliced = replace(sliced, global_experts=whole.experts + split.redundant)
    return [with_shared_experts(replace(sliced, experts=count)) for count in split.experts_held(whole.experts)]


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
    experts, width, hidden = (size(model.text, _FIELDS[flag][1]) or 0 for flag in ("experts", "intermediate", "hidden"))
    layers = list(whole_layers(model, MoEFlags()))
    bits = min(4 if isinstance(each, UnsupportedError) else FORMATS[each.dtype].bits for each in layers)
    matrices = 2 if any(isinstance(each, MoELayer) and each.ungated for each in layers) else 3
    return len(model.moe_layers()) * experts * matrices * width * hidden * bits / 8
