"""The names of the engines' MoE config files."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.errors import InputError, printable

if TYPE_CHECKING:
    from autotune.engines.engine import Engine

COUNT = r"[1-9][0-9]{0,8}"
DEVICE = r"device_name=(?P<device>[^,/]{1,96}?)"
BLOCK = rf"block_shape=\[(?P<rows>{COUNT}),(?P<space> ?)(?P<columns>{COUNT})\]"
_NAME = (
    rf"E=(?P<experts>{COUNT}),N=(?P<width>{COUNT}),{DEVICE}(?:,dtype=(?P<dtype>\w+?))?"
    rf"(?:,{BLOCK})?(?P<channel>,per_channel_quant=True)?"
    r"(?:,backend=(?P<backend>\w+?))?(?P<down>_down)?\.json"
)


@dataclass(frozen=True)
class Name:
    """What a file's name says. It holds neither the hidden size nor top-k."""

    engine: str | None  # whose spelling it has; None if both could ask for it
    experts: int
    width: int
    device: str
    dtype: str | None
    block_shape: tuple[int, int] | None
    per_channel: bool
    is_down: bool

    def require_asked_by(self, engine: Engine) -> None:
        if fault := engine.name_fault(self):
            raise InputError(f"{engine.title} {fault}, so it would never load this file.")

    def format_flags(self) -> dict[str, Any]:
        """As values of the moe command's flags. Empty for 16-bit weights."""
        if self.dtype != "fp8_w8a8":
            return {"dtype": self.dtype} if self.dtype else {}
        scales = "channel" if self.per_channel else "tensor"
        return {"dtype": "fp8", **({"block_shape": self.block_shape} if self.block_shape else {"scales": scales})}


def device_part(device_slug: str) -> str:
    if "/" in device_slug:
        raise InputError(f"The engine would put {device_slug!r} in a file's name, where a slash cannot stand.")
    return f"device_name={device_slug}"


def file_stem(experts: int, width: int, device_slug: str, dtype: str | None) -> str:
    """The part of a name that the engines share."""
    return f"E={experts},N={width},{device_part(device_slug)}" + (f",dtype={dtype}" if dtype else "")


def matched(pattern: str, name: str, example: str) -> re.Match[str]:
    shown = printable(name)
    if re.search(r"device_name=(,|\.json)", name):
        raise InputError(f"{shown} names no device, so no engine would ever load it.")
    if not (found := re.fullmatch(pattern, name)) or not name.isprintable():
        raise InputError(f"{shown} is not a name that an engine asks for. Those have sizes from 1, as in {example}.")
    return found


def parse_name(name: str) -> Name:
    found = matched(_NAME, name, "E=8,N=7168,device_name=NVIDIA_L4.json")
    if found["backend"]:
        raise InputError(f"{printable(name)} is for the {found['backend']} kernel, not the Triton one.")
    block = (int(found["rows"]), int(found["columns"])) if found["rows"] else None
    return Name(
        engine="sglang" if found["space"] or found["channel"] else "vllm" if block else None,
        experts=int(found["experts"]),
        width=int(found["width"]),
        device=found["device"],
        dtype=found["dtype"],
        block_shape=block,
        per_channel=bool(found["channel"]),
        is_down=bool(found["down"]),
    )
