"""The number formats of a model's experts and cache, from each quantiser's way of describing them."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from autotune.errors import InputError, UnsupportedError, printable
from autotune.models.files import LAYER_COUNTS, Fields, Model, size
from autotune.models.split import distinct


@dataclass(frozen=True)
class ExpertFormat:
    """How a checkpoint stores a layer's experts. The fields are named as those of an MoE problem."""

    dtype: str
    block_shape: tuple[int, ...] | None = None
    scales: str | None = None
    static_scales: bool = False
    group_size: int | None = None
    zero_points: bool = False


_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.", "")
_BLOCKS = ("mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "ffn.", "moe.", "")
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_MODELOPT: dict[str, dict[str, Any]] = {
    "FP8": {"dtype": "fp8", "scales": "tensor", "static_scales": True},
    "FP8_PER_CHANNEL_PER_TOKEN": {"dtype": "fp8", "scales": "channel"},
    "FP8_PB_WO": {"dtype": "fp8", "block_shape": (128, 128)},
    "FP8_BLOCK_SCALES": {"dtype": "fp8", "block_shape": (128, 128)},
    "NVFP4": {"dtype": "nvfp4"},
    "W4A16_NVFP4": {"dtype": "nvfp4"},
}


def _unsupported(name: str) -> UnsupportedError:
    fix = "autotune cannot run this format. Use a 16-bit, fp8, MXFP4, NVFP4 or int4 checkpoint."
    return UnsupportedError(f"{printable(name, 60)} experts", fix)


def half_dtype(model: Model) -> str:
    """Engines run a float32 checkpoint in 16 bits too."""
    return "fp16" if (model.text.get("dtype") or model.text.get("torch_dtype")) == "float16" else "bf16"


def _description(model: Model) -> Fields:
    given = model.quantisation or {}
    return {**given, **given["quantization"]} if isinstance(given.get("quantization"), dict) else given


def _expert_names(model: Model, layer: int) -> list[str]:
    """Returns what the routed experts of this layer may be called in a checkpoint."""
    # In Gemma 4, `mlp` is a dense block beside the experts, and is often left unquantised.
    blocks = _BLOCKS[-2:] if model.text.get("enable_moe_block") else _BLOCKS
    return [
        f"{root}layers.{layer}.{block}experts{rest}"
        for root in _ROOTS
        for block in blocks
        for rest in ("", ".0.down_proj", ".0.w2")
    ]


class _Patterns:
    """Names of modules as quantisers list them: globs, `re:` patterns, or whole parts of a dotted name."""

    def __init__(self, patterns: Iterable[object]) -> None:
        self._parts, self._expressions = set[str](), []
        for text in map(str, patterns):
            if text.startswith("re:") or re.search(r"[*?\[]", text):
                try:
                    self._expressions.append(
                        re.compile(text[3:] if text.startswith("re:") else fnmatch.translate(text))
                    )
                except re.error:
                    raise InputError(f"The model's quantisation config has the broken pattern {text[:80]!r}.") from None
            else:
                self._parts.add(text)

    def match(self, names: Iterable[str]) -> bool:
        for name in names:
            words = name.split(".")
            runs = (".".join(words[first:last]) for last in range(len(words) + 1) for first in range(last))
            if any(each.match(name) for each in self._expressions) or not self._parts.isdisjoint(runs):
                return True
        return False


def _block(given: object) -> tuple[int, ...] | None:
    """Per-tensor checkpoints are known to say [0, None]."""
    sides = re.findall(r"\d{1,9}", str(given))
    return tuple(map(int, sides)) if len(sides) == 2 and all(map(int, sides)) else None


def _integer(bits: object, group_size: int | None, source: str, has_zeros: bool) -> dict[str, Any]:
    if bits not in (4, 8):
        raise _unsupported(f"{bits}-bit {source}")
    if bits == 4 and group_size is None:
        raise _unsupported("int4 without groups")
    zeros = {"zero_points": True} if has_zeros and bits == 4 else {}
    return {"dtype": f"int{bits}_w{bits}a16", "group_size": group_size, **zeros}


def _compressed(groups: list[Fields], names: list[str]) -> dict[str, Any]:
    ours = [group for group in groups if _Patterns(group.get("targets") or ()).match(names)]
    ours = ours or [group for group in groups if {"Linear", "FusedMoE"} & set(group.get("targets") or ["Linear"])]
    if not ours or not (weights := ours[0].get("weights")):
        return {}
    inputs, bits, group_size = ours[0].get("input_activations"), weights.get("num_bits"), size(weights, ["group_size"])
    if weights.get("type") == "int":
        if inputs:
            raise _unsupported(f"int{bits} with {inputs.get('num_bits')}-bit activations")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise _unsupported("desc_act (actorder: group)")
        return _integer(bits, group_size, "integers", weights.get("symmetric") is False)
    if bits == 4 and group_size in (16, 32):
        return {"dtype": "nvfp4" if group_size == 16 else "mxfp4"}
    if bits != 8 or group_size == 32:
        raise _unsupported(f"MXFP{bits}" if group_size == 32 else f"{bits}-bit floating-point")
    if not inputs:
        raise _unsupported("fp8 with 16-bit activations")
    if block := _block(weights.get("block_structure")):
        return {"dtype": "fp8", "block_shape": block}
    scales = "channel" if weights.get("strategy") == "channel" else "tensor"
    return {"dtype": "fp8", "scales": scales, "static_scales": not inputs.get("dynamic")}


def _modelopt(algorithm: object) -> dict[str, Any]:
    if algorithm not in _MODELOPT:
        raise _unsupported(str(algorithm))
    return _MODELOPT[str(algorithm)]


def _deepseek_v4(model: Model, given: Fields) -> dict[str, Any] | None:
    """Its `quant_method` is that of the dense layers. None if the experts are fp8 too."""
    experts = str(model.text.get("expert_dtype") or "").lower()
    if (algorithm := given.get("moe_quant_algo")) and not given.get("quantized_layers"):
        return _modelopt(algorithm)
    return {"dtype": "mxfp4"} if "fp4" in experts or _omits_expert_dtype(model) else None


def _omits_expert_dtype(model: Model) -> bool:
    return bool(model.text.get("compress_ratios")) and not model.text.get("expert_dtype")


def _quantised(model: Model, given: Fields, layer: int, ignored: _Patterns) -> dict[str, Any]:
    """The result is empty for experts that are not quantised."""
    method, names = str(given.get("quant_method") or "").lower(), _expert_names(model, layer)
    if given.get("weight_scale_encoding"):
        raise _unsupported("NVFP4 with compressed scales")
    if listed := given.get("quantized_layers"):
        mine = re.compile(rf"(?<!mtp\.)\blayers\.{layer}\..*\bexperts\b")
        if algorithm := next((each["quant_algo"] for name, each in listed.items() if mine.search(name)), None):
            return _modelopt(algorithm)
    if (method == "fp8" or model.text.get("expert_dtype")) and (found := _deepseek_v4(model, given)):
        return found
    if ignored.match(names) or (listed and method != "fp8"):
        return {}
    if (algorithm := given.get("quant_algo")) and not listed:
        return _modelopt(algorithm)
    if given.get("config_groups") and not listed:
        return _compressed(list(given["config_groups"].values()), names)
    if method == "fp8":
        if block := _block(given.get("weight_block_size")):
            if block == (1, 32):
                raise _unsupported("MXFP8")
            return {"dtype": "fp8", "block_shape": block}
        return {"dtype": "fp8", "scales": "tensor", "static_scales": given.get("activation_scheme") == "static"}
    if method == "mxfp4":
        return {"dtype": "mxfp4"}
    if method == "fbgemm_fp8":
        return {"dtype": "fp8", "scales": "channel"}
    if method in ("awq", "gptq", "awq_marlin", "gptq_marlin", "auto-round", "") and {"bits", "w_bit"} & set(given):
        if given.get("desc_act"):
            raise _unsupported("GPTQ desc_act")
        has_zeros = given.get("zero_point", "awq" in method) or given.get("sym") is False
        bits, group_size = size(given, ["bits", "w_bit"]), size(given, ["group_size", "q_group_size"])
        return _integer(bits, group_size, method.upper(), has_zeros)
    if "quant_algo" in given or not given:  # ModelOpt may quantise only the cache
        return {}
    if method:
        raise _unsupported(method.upper())
    raise KeyError("quant_method")


def expert_formats(model: Model) -> list[ExpertFormat | UnsupportedError]:
    """Returns each distinct format among the MoE layers."""
    if model.unread:
        raise InputError(f"{model.unread} Without it the experts' format is unknown; or supply --dtype.")
    given, found = _description(model), list[ExpertFormat | UnsupportedError]()
    try:
        ignored = _Patterns(pattern for name in _IGNORE_LISTS for pattern in given.get(name) or ())
        for layer in model.moe_layers():
            try:
                found.append(ExpertFormat(**_quantised(model, given, layer, ignored) or {"dtype": half_dtype(model)}))
            except UnsupportedError as error:
                found.append(error)
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{model.name} describes its quantisation in an unknown form. Supply --dtype.") from None
    return distinct(found)


def format_note(model: Model) -> str | None:
    """Says what `expert_formats` took for granted."""
    if not _omits_expert_dtype(model) or _description(model).get("quant_method") != "fp8":
        return None
    return (
        f"note: {model.name} gives no expert_dtype. vLLM then takes the experts for MXFP4, and so does the plan; "
        "SGLang looks at the weights. If they are fp8, supply --dtype fp8."
    )


def has_plain_shared_experts(model: Model) -> bool:
    """Tells whether the shared experts are left out of a quantisation that the routed ones have."""
    given, layer = _description(model), model.moe_layers()[0]
    lists = (given.get(name) for name in _IGNORE_LISTS)
    ignored = _Patterns(pattern for each in lists if isinstance(each, list) for pattern in each)
    routed = _expert_names(model, layer)
    shared = [
        name.replace("experts.0", block)
        for name in routed
        if "experts.0" in name
        for block in ("shared_experts", "shared_expert")
    ]
    return ignored.match(shared) and not ignored.match(routed)


def linear_block(model: Model, module: str | None = None) -> tuple[int, ...] | None:
    """Returns the block of fp8 weights under one scale, if this dense module of some layer has such.

    None is any module.
    """
    given, layers = _description(model), range(min(size(model.text, LAYER_COUNTS) or 1, 128))
    try:
        lists = () if given.get("moe_quant_algo") else (given.get(name) or () for name in _IGNORE_LISTS)
        ignored = _Patterns(pattern for each in lists for pattern in each)
        every = ([f"{root}layers.{layer}.{module}" for root in _ROOTS] for layer in layers)
        if (names := next((each for each in every if not (module and ignored.match(each))), None)) is None:
            return None
        if block := _block(given.get("weight_block_size")):
            return block if block[0] > 1 else None  # else MXFP8
        if groups := given.get("config_groups"):
            return _compressed(list(groups.values()), names).get("block_shape")
        return _MODELOPT.get(str(given.get("quant_algo")), {}).get("block_shape")
    except (AttributeError, KeyError, TypeError, UnsupportedError):
        return None


def cache_dtype(model: Model) -> str | None:
    given = _description(model)
    scheme = given.get("kv_cache_scheme")
    is_fp8 = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return "fp8" if is_fp8 or "FP8" in (scheme, given.get("kv_cache_quant_algo")) else None
