"""Problems and configs: the words that the kernels, the store and the search share."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar

from autotune.device import Device
from autotune.errors import InputError, printable

Value = bool | int | float | str | None
LARGEST_BUCKET = 1 << 20


def _is_among(value: object, allowed: tuple[Value, ...]) -> bool:
    """Python takes True and 1.0 for 1, and Triton does not."""
    return isinstance(value, Value) and value in allowed and type(allowed[allowed.index(value)]) is type(value)


def one_of(*allowed: Value, default: Any = MISSING, searched: bool = True) -> Any:
    """Makes a config field, with every value that the kernel accepts for it: numbers, booleans, strings or None.

    Args:
        default: What an untuned kernel runs with.
        searched: Whether a space that does not name the field tries all of them, or only the default.
    """
    if not allowed:
        raise InputError("one_of() has no values. List those that the kernel accepts, such as one_of(64, 128).")
    for value in allowed:
        if not isinstance(value, Value) or (isinstance(value, float) and not math.isfinite(value)):
            raise InputError(
                f"one_of cannot search {value!r}, since a config file cannot hold it. Give finite numbers, booleans, "
                "strings or None, and look the object up by those."
            )
    if len(set(allowed)) < len({(type(value), value) for value in allowed}):
        raise InputError(f"one_of{allowed} has equal values of different types, such as 1 and True. Keep one of them.")
    if default is not MISSING and not _is_among(default, allowed):
        raise InputError(f"The default {default!r} is not among the values of one_of{allowed}. Add it to them.")
    if default is MISSING and not searched:
        raise InputError("one_of(..., searched=False) needs a default, which is then the only value that is tried.")
    return field(default=default, metadata={"allowed": allowed, "usual": allowed if searched else (default,)})


def powers_of_two(low: int, high: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in range(low.bit_length() - 1, high.bit_length()))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(value: float, low: int = 1, high: int = 1 << 62) -> int:
    """Returns the smallest power of two that is at least `value`, kept within `low` and `high`."""
    return max(low, min(high, 1 << max(0, math.ceil(value) - 1).bit_length()))


def flag(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def suggest(word: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(printable(word), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."


@dataclass(frozen=True)
class Config:
    """One way to run a kernel. Each structure of a kernel is a subclass, whose fields are made with `one_of`."""

    structure: ClassVar[str] = "kernel"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self.check_value(name, value)

    @classmethod
    def check_value(cls, name: str, value: object) -> None:
        known = cls.__dataclass_fields__
        if name == "structure" or name not in known:
            raise InputError(f"{name} is not a choice of {cls.structure}. {suggest(name, cls.choices())}")
        allowed = known[name].metadata["allowed"]
        if not _is_among(value, allowed):
            raise InputError(f"{name} cannot be {value!r}. Use one of: {', '.join(map(str, allowed)).lower()}.")

    @classmethod
    def choices(cls, which: str = "allowed") -> dict[str, tuple[Value, ...]]:
        """Each field's "allowed" values, or its "usual" ones."""
        return {each.name: each.metadata[which] for each in fields(cls)}

    def to_dict(self) -> dict[str, Value]:
        # Not vars(self), which torch 2.11 cannot trace.
        return {name: getattr(self, name) for name in ("structure", *self.__match_args__)}


@dataclass(frozen=True)
class Problem:
    """The frozen shape of one operation. Fields are named as the command's flags are.

    A field that is None or False stays out of the file name, so adding one later renames no file.
    """

    op: ClassVar[str]
    kernel_version: ClassVar[int] = 1  # raised when a change to the kernel outdates measured times
    structures: ClassVar[tuple[type[Config], ...]]
    buckets: ClassVar[tuple[int, ...]]
    bucket_unit: ClassVar[str] = "tokens"
    most_useful: ClassVar[int] = LARGEST_BUCKET  # An engine keeps larger batches, so none is planned or missed.
    told_kinds: ClassVar[tuple[str, ...]] = ()  # of batch, which a call can tell, and which may have their own configs

    @property
    def batch_unit(self) -> str:
        """What `--batch-sizes` counts. A flag `--max-UNIT` sets the largest bucket."""
        return self.bucket_unit

    @property
    def buckets_per_unit(self) -> int:
        """What a batch's size is multiplied by, to give its bucket."""
        return 1

    def default_config(self, size: int, device: Device) -> Config:
        """Returns a config that is safe on the device, with no tuning."""
        return self.structures[0]()

    def portable_config(self, size: int, device: Device) -> Config:
        """Returns the config that serves where the default does not compile."""
        return self.default_config(size, device)

    def obstacle(self, config: Config, device: Device) -> str | None:
        """Says why this config cannot give a right result here, if it cannot."""
        return None

    def shape(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    def described(self) -> dict[str, Any]:
        """Returns the shape as `--json` gives it. That may say what a file's name leaves out."""
        return self.shape()

    def stand_in(self) -> Problem | None:
        """Returns a problem whose configs are served while this one has none of its own. It still counts as missing."""
        return None

    def spelled(self) -> dict[str, str]:
        """Returns the shape as it is typed and named in files. A switch that is on has no text."""
        return {
            name: "" if value is True else "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
            for name, value in self.shape().items()
        }

    def in_words(self) -> str:
        """Describes the problem for a message."""
        parts = (f"{name.replace('_', ' ')} {text}".strip() for name, text in self.spelled().items())
        return f"{self.op} ({', '.join(parts)})"

    def reach_needed(self, size: int) -> int | None:
        """Returns a further bucket to tune up to, if the standard ones would not serve this size."""
        return ceil_power_of_two(size, high=LARGEST_BUCKET) if size > 2 * max(self.buckets) else None

    @property
    def is_ours(self) -> bool:
        """Not of a user's own kernel, which no command knows."""
        return type(self).__module__.startswith("autotune.")

    def command(self, size: int = 1) -> str:
        """Returns the command that tunes this problem, for sizes up to this one at least."""
        if not (self.is_ours or "engine" in self.shape()):
            return f"autotune.tune(your target for {self!r})"
        flags = [f"{flag(name)} {text}".strip() for name, text in self.spelled().items()]
        if reach := self.reach_needed(size):
            flags.append(f"--max-{self.bucket_unit} {reach}")
        return f"autotune {self.op} {' '.join(flags)}"

    def buckets_up_to(self, largest: int) -> tuple[int, ...]:
        """Returns the standard buckets up to `largest`, doubling beyond them, and `largest` itself."""
        top = max(self.buckets)
        doubled = (top << shift for shift in range(1, (largest // top).bit_length()))
        return tuple(sorted({*(bucket for bucket in self.buckets if bucket < largest), *doubled, largest}))

    @classmethod
    def structure_named(cls, name: object) -> type[Config]:
        for structure in cls.structures:
            if structure.structure == name:
                return structure
        known = (structure.structure for structure in cls.structures)
        raise InputError(f"{name!r} is not a structure of {cls.op}. {suggest(name, known)}")

    @classmethod
    def parse_config(cls, values: Mapping[str, Any]) -> Config:
        rest = dict(values)
        structure = cls.structure_named(rest.pop("structure", cls.structures[0].structure))
        for name, value in rest.items():
            structure.check_value(name, value)
        missing = [each.name for each in fields(structure) if each.name not in rest and each.default is MISSING]
        if missing:
            raise InputError(f"a {structure.structure} config also needs {', '.join(missing)}.")
        return structure(**rest)

    def require_positive(self, *names: str, most: int = 1 << 62) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise InputError(f"{flag(name)} {printable(value)} is not a size. Use a whole number from 1.")
            if value is not None and value > most:
                raise InputError(f"{flag(name)} {printable(value)} is not supported. Use at most {most}.")

    def require_switches(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) not in (False, True, None):
                raise InputError(f"{name} is {printable(value)}. It must be True or False.")
            object.__setattr__(self, name, bool(value))

    def require_one_of(self, name: str, allowed: Iterable[str]) -> None:
        value, allowed = getattr(self, name), tuple(allowed)
        if value not in allowed:
            raise InputError(f"{flag(name)} {printable(value)} is not supported. {suggest(value, allowed)}")
