"""A model's MoE layers, whole and on each GPU."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from autotune.errors import InputError, UnsupportedError, printable
from autotune.log import log
from autotune.models.files import Model, size
from autotune.models.quantisation import expert_formats, format_note, half_dtype
from autotune.models.split import Sizes, Split, distinct, share
from autotune.moe.activations import NAMES, Activation
from autotune.moe.formats import FORMATS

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
FORMAT_FLAGS = ("dtype", "block_shape", "scales", "static_scales", "group_size", "zero_points")
_ACTIVATION_FLAGS = ("activation", "ungated")
_LIMITS_AFTER_SILU = ("swiglu_limits", "expert_swiglu_limit_list")  # by layer
# Families whose experts are clamped, though some of their published configs do not say so.
_CLAMPED = ("step3p5", "step3p7", "deepseek_v4", "deepseek_ref")


def has_experts(model: Model) -> bool:
    counts = (size(model.text, _FIELDS[flag][1]) or 0 for flag in ("experts", "topk"))
    return model.text.get("enable_moe_block") is not False and max(counts) > 1


def _limits(model: Model) -> tuple[str | None, list[Any]]:
    """The field that gives the clamps, and each distinct one among the MoE layers. None stands for no clamp."""
    for name in ("swiglu_limit", *_LIMITS_AFTER_SILU):
        if isinstance(value := model.text.get(name), list) and value:
            return name, distinct([value[at] or None for at in model.moe_layers() if at < len(value)]) or [None]
        if value:
            return name, [value]
    return None, [None]


def _activations(model: Model, given: Sizes) -> list[Sizes]:
    """Each distinct one among the layers."""
    if any(flag in given for flag in _ACTIVATION_FLAGS):
        return [{}]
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
    return [Activation("swiglustep" if limit and clamps_after else name, limit, constants).fields() for limit in limits]


def _formats(model: Model, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
    """Each distinct one among the layers, with the flags that were given over it."""
    if "dtype" not in given:
        found = expert_formats(model)
    else:
        try:
            found = [
                each for each in expert_formats(model) if isinstance(each, dict) and each["dtype"] == given["dtype"]
            ]
        except InputError:
            found = []
    usual = {"scales": given["usual_scales"]} if "usual_scales" in given else {}
    for each in found or [{"dtype": given["dtype"], **usual}]:
        if isinstance(each, UnsupportedError):
            yield each
            continue
        inputs = {} if each["dtype"] in ("bf16", "fp16") else {"input_dtype": half_dtype(model)}
        yield {**inputs, **({"dtype": each["dtype"]} if {"block_shape", "scales"} & set(given) else each)}


def whole_layers(model: Model, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
    """Each distinct layer, from the flags that were given and the rest from the model."""
    if "experts" not in given and not has_experts(model):
        raise InputError(
            f"{model.name} has no experts: no field num_experts, or like. If it is a dense model, tune its attention "
            "with `autotune model`; else supply --experts N."
        )
    sizes: Sizes = {"bias": True} if model.is_of("gpt_oss") else {}
    for flag, (what, names) in _FIELDS.items():
        sizes[flag] = given[flag] if flag in given else size(model.text, names)
        if sizes[flag] is None:
            raise model.missing(what, ("hidden_size",) if flag == "hidden" else names, f"--{flag}")
    try:
        activations = _activations(model, given)
    except UnsupportedError as error:
        yield error
        return
    flags = {name: value for name, value in given.items() if name != "usual_scales"}
    for weights, activation in product(list(_formats(model, given)), activations):
        yield weights if isinstance(weights, UnsupportedError) else {**sizes, **weights, **activation, **flags}


def planned_layers(model: Model, given: Sizes) -> list[Sizes | UnsupportedError]:
    """`whole_layers` for the user's own flags. A note names each thing that neither they nor the config tell."""
    layers = list(whole_layers(model, given))
    if not any(isinstance(each, dict) for each in layers):
        return layers
    is_told = not given.keys().isdisjoint(("swiglu_limit", *_ACTIVATION_FLAGS))
    if model.is_of(*_CLAMPED) and not is_told and _limits(model)[0] is None:
        log.warning(
            "note: %s gives no swiglu_limit, though its family has one. An engine would not clamp with this config, "
            "so neither does the plan. To change that, supply --swiglu-limit.",
            model.name,
        )
    if "dtype" not in given and (note := format_note(model)):
        log.warning("%s", note)
    return layers


def on_each_gpu(whole: Sizes, split: Split) -> list[Sizes]:
    """Where the experts do not divide evenly, the first GPUs hold one more than the others."""
    for name in ("experts", "intermediate", "hidden"):
        if whole[name] < 1:
            raise InputError(f"--{name} {printable(whole[name])} is not a size. Use a whole number from 1.")
    width = share("an expert's width", whole["intermediate"], split.expert_tp)
    sizes = {**whole, "intermediate": width}
    if split.expert_tp > 1 and whole["dtype"] in FORMATS:
        sizes.update(FORMATS[whole["dtype"]].on_shard(whole, width))
    counts = split.experts_held(whole["experts"])
    everywhere = {"global_experts": whole["experts"] + split.redundant} if split.ep > 1 else {}
    layers = [{**sizes, "experts": count, **everywhere} for count in counts]
    return [with_shared_experts(layer) for layer in layers]


def with_shared_experts(sizes: Sizes) -> Sizes:
    """An engine that fuses shared experts into the layer gives each GPU a copy of them, and sends every token there."""
    shared = sizes.get("shared_experts") or 0
    if shared < 0:
        raise InputError(f"--shared-experts {printable(shared)} must be 0 or more.")
    counts = {name: sizes[name] + shared for name in ("experts", "topk", "global_experts") if sizes.get(name)}
    return {**sizes, **counts, "shared_experts": shared or None}


def expert_bytes(model: Model) -> float:
    """Of all its routed experts, in the smallest format that it has. One that we do not know is taken for 4 bits."""
    if not has_experts(model):
        return 0
    experts, width, hidden = (size(model.text, _FIELDS[flag][1]) or 0 for flag in ("experts", "intermediate", "hidden"))
    layers = list(whole_layers(model, {}))
    bits = min(4 if isinstance(each, UnsupportedError) else FORMATS[each["dtype"]].bits for each in layers)
    matrices = 2 if any(isinstance(each, dict) and each.get("ungated") for each in layers) else 3
    return len(model.moe_layers()) * experts * matrices * width * hidden * bits / 8
