"""The number formats of a model's experts, dense layers and cache."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import replace

from autotune.errors import InputError, UnsupportedError, printable
from autotune.models import quantisers
from autotune.models.files import Fields, Model
from autotune.models.quantisers import QUANTISERS, ExpertFormat, block_of, method_of

_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.", "")
_BLOCKS = ("mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "ffn.", "moe.", "")
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
# The engines' ways to quantise a 16-bit checkpoint as they load it, each as a checkpoint would describe the result.
_AT_LOAD_TIME: dict[str, Fields] = {
    "fp8_per_tensor": {"quant_method": "fp8"},
    "fp8_per_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8_per_channel": {"quant_method": "fbgemm_fp8"},
}
# A field with one of these words in its name may change the experts' format, or list exceptions.
_MAY_MATTER = re.compile(r"expert|moe|dtype|format|layer|module|skip|ignor|exclu|bits|group|block|overrid|target")


def half_dtype(model: Model) -> str:
    """Engines run a float32 checkpoint in 16 bits too."""
    return "fp16" if (model.text.get("dtype") or model.text.get("torch_dtype")) == "float16" else "bf16"


def as_loaded(model: Model, dtype: str | None, quantization: str | None) -> Model:
    """To a server, a 16-bit type is that of the activations, and a checkpoint's own quantisation stays as it is."""
    if dtype is not None:
        model = replace(model, text={**model.text, "dtype": "float16" if dtype == "fp16" else "bfloat16"})
    if quantization and not model.quantisation:
        described = _AT_LOAD_TIME.get(quantization, {"quant_method": quantization})
        model = replace(model, quantisation={**described, "activation_scheme": "dynamic"})
    return model


def _description(model: Model) -> Fields:
    given = model.quantisation or {}
    return {**given, **given["quantization"]} if isinstance(given.get("quantization"), dict) else given


def _expert_names(model: Model, layer: int) -> list[str]:
    """Returns what the routed experts of this layer may be called in a checkpoint."""
    # In Gemma 4, `mlp` is a dense block beside the experts, and is often left unquantised.
    blocks = _BLOCKS[-2:] if model.text.get("enable_moe_block") else _BLOCKS
    return [f"{root}layers.{layer}.{block}experts" for root in _ROOTS for block in blocks]


def _omits_expert_dtype(model: Model) -> bool:
    return bool(model.text.get("compress_ratios")) and not model.text.get("expert_dtype")


def _as_deepseek_v4(model: Model, given: Fields, names: list[str]) -> ExpertFormat | None:
    """Its `quant_method` of fp8 is that of the dense layers. This returns None if the experts are fp8 too."""
    if listed := quantisers.listed_format(given, names):
        return listed
    if (algorithm := given.get("moe_quant_algo")) and not given.get("quantized_layers"):
        return quantisers.modelopt_format(algorithm)
    is_fp4 = "fp4" in str(model.text.get("expert_dtype")).lower() or _omits_expert_dtype(model)
    return quantisers.MXFP4 if is_fp4 else None


def _quantised(model: Model, given: Fields, layer: int) -> ExpertFormat | None:
    if not given:
        return None
    method = method_of(given)
    if method not in QUANTISERS:
        raise quantisers.unsupported(method.upper())
    read, known = QUANTISERS[method]
    for name, value in given.items():
        if value and _MAY_MATTER.search(name) and name not in known.split() and "kv_cache" not in name:
            fix = "autotune does not know that field. Tune them with `autotune moe --model MODEL --dtype FORMAT`."
            raise UnsupportedError(f"experts whose quantisation has {printable(name, 60)}", fix)
    names = _expert_names(model, layer)
    found = read(given, names)
    if found and method == "fp8":
        return _as_deepseek_v4(model, given, names) or found
    return found


def expert_format(model: Model, layer: int) -> ExpertFormat:
    """Returns the format of this layer's experts, or raises `UnsupportedError`."""
    if model.unread:
        raise InputError(f"{model.unread} Without it the experts' format is unknown; or supply --dtype.")
    try:
        return _quantised(model, _description(model), layer) or ExpertFormat(half_dtype(model))
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{model.name} describes its quantisation in an unknown form. Supply --dtype.") from None


def has_fixed_groups(model: Model) -> bool:
    """Tells whether the engines refuse a shard that cuts a group of integers. For other quantisers they halve it."""
    return "config_groups" in _description(model)


def format_note(model: Model) -> str | None:
    """Says what `expert_format` took for granted."""
    if not _omits_expert_dtype(model) or _description(model).get("quant_method") != "fp8":
        return None
    return (
        f"note: {model.name} gives no expert_dtype. vLLM then takes the experts for MXFP4, and so does the plan; "
        "SGLang looks at the weights. If they are fp8, supply --dtype fp8."
    )


def _is_listed(patterns: Iterable[object], names: list[str]) -> bool:
    """Matches a dense module in any quantiser's way: by a glob, an `re:` pattern, or whole parts of its name."""
    return any(
        quantisers.matches_exactly([each], names)
        or fnmatch.filter(names, each)
        or any(f".{each}." in f".{name}." for name in names)
        for each in map(str, patterns)
    )


def _ignored(given: Fields) -> list[object]:
    return [pattern for name in _IGNORE_LISTS if isinstance(given.get(name), list) for pattern in given[name]]


def has_plain_shared_experts(model: Model) -> bool:
    """Tells whether the shared experts are left out of a quantisation that the routed ones have."""
    ignored = _ignored(_description(model))
    experts = _expert_names(model, model.moe_layers()[0])
    routed = [f"{name}.0.{down}" for name in experts for down in ("down_proj", "w2")]
    shared = [name.replace("experts.0", block) for name in routed for block in ("shared_experts", "shared_expert")]
    return _is_listed(ignored, shared) and not _is_listed(ignored, [*experts, *routed])


def _quantised_linear(given: Fields, names: list[str]) -> ExpertFormat | None:
    """Returns None if the module is left in 16 bits."""
    if block := block_of(given.get("weight_block_size")):
        return ExpertFormat("fp8" if block[0] > 1 else "mxfp8", block_shape=block)
    method = method_of(given)
    if method == "modelopt" and (given.get("quantized_layers") or not given.get("quant_algo")):
        return quantisers.listed_format(given, names)
    if given.get("config_groups"):
        return quantisers.compressed_format(quantisers.compressed_group(given, names, ["Linear"]) or {})
    if method == "modelopt":
        return quantisers.modelopt_format(given["quant_algo"])
    scales = {"fp8": "tensor", "fbgemm_fp8": "channel"}.get(method)
    return None if method == "mxfp4" else ExpertFormat("fp8" if scales else method, scales=scales)


def linear_format(model: Model, module: str | None = None) -> ExpertFormat | None:
    """Returns the format of this dense module in the first layer that quantises it, or None if that is not known.

    A module of None is any.
    """
    given = _description(model)
    try:
        ignored = [] if given.get("moe_quant_algo") or not module else _ignored(given)
        every = ([f"{root}layers.{layer}.{module}" for root in _ROOTS] for layer in range(min(model.layers, 128)))
        quantised = (_quantised_linear(given, names) for names in every if given and not _is_listed(ignored, names))
        return next(filter(None, quantised), ExpertFormat(half_dtype(model)))
    except (AttributeError, KeyError, TypeError, UnsupportedError):
        return None


def linear_block(model: Model, module: str | None = None) -> tuple[int, ...] | None:
    """Returns the block of fp8 weights under one scale, if this dense module of some layer has such."""
    found = linear_format(model, module)
    return found.block_shape if found and found.dtype == "fp8" else None


def cache_dtype(model: Model) -> str | None:
    given = _description(model)
    scheme = given.get("kv_cache_scheme")
    is_fp8 = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return "fp8" if is_fp8 or "FP8" in (scheme, given.get("kv_cache_quant_algo")) else None
