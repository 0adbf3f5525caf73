"""Reads and checks the values of flags."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, TypeVar

from autotune import problem
from autotune.errors import InputError, printable

Flags = TypeVar("Flags")
_MOST_JOBS = 1024
_LONGEST_S = 365 * 24 * 3600


def parse_sizes(flag: str, text: str, example: str) -> tuple[int, ...]:
    parts = re.split(r"[,x\s]+", text.strip("[](), \t"))
    if not all(re.fullmatch(r"[0-9]{1,9}", part) and int(part) > 0 for part in parts):
        raise InputError(
            f"{flag} {printable(text)!r} is not a list of sizes. Use whole numbers from 1, such as {flag} {example}."
        )
    return tuple(map(int, parts))


def parse_seconds(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    number = r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?"
    match = re.fullmatch(rf"(?:{number}h ?)?(?:{number}m(?:in)? ?)?(?:{number}s?)?", " ".join(text.split()))
    parts = match.groups() if match else (0, 0, 0)
    seconds = sum(float(part or 0) * unit for part, unit in zip(parts, (3600, 60, 1), strict=True))
    if not 0 < seconds <= _LONGEST_S:
        raise InputError(
            f"{flag} {printable(text)!r} is not a length of time up to a year. Use, for example, 30s, 5m or 1h."
        )
    return seconds


def require_settings(
    trials: object = None, jobs: object = None, budget_s: object = None, timeout_s: object = None
) -> None:
    """Checks the numbers that bound a run, from flags or from `tune`."""
    for flag, value, kinds, most in (
        ("trials", trials, Integral, 1 << 62),
        ("jobs", jobs, Integral, _MOST_JOBS),
        ("budget", budget_s, Real, math.inf),
        ("timeout", timeout_s, Real, math.inf),
    ):
        if value is not None and not (isinstance(value, kinds) and 0 < value <= most):  # type: ignore[operator]
            bound = f", and at most {most}" if flag == "jobs" else ""
            raise InputError(f"--{flag} {printable(value)} must be above 0{bound}. Give a number such as 8.")


def stated(flags: Any) -> dict[str, Any]:
    """Returns those fields of a dataclass of flags that were typed. The others are None or False."""
    return {name: value for name, value in vars(flags).items() if value is not None and value is not False}


def record_of(kind: type[Flags], typed: Mapping[str, Any], owner: str) -> Flags:
    """Returns the dataclass of flags that holds these values. `owner` names it in the error for a flag it lacks."""
    if unknown := typed.keys() - {each.name for each in fields(kind)}:  # type: ignore[arg-type]
        raise InputError(f"{owner} has no {problem.flag(min(unknown))}. Drop it.")
    return kind(**typed)
