"""The entries of the engines' config files, as configs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any, ClassVar

from autotune.errors import InputError, printable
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
# These are searched only if a space lists them; they are here so that what an engine serves can be timed and kept.
_RARE_KEYS: dict[str, tuple[str, tuple[Value, ...]]] = {
    "split_k": ("SPLIT_K", (0, 1)),
    "ctas": ("num_ctas", (0, 1, 2, 4)),
    "waves_per_eu": ("waves_per_eu", tuple(range(9))),
    "kpack": ("kpack", (0, 1, 2)),
    "matrix_instr_nonkdim": ("matrix_instr_nonkdim", (0, 4, 16, 32)),
    "grf_mode": ("grf_mode", ("", "128", "256", "auto", "large", "small", "default")),
}
_ALL_KEYS = {**_KEYS, **_RARE_KEYS}


def structure_for(name: str, module: str, engine: str, gemms: tuple[str, ...], tma: bool) -> Any:
    """An engine's config class.

    Args:
        gemms: A prefix for the choices of each file that it reads.
        tma: Whether it uses TMA unless it is told not to.
    """
    fields: list[tuple[str, Any, Any]] = [("block_m", int, one_of(*powers_of_two(1, 512), default=16))]
    for gemm in gemms:
        for choice, (_, values) in _ALL_KEYS.items():
            fields.append((gemm + choice, Value, one_of(*values, default=values[0], searched=choice in _KEYS)))
        fields.append((f"{gemm}tma", bool, one_of(False, True, default=tma, searched=False)))
    kind = make_dataclass(name, fields, bases=(Config,), frozen=True, namespace={"structure": engine, "gemms": gemms})
    kind.__module__ = module
    return kind


def gemms_of(kind: type[Config]) -> tuple[str, ...]:
    return vars(kind)["gemms"]


def to_entries(config: Config) -> list[dict[str, Any]]:
    """One for each of the engine's files."""
    values: dict[str, Any] = config.to_dict()
    entries = []
    for gemm in gemms_of(type(config)):
        entry = {key: value for choice, (key, _) in _ALL_KEYS.items() if (value := values[gemm + choice])}
        if values[f"{gemm}tma"] != getattr(type(config), f"{gemm}tma"):
            entry["USE_TMA"] = values[f"{gemm}tma"]
        entries.append({"BLOCK_SIZE_M": values["block_m"], **entry})
    return entries


def _choices_in(entry: Entry, kind: type[Config], names: Mapping[str, str], needed: Iterable[str]) -> dict[str, Value]:
    """`names` has the choice behind each key that the kernel takes."""
    for key in sorted(set(needed) - set(entry)):
        raise InputError(f"{key} is missing, without which the kernel does not launch.")
    for key, value in entry.items():
        if key not in names:
            raise InputError(f"the key {key[:40]} would crash the engine. {suggest(key, names)}")
        try:
            kind.check_value(names[key], value)
        except InputError:
            raise InputError(f"{key} cannot be {printable(repr(value), 40)}.") from None
    return {names[key]: value for key, value in entry.items()}


def from_entries(kind: type[Config], up: Entry, down: Entry | None = None) -> Config:
    """With no entry for the down GEMM, SGLang runs it with the other's, less TMA."""
    choices = {key: choice for choice, (key, _) in _ALL_KEYS.items()} | {"USE_TMA": "tma"}
    values = {}
    for gemm, entry in zip(gemms_of(kind), (up, down or {**up, "USE_TMA": False}), strict=False):
        names = {"BLOCK_SIZE_M": "block_m", **{key: gemm + choice for key, choice in choices.items()}}
        values.update(_choices_in(entry, kind, names, ("BLOCK_SIZE_M", "GROUP_SIZE_M")))
    return kind(**{**values, "block_m": up["BLOCK_SIZE_M"]})


@dataclass(frozen=True)
class EntryConfig(Config):
    """The config of a kernel that reads one file. A key that is not needed is left out at its field's default."""

    names: ClassVar[Mapping[str, str]]  # the field behind each key
    needed: ClassVar[tuple[str, ...]]

    @classmethod
    def from_entry(cls, entry: Entry) -> Config:
        return cls(**_choices_in(entry, cls, cls.names, cls.needed))

    def to_entry(self) -> dict[str, Any]:
        return {
            key: getattr(self, name)
            for key, name in self.names.items()
            if key in self.needed or getattr(self, name) != getattr(type(self), name)
        }
