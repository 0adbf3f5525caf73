"""The entries of the engines' config files, as configs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any

from autotune.errors import InputError
from autotune.problem import Config, Value, one_of, powers_of_two, suggest

Entry = Mapping[str, Any]

# Our name -> the engines' key and its values. 0 stands for a key that is left out.
_KEYS: dict[str, tuple[str, tuple[Value, ...]]] = {
    "block_n": ("BLOCK_SIZE_N", (0, *powers_of_two(16, 1024))),
    "block_k": ("BLOCK_SIZE_K", (0, *powers_of_two(16, 1024))),
    "group": ("GROUP_SIZE_M", (*range(65), 128, 256)),
    "warps": ("num_warps", (0, *powers_of_two(1, 32))),
    "stages": ("num_stages", tuple(range(11))),
}
# These are searched only if a space lists them; they are here so that what an engine serves can be raced and kept.
_RARE_KEYS: dict[str, tuple[str, tuple[Value, ...]]] = {
    "split_k": ("SPLIT_K", (0, 1)),
    "ctas": ("num_ctas", (0, 1, 2, 4)),
    "waves_per_eu": ("waves_per_eu", tuple(range(9))),
    "kpack": ("kpack", (0, 1, 2)),
    "matrix_instr_nonkdim": ("matrix_instr_nonkdim", (0, 4, 16, 32)),
    "grf_mode": ("grf_mode", ("", "128", "256", "auto", "large", "small", "default")),
}
_ALL_KEYS = {**_KEYS, **_RARE_KEYS}


def _structure(name: str, engine: str, stages: tuple[str, ...], tma: bool) -> Any:
    fields: list[tuple[str, Any, Any]] = [("block_m", int, one_of(*powers_of_two(1, 512), default=16))]
    for stage in stages:
        for choice, (_, values) in _ALL_KEYS.items():
            fields.append((stage + choice, Value, one_of(*values, default=values[0], searched=choice in _KEYS)))
        fields.append((f"{stage}tma", bool, one_of(False, True, default=tma, searched=False)))
    kind = make_dataclass(name, fields, bases=(Config,), frozen=True, namespace={"structure": engine})
    kind.__module__ = __name__
    return kind


# vLLM runs both GEMMs with one entry, and uses TMA unless told not to. SGLang has a file for each, and must be told.
VllmConfig = _structure("VllmConfig", "vllm", ("",), True)
SglangConfig = _structure("SglangConfig", "sglang", ("up_", "down_"), False)


def _stages(kind: type[Config]) -> tuple[str, ...]:
    return ("",) if kind is VllmConfig else ("up_", "down_")


def to_entries(config: Config) -> list[dict[str, Any]]:
    """One for each of the engine's files."""
    values, entries = config.to_dict(), []
    for stage in _stages(type(config)):
        entry = {key: value for choice, (key, _) in _ALL_KEYS.items() if (value := values[stage + choice])}
        if values[f"{stage}tma"] != getattr(type(config), f"{stage}tma"):
            entry["USE_TMA"] = values[f"{stage}tma"]
        entries.append({"BLOCK_SIZE_M": values["block_m"], **entry})
    return entries


def from_entries(kind: type[Config], up: Entry, down: Entry | None = None) -> Config:
    """With no entry for the down GEMM, SGLang runs it with the other's, less TMA."""
    choices = {key: choice for choice, (key, _) in _ALL_KEYS.items()} | {"USE_TMA": "tma"}
    values = {}
    for stage, entry in zip(_stages(kind), (up, down or {**up, "USE_TMA": False}), strict=False):
        for key in sorted({"BLOCK_SIZE_M", "GROUP_SIZE_M"} - set(entry)):
            raise InputError(f"{key} is missing, without which the fused kernel does not launch.")
        for key, value in entry.items():
            if key != "BLOCK_SIZE_M" and key not in choices:
                raise InputError(f"the key {key} would crash the engine. {suggest(key, choices)}")
            name = stage + choices[key] if key in choices else "block_m"
            try:
                kind.check_value(name, value)
            except InputError:
                raise InputError(f"{key} cannot be {value!r}.") from None
            values[name] = value
    return kind(**{**values, "block_m": up["BLOCK_SIZE_M"]})
