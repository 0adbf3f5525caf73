"""How each quantiser describes the format of a layer's experts, and its exceptions.

Each has its own list of exceptions, and its own way to match names against it. These functions follow vLLM's.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.errors import InputError, UnsupportedError, printable
from autotune.models.files import Fields, size


@dataclass(frozen=True)
class ExpertFormat:
    """How a checkpoint stores a layer's experts. The fields are named as those of an MoE problem."""

    dtype: str
    block_shape: tuple[int, ...] | None = None
    scales: str | None = None
    static_scales: bool = False
    group_size: int | None = None
    zero_points: bool = False


class Quantiser(NamedTuple):
    # From the description and the names that a layer's experts may have, to their format; None if it is unquantised.
    read: Callable[[Fields, Sequence[str]], ExpertFormat | None]
    fields: str  # the fields that it follows, or that say nothing of the experts


MXFP4, NVFP4 = ExpertFormat("mxfp4"), ExpertFormat("nvfp4")
MODELOPT = {
    "FP8": ExpertFormat("fp8", scales="tensor", static_scales=True),
    "FP8_PER_CHANNEL_PER_TOKEN": ExpertFormat("fp8", scales="channel"),
    "FP8_PB_WO": ExpertFormat("fp8", block_shape=(128, 128)),
    "FP8_BLOCK_SCALES": ExpertFormat("fp8", block_shape=(128, 128)),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_DOWN = ("down_proj", "w2")


def unsupported(name: str) -> UnsupportedError:
    fix = "autotune cannot run this format. Use a 16-bit, fp8, MXFP4, NVFP4 or int4 checkpoint."
    return UnsupportedError(f"{printable(name, 60)} experts", fix)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error:
        raise InputError(f"The model's quantisation config has the broken pattern {text[:80]!r}.") from None


def block_of(given: object) -> tuple[int, ...] | None:
    """Per-tensor checkpoints are known to say [0, None]."""
    sides = re.findall(r"\d{1,9}", str(given))
    return tuple(map(int, sides)) if len(sides) == 2 and all(map(int, sides)) else None


def _listed(given: Fields, *names: str) -> list[str]:
    """Returns the first of these lists that is not empty."""
    return [str(each) for each in next(filter(None, map(given.get, names)), ())]


def _names_it_or_a_part(listed: Iterable[str], names: Sequence[str]) -> bool:
    starts = tuple(f"{name}." for name in names)
    return any(f"{each}.".startswith(starts) for each in listed)


def _matches_a_glob(listed: Iterable[str], names: Sequence[str]) -> bool:
    return any(fnmatch.filter(names, each) for each in listed if "*" in each)


def _integer(bits: object, group_size: int | None, source: str, has_zeros: bool) -> ExpertFormat:
    if bits not in (4, 8):
        raise unsupported(f"{bits}-bit {source}")
    if bits == 4 and group_size is None:
        raise unsupported("int4 without groups")
    if group_size and group_size % 32:
        raise unsupported(f"int{bits} in groups of {group_size}")
    return ExpertFormat(f"int{bits}_w{bits}a16", group_size=group_size, zero_points=has_zeros and bits == 4)


def _fp8(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    ignored = _listed(given, "ignored_layers", "modules_to_not_convert")
    ends = tuple(f".{each}" for each in ignored)
    if any(name in ignored or name.endswith(ends) for name in names):
        return None
    if _names_it_or_a_part(ignored, names) or _matches_a_glob(ignored, names):
        return None
    stored = str(given.get("store_dtype") or given.get("expert_dtype") or "fp8").lower()
    if stored in ("mxfp4", "fp4"):
        return MXFP4
    if stored != "fp8":
        raise unsupported(stored)
    if block := block_of(given.get("weight_block_size")):
        if block == (1, 32):
            raise unsupported("MXFP8")
        return ExpertFormat("fp8", block_shape=block)
    return ExpertFormat("fp8", scales="tensor", static_scales=given.get("activation_scheme") == "static")


def _fbgemm(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    is_ignored = _names_it_or_a_part(_listed(given, "modules_to_not_convert"), names)
    return None if is_ignored else ExpertFormat("fp8", scales="channel")


def _awq(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    if any(each in name for each in _listed(given, "modules_to_not_convert") for name in names):
        return None
    bits, group_size = size(given, ["w_bit", "bits"]), size(given, ["q_group_size", "group_size"])
    return _integer(bits, group_size, "AWQ", bool(given.get("zero_point", True)))


def _gptq(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    for rule, changes in (given.get("dynamic") or {}).items():  # The first rule that matches counts.
        if any(map(pattern(rule.removeprefix("-:").removeprefix("+:")).match, names)):
            if rule.startswith("-:"):
                return None
            given = {**given, **changes}
            break
    groups = given.get("modules_in_block_to_quantize") or ()
    modules = (each for group in groups for each in (group if isinstance(group, list) else [group]))
    owners = [found[0] for each in modules if (found := re.match(r"(.*\.)?experts(?=\.|$)", each))]
    if owners and not any(f".{name}".endswith(f".{owner}") for owner in owners for name in names):
        return None
    if given.get("desc_act"):
        raise unsupported("GPTQ desc_act")
    return _integer(size(given, ["bits"]), size(given, ["group_size"]), "GPTQ", given.get("sym") is False)


def _is_autorounds_rule(rule: str, name: str) -> bool:
    if re.search(r"[*+?^$()[\]{}|\\]", rule):
        return bool(pattern(rule).search(name))
    return f".{name}".endswith(f".{rule}") or rule.startswith(f"{name}.")


def _autoround(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    blocks = given.get("block_name_to_quantize") or given.get("to_quant_block_names") or [""]
    starts = tuple(blocks.split(",") if isinstance(blocks, str) else blocks)
    rules = sorted((given.get("extra_config") or {}).items(), key=lambda rule: rule[0] not in names)  # Names go first.
    matching = (each for rule, each in rules if any(_is_autorounds_rule(rule, name) for name in names))
    changes: Fields = next(matching, {})
    is_in_a_block = any(name.startswith(starts) for name in names)
    given = {**given, **({} if is_in_a_block else {"bits": 16}), **changes}
    bits, kind = size(given, ["bits"]) or 16, str(given.get("data_type", "int"))
    if bits >= 16:
        return None
    if kind == "int":
        return _integer(bits, size(given, ["group_size"]), "AutoRound", given.get("sym") is False)
    if "mx_fp" in kind and bits == 4:
        return MXFP4
    raise unsupported(f"{bits}-bit {kind}")


def matches_exactly(listed: Iterable[object], names: Sequence[str]) -> bool:
    """This is how compressed-tensors matches: by an equal name, or by a pattern after `re:`."""
    return any(
        any(map(pattern(each[3:]).match, names)) if each.startswith("re:") else each in names
        for each in map(str, listed)
    )


def compressed_format(group: Fields) -> ExpertFormat | None:
    """Reads one of the `config_groups` of compressed-tensors."""
    if not (weights := group.get("weights")):
        return None
    inputs, bits, group_size = group.get("input_activations"), weights.get("num_bits"), size(weights, ["group_size"])
    if weights.get("type") == "int":
        if inputs:
            raise unsupported(f"int{bits} with {inputs.get('num_bits')}-bit activations")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise unsupported("desc_act (actorder: group)")
        return _integer(bits, group_size, "integers", weights.get("symmetric") is False)
    if bits == 4 and group_size in (16, 32):
        return NVFP4 if group_size == 16 else MXFP4
    if bits != 8 or group_size == 32:
        raise unsupported(f"MXFP{bits}" if group_size == 32 else f"{bits}-bit floating-point")
    if not inputs:
        raise unsupported("fp8 with 16-bit activations")
    if block := block_of(weights.get("block_structure")):
        return ExpertFormat("fp8", block_shape=block)
    scales = "channel" if weights.get("strategy") == "channel" else "tensor"
    return ExpertFormat("fp8", scales=scales, static_scales=not inputs.get("dynamic"))


def compressed_group(given: Fields, modules: Sequence[str], classes: Sequence[str]) -> Fields | None:
    """Returns the group that targets a module: by one of its names, or else by its class."""
    groups = list(given["config_groups"].values())
    by_name = (group for group in groups if matches_exactly(group.get("targets") or (), modules))
    by_class = (group for group in groups if not set(classes).isdisjoint(group.get("targets") or ["Linear"]))
    return next(by_name, None) or next(by_class, None)


def _compressed(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    for expert in (".0", ""):  # If nothing names the first expert, the experts may be stacked.
        modules = [f"{name}{expert}.{down}" for name in names for down in _DOWN]
        if matches_exactly(given.get("ignore") or (), modules):
            return None
        if group := compressed_group(given, modules, ("Linear", "RoutedExperts", "FusedMoE")):
            return compressed_format(group)
    return None


def modelopt_format(algorithm: object) -> ExpertFormat:
    if (name := str(algorithm).upper()) not in MODELOPT:
        raise unsupported(str(algorithm))
    return MODELOPT[name]


def listed_format(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    """Returns what ModelOpt's `quantized_layers` says of these experts."""
    parts = tuple(f"{name}." for name in names)
    own = (each for name, each in (given.get("quantized_layers") or {}).items() if f"{name}.".startswith(parts))
    if (entry := next(own, None)) is None:
        return None
    if entry.get("weight_scale_encoding"):
        raise unsupported("NVFP4 with compressed scales")
    return modelopt_format(entry["quant_algo"])


def _modelopt(given: Fields, names: Sequence[str]) -> ExpertFormat | None:
    excluded = _listed(given, "ignore", "exclude_modules")
    if _names_it_or_a_part(excluded, names) or _matches_a_glob(excluded, names):
        return None
    if any(each in name for each in excluded for name in names):
        return None
    if given.get("weight_scale_encoding"):
        raise unsupported("NVFP4 with compressed scales")
    if given.get("quantized_layers"):
        return listed_format(given, names)
    return modelopt_format(given["quant_algo"]) if given.get("quant_algo") else None  # It may quantise only the cache.


_MODELOPTS_FIELDS = "quant_algo quantized_layers exclude_modules ignore config_groups group_size weight_scale_encoding"
_AWQ = Quantiser(_awq, "bits w_bit group_size q_group_size modules_to_not_convert modules_to_fuse fuse_max_seq_len")
_GPTQ = Quantiser(
    _gptq,
    "bits group_size dynamic modules_in_block_to_quantize checkpoint_format format pack_dtype static_groups "
    "act_group_aware block_name_to_quantize module_name_preceding_first_block cache_block_outputs is_marlin_format",
)
# By `quant_method`.
QUANTISERS: dict[str, Quantiser] = {
    "fp8": Quantiser(
        _fp8,
        "ignored_layers modules_to_not_convert weight_block_size store_dtype expert_dtype moe_quant_algo "
        f"{_MODELOPTS_FIELDS}",  # NVIDIA's DeepSeek-V4 has those too.
    ),
    "fbgemm_fp8": Quantiser(_fbgemm, "modules_to_not_convert"),
    "mxfp4": Quantiser(lambda given, names: MXFP4, "modules_to_not_convert ignored_layers"),
    "awq": _AWQ,
    "awq_marlin": _AWQ,
    "gptq": _GPTQ,
    "gptq_marlin": _GPTQ,
    "auto-round": Quantiser(
        _autoround,
        "bits group_size extra_config block_name_to_quantize to_quant_block_names packing_format scale_dtype "
        "act_bits act_group_size",
    ),
    "compressed-tensors": Quantiser(_compressed, "config_groups ignore format"),
    "modelopt": Quantiser(_modelopt, _MODELOPTS_FIELDS),
}


def method_of(given: Fields) -> str:
    """Returns the key of `QUANTISERS`. The files that lie beside a config do not name their quantiser."""
    method = str(given.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in given):
        return "modelopt"
    if method:
        return method
    if "config_groups" in given:
        return "compressed-tensors"
    if {"w_bit", "zero_point"} & set(given):
        return "awq"
    if "bits" in given:
        return "gptq"
    raise KeyError("quant_method")
