"""The flags that all tuning commands share."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from autotune.errors import InputError


@dataclass(frozen=True)
class Shared:
    batch_sizes: Annotated[str | None, Option(metavar="1,8,64", help="Tune only these; others stay as they are.")] = (
        None
    )
    trials: Annotated[int | None, Option(help="How many configs to try.")] = None
    budget: Annotated[str | None, Option(metavar="5m", help="End within this time.")] = None
    space: Annotated[Path | None, Option(metavar="FILE", help="Search this TOML space instead of ours.")] = None
    out: Annotated[Path | None, Option(metavar="DIR", help="Write here instead of to the user's folder.")] = None
    device: Annotated[str, Option(help="auto, cuda, cuda:N, or cpu to rehearse on the interpreter.")] = "auto"
    seed: Annotated[int, Option(help="Seeds the inputs and the search.")] = 0
    jobs: Annotated[int | None, Option(help="Compiling processes.  [default: all cores but two]")] = None
    timeout: Annotated[str | None, Option(metavar="90s", help="When a candidate counts as hung.")] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan. Needs no GPU, writes nothing.")] = False
    device_name: Annotated[str | None, Option(metavar="NAME", help="With --dry-run: the GPU to plan for.")] = None
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `Shared` as flags, and hands them to the command's first parameter as one value."""
    own = list(inspect.signature(command).parameters.values())[1:]
    shared = inspect.signature(Shared).parameters

    @wraps(command)
    def wrapper(**flags: Any) -> None:
        command(Shared(**{name: flags.pop(name) for name in shared}), **flags)

    parameters = [*own, *shared.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def parse_sizes(flag: str, text: str, example: str) -> tuple[int, ...]:
    parts = re.split(r"[,x\s]+", text.strip("[](), \t"))
    if not all(re.fullmatch(r"[0-9]{1,9}", part) and int(part) > 0 for part in parts):
        raise InputError(f"{flag} {text!r} is not a list of sizes. Use whole numbers from 1, such as {flag} {example}.")
    return tuple(map(int, parts))


def parse_seconds(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    number = r"(\d+(?:\.\d+)?)\s*"
    match = re.fullmatch(rf"(?:{number}h\s*)?(?:{number}m(?:in)?\s*)?(?:{number}s?)?", text.strip())
    seconds = (
        sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True)) if match else 0
    )
    if seconds <= 0:
        raise InputError(f"{flag} {text!r} is not a length of time. Use, for example, 30s, 5m or 1h.")
    return seconds
