"""Reads Mistral's `params.json` as the `config.json` that says the same."""

from collections.abc import Mapping
from typing import Any

MISTRAL = "params.json"
_NAMES = {
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "expert_hidden_dim": "moe_intermediate_size",
    "route_every_n": "moe_layer_freq",
    "vision_encoder": "vision_config",
    "sliding_window": "sliding_windows",
}


def _quantisation(given: Any) -> Any:
    if not isinstance(given, dict) or "qformat_weight" not in given:
        return given
    if given["qformat_weight"] != "fp8_e4m3":
        return {"quant_method": given["qformat_weight"]}
    is_dynamic = given.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if is_dynamic else "static",
        "weight_block_size": [given.get("block_size_out"), given.get("block_size_in")],
    }


def from_params(params: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(params)
    for part in ("moe", "dsa"):
        if isinstance(params.get(part), dict):
            fields |= params[part]
    if params.get("quantization"):
        fields["quantization_config"] = _quantisation(params["quantization"])
    return {_NAMES.get(name, name): value for name, value in fields.items()}
