"""The fields in which a model's config tells of its experts."""

import re
from typing import NamedTuple

from autotune.errors import UnsupportedError, printable
from autotune.models.files import Model, size

# Each flag's meaning, and its spellings, the most specific first. `top_k` is never one: it is a sampling setting.
FIELDS = {
    "experts": ("the number of experts", (
        "num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts", "num_routed_experts", "n_experts",
    )),
    "topk": ("the experts for each token", (
        "num_experts_per_tok", "top_k_experts", "num_experts_per_token", "experts_per_token", "moe_topk", "moe_top_k",
        "moe_k", "num_selected_experts", "moe_router_topk", "router_top_k", "n_activated_experts",
    )),
    "intermediate": ("an expert's width", (
        "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size",
        "moe_inter_dim", "expert_hidden_dim", "intermediate_size", "ffn_hidden_size",
    )),
    "hidden": ("the experts' input width", (
        "moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size", "hidden_size", "d_model", "n_embd", "dim",
    )),
}  # fmt: skip
_SHARED_MODULES = {  # by the field that has the shared expert's width
    "shared_expert_intermediate_size": "mlp.shared_expert",
    "moe_shared_expert_intermediate_size": "mixer.shared_experts",
    "shared_intermediate_size": "block_sparse_moe.shared_experts",
    "share_expert_dim": "share_expert",
}
_WITH_SHARED_GATE = ("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text")


def has_experts(model: Model) -> bool:
    counts = (size(model.text, FIELDS[flag][1]) or 0 for flag in ("experts", "topk"))
    return model.text.get("enable_moe_block") is not False and max(counts) > 1


def expert_count(model: Model) -> int | None:
    return size(model.text, FIELDS["experts"][1])


def experts_per_token(model: Model) -> int | None:
    return size(model.text, FIELDS["topk"][1])


class SharedExpert(NamedTuple):
    """The MLP that every token passes, beside its routed experts."""

    module: str  # its name in a checkpoint's layer
    width: int
    is_ungated: bool  # Its activation takes one row, and not a gate row and an up row.
    has_gate: bool  # A sigmoid of its input weights its result.


def shared_expert(model: Model) -> SharedExpert | None:
    text = model.text
    count = size(text, ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"))
    width = size(text, list(_SHARED_MODULES)) or (count or 0) * (size(text, ["moe_intermediate_size"]) or 0)
    if model.is_of("llama4", "llama4_text"):
        width = size(text, ["intermediate_size"]) or 0
    if not (width and has_experts(model)):
        return None
    module = next((module for field, module in _SHARED_MODULES.items() if text.get(field)), "mlp.shared_experts")
    return SharedExpert(module, width, text.get("mlp_hidden_act") == "relu2", model.is_of(*_WITH_SHARED_GATE))


def unknown_experts(model: Model) -> UnsupportedError | None:
    """A config that counts experts in a field that we do not read must not pass for a dense model's."""
    nested = {
        f"{name}.{key}": each
        for name, part in model.text.items()
        if isinstance(part, dict)
        for key, each in part.items()
    }
    counts = (name for name, value in {**model.text, **nested}.items() if type(value) is int and value > 1)
    found = next((name for name in counts if re.search(r"(?<!shared_)experts\b", name) and "vision" not in name), None)
    if found is None or model.text.get("enable_moe_block") is False:
        return None
    fix = f"autotune does not read the field {printable(found, 60)}. Supply --experts, --topk and --intermediate."
    return UnsupportedError("the MoE layer", fix)
