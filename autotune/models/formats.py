"""The number formats of a model's experts and cache, from each quantiser's way of describing them."""

from __future__ import annotations

import fnmatch
import re
from typing import Any

from autotune.errors import InputError
from autotune.models.files import Fields, Model, size

# What the weights of a routed expert are called, in a layer past the dense ones.
_EXPERT_NAMES = [
    f"{root}.layers.5.{block}.experts{rest}"
    for root in ("model", "language_model.model", "model.language_model", "backbone")
    for block in ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    for rest in ("", ".0.down_proj", ".0.w2")
]
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_MODELOPT: dict[str, dict[str, Any]] = {
    "FP8": {"dtype": "fp8", "scales": "tensor", "static_scales": True},
    "FP8_PER_CHANNEL_PER_TOKEN": {"dtype": "fp8", "scales": "channel"},
    "FP8_PB_WO": {"dtype": "fp8", "block_shape": (128, 128)},
    "FP8_BLOCK_SCALES": {"dtype": "fp8", "block_shape": (128, 128)},
}


class UnsupportedFormatError(InputError):
    def __init__(self, name: str, fix: str = "Use a bf16, fp16 or fp8 checkpoint of the model.") -> None:
        super().__init__(f"The experts are {name}, which autotune cannot run. {fix}")


def half_dtype(model: Model) -> str:
    """Engines run a float32 checkpoint in 16 bits too."""
    return "fp16" if (model.text.get("dtype") or model.text.get("torch_dtype")) == "float16" else "bf16"


def _description(model: Model) -> Fields:
    given = model.quantisation or {}
    return {**given, **given["quantization"]} if isinstance(given.get("quantization"), dict) else given


def _names_experts(pattern: object) -> bool:
    text = str(pattern)
    if not text.startswith("re:"):
        return any(fnmatch.fnmatchcase(name, text) or name.endswith(f".{text}") for name in _EXPERT_NAMES)
    try:
        return any(re.match(text[3:], name) for name in _EXPERT_NAMES)
    except re.error:
        raise InputError(f"The model's quantisation config has the broken pattern {text[:80]!r}.") from None


def _block(given: object) -> tuple[int, ...] | None:
    """Per-tensor checkpoints are known to say [0, None]."""
    sides = re.findall(r"\d+", str(given))
    return tuple(map(int, sides)) if len(sides) == 2 and all(map(int, sides)) else None


def _integer(bits: object, group_size: int | None, source: str) -> dict[str, Any]:
    if bits not in (4, 8):
        raise UnsupportedFormatError(f"{bits}-bit {source}")
    return {"dtype": f"int{bits}_w{bits}a16", "group_size": group_size}


def _compressed(groups: list[Fields]) -> dict[str, Any]:
    ours = [group for group in groups if any(map(_names_experts, group.get("targets") or ()))]
    ours = ours or [group for group in groups if {"Linear", "FusedMoE"} & set(group.get("targets") or ["Linear"])]
    if not ours or not (weights := ours[0].get("weights")):
        return {}
    inputs, bits, group_size = ours[0].get("input_activations"), weights.get("num_bits"), size(weights, ["group_size"])
    if weights.get("type") == "int":
        if inputs:
            raise UnsupportedFormatError(f"int{bits} with {inputs.get('num_bits')}-bit activations")
        return _integer(bits, group_size, "integers")
    if bits != 8 or group_size == 32:
        raise UnsupportedFormatError("NVFP4" if group_size == 16 else f"MXFP{bits}")
    if not inputs:
        raise UnsupportedFormatError("fp8 with 16-bit activations")
    if block := _block(weights.get("block_structure")):
        return {"dtype": "fp8", "block_shape": block}
    scales = "channel" if weights.get("strategy") == "channel" else "tensor"
    return {"dtype": "fp8", "scales": scales, "static_scales": not inputs.get("dynamic")}


def _quantised(given: Fields) -> dict[str, Any]:
    method = str(given.get("quant_method") or "").lower()
    if any(_names_experts(pattern) for name in _IGNORE_LISTS for pattern in given.get(name) or ()):
        return {}
    if algorithm := given.get("quant_algo"):
        if layers := given.get("quantized_layers"):
            algorithm = next((layer["quant_algo"] for name, layer in layers.items() if ".experts" in name), None)
        if algorithm and algorithm not in _MODELOPT:
            raise UnsupportedFormatError(str(algorithm))
        return _MODELOPT[algorithm] if algorithm else {}
    if given.get("config_groups"):
        return _compressed(list(given["config_groups"].values()))
    if method == "fp8":
        if block := _block(given.get("weight_block_size")):
            if block == (1, 32):
                raise UnsupportedFormatError("MXFP8")
            return {"dtype": "fp8", "block_shape": block}
        return {"dtype": "fp8", "scales": "tensor", "static_scales": given.get("activation_scheme") == "static"}
    if method == "fbgemm_fp8":
        return {"dtype": "fp8", "scales": "channel"}
    if method in ("awq", "gptq", "awq_marlin", "gptq_marlin", "auto-round", "") and {"bits", "w_bit"} & set(given):
        return _integer(size(given, ["bits", "w_bit"]), size(given, ["group_size", "q_group_size"]), method.upper())
    if method:
        raise UnsupportedFormatError(method.upper())
    return {}


def expert_format(model: Model) -> dict[str, Any]:
    """As values of the moe command's flags."""
    if "fp4" in str(model.text.get("expert_dtype")).lower():
        raise UnsupportedFormatError("MXFP4")
    try:
        return dict(_quantised(_description(model))) or {"dtype": half_dtype(model)}
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{model.name} describes its quantisation in an unknown form. Supply --dtype.") from None


def cache_dtype(model: Model) -> str | None:
    given = _description(model)
    scheme = given.get("kv_cache_scheme")
    is_fp8 = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return "fp8" if is_fp8 or "FP8" in (scheme, given.get("kv_cache_quant_algo")) else None
