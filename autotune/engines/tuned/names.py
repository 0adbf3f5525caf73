"""What the names of all the engines' config files have in common."""

import re
from dataclasses import dataclass

from autotune.engines.engine import Engine
from autotune.errors import InputError, printable

COUNT = r"[1-9][0-9]{0,8}"
DEVICE = r"device_name=(?P<device>[^,/]{1,96}?)"
BLOCK = rf"block_shape=\[(?P<rows>{COUNT}),(?P<space> ?)(?P<columns>{COUNT})\]"


@dataclass(frozen=True)
class FileName:
    """What a file's name says. Each kernel has a subclass, with the sizes in its names."""

    engine: Engine | None  # whose spelling it has; None if several could ask for it
    device: str


def device_part(device_slug: str) -> str:
    if "/" in device_slug:
        raise InputError(f"The engine would put {device_slug!r} in a file's name, where a slash cannot stand.")
    return f"device_name={device_slug}"


def matched(pattern: str, name: str, example: str) -> re.Match[str]:
    shown = printable(name)
    if re.search(r"device_name=(,|\.json)", name):
        raise InputError(f"{shown} names no device, so no engine would ever load it.")
    if not (found := re.fullmatch(pattern, name)) or not name.isprintable():
        raise InputError(f"{shown} is not a name that an engine asks for. Those have sizes from 1, as in {example}.")
    return found
