"""A model's MoE layer, whole and on one GPU."""

from __future__ import annotations

import math

from autotune.errors import InputError
from autotune.models.files import Model, size
from autotune.models.formats import expert_format
from autotune.models.split import Sizes, Split, SplitError, share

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
_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "swiglu": "silu", "gelu": "gelu", "relu2": "relu2",
    "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_tanh": "gelu_tanh",
}  # fmt: skip
FORMAT_FLAGS = ("dtype", "block_shape", "scales", "static_scales", "group_size")


def has_experts(model: Model) -> bool:
    counts = (size(model.text, _FIELDS[flag][1]) or 0 for flag in ("experts", "topk"))
    return model.text.get("enable_moe_block") is not False and max(counts) > 1


def _activation(model: Model) -> str:
    names = ("moe_hidden_act", "mlp_hidden_act", "hidden_activation", "hidden_act")
    found = next((str(model.text[name]) for name in names if model.text.get(name)), "silu")
    if found not in _ACTIVATIONS:
        raise InputError(f"{model.name} has the activation {found}, which we lack. Supply --activation to tune anyway.")
    return _ACTIVATIONS[found]


def whole_layer(model: Model, given: Sizes) -> Sizes:
    """The flags that were given, and the rest from the model."""
    sizes = dict(given)
    if "experts" not in given and not has_experts(model):
        raise InputError(
            f"{model.name} has no experts: no field num_experts, or like. If it is a dense model, tune its attention "
            "with `autotune model`; else supply --experts N."
        )
    for flag, (what, names) in _FIELDS.items():
        if flag not in sizes:
            sizes[flag] = size(model.text, names)
        if sizes[flag] is None:
            raise model.missing(what, ("hidden_size",) if flag == "hidden" else names, f"--{flag}")
    if "activation" not in sizes:
        sizes["activation"] = _activation(model)
    if "dtype" in given and given["dtype"] in ("bf16", "fp16"):
        return sizes
    try:
        found = expert_format(model)
    except InputError:
        if "dtype" not in given:
            raise
        return sizes
    is_overridden = given.get("dtype", found["dtype"]) != found["dtype"] or {"block_shape", "scales"} & set(given)
    return {"dtype": found["dtype"], **sizes} if is_overridden else {**found, **sizes}


def sglang_fuses_shared(model: Model, sizes: Sizes, split: Split) -> bool:
    """Where SGLang does by default: DeepSeek-V3's layout, with no expert parallelism."""
    layout = size(model.text, ["n_routed_experts"]), size(model.text, ["n_shared_experts"])
    return layout == (256, 1) and "kv_lora_rank" in model.text and split.ep == 1 and "int" not in sizes["dtype"]


def finer(what: str, block: int, *sizes: int) -> int:
    """A shard that ends within a scale's block gets finer blocks, as the engines give it."""
    if (common := math.gcd(block, *sizes)) < 32:
        raise SplitError(f"an expert's shard, {sizes[0]} wide, would cut the {what} of {block} into parts under 32")
    return common


def on_one_gpu(whole: Sizes, split: Split, engine: str) -> Sizes:
    sizes = dict(whole)
    width = sizes["intermediate"] = share("an expert's width", whole["intermediate"], split.expert_tp)
    if split.ep > 1:
        sizes.update(
            experts=share("the number of experts", whole["experts"], split.ep), global_experts=whole["experts"]
        )
    if split.expert_tp == 1:
        return sizes
    if whole["dtype"] == "fp8" and not whole.get("scales"):
        block = whole.get("block_shape") or (128, 128)
        if len(block) == 2 and width % math.lcm(*block):
            side = finer("scale blocks", math.gcd(*block), width, whole["hidden"])
            sizes["block_shape"] = (side, block[1] if engine == "sglang" else side)
    elif (group := whole.get("group_size")) and width % group:
        sizes["group_size"] = finer("scale groups", group, width, whole["hidden"])
    return sizes
