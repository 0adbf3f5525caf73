"""Turns the entries of the engines' config files into configs, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from autotune.errors import InputError, printable
from autotune.problem import Config, Value, suggest

Entry = Mapping[str, Any]


@dataclass(frozen=True)
class EntryConfig(Config):
    """The config of an engine's kernel. A key that is not needed is left out of an entry at its field's default."""

    keys: ClassVar[Sequence[Mapping[str, str]]]  # for each file that the kernel reads, the field behind each key
    needed: ClassVar[Sequence[str]]  # the keys without which the kernel does not launch

    @classmethod
    def _fields_in(cls, entry: Entry, fields: Mapping[str, str]) -> dict[str, Value]:
        if lacking := set(cls.needed) - set(entry):
            raise InputError(f"{min(lacking)} is missing, without which the kernel does not launch.")
        for key, value in entry.items():
            if key not in fields:
                raise InputError(f"the key {key[:40]} would crash the engine. {suggest(key, fields)}")
            try:
                cls.check_value(fields[key], value)
            except InputError:
                raise InputError(f"{key} cannot be {printable(repr(value), 40)}.") from None
        return {fields[key]: value for key, value in entry.items()}

    @classmethod
    def from_entries(cls, *entries: Entry) -> EntryConfig:
        """Takes an entry from each file. The last stands for any file after it, and the first sets shared fields."""
        values: dict[str, Value] = {}
        for at, fields in enumerate(cls.keys):
            values = cls._fields_in(entries[min(at, len(entries) - 1)], fields) | values
        return cls(**values)

    def to_entries(self) -> list[dict[str, Any]]:
        """Returns an entry for each file."""
        return [
            {
                key: getattr(self, name)
                for key, name in fields.items()
                if key in self.needed or getattr(self, name) != getattr(type(self), name)
            }
            for fields in self.keys
        ]
