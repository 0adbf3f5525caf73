"""The names of the engines' MoE config files."""

from dataclasses import dataclass

from autotune.engines.sglang.engine import SGLANG
from autotune.engines.tuned.names import BLOCK, COUNT, DEVICE, FileName, device_part, matched
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError, printable

_NAME = (
    rf"E=(?P<experts>{COUNT}),N=(?P<width>{COUNT}),{DEVICE}(?:,dtype=(?P<dtype>\w+?))?"
    rf"(?:,{BLOCK})?(?P<channel>,per_channel_quant=True)?"
    r"(?:,backend=(?P<backend>\w+?))?(?P<down>_down)?\.json"
)


@dataclass(frozen=True)
class MoEName(FileName):
    """It holds neither the hidden size nor top-k."""

    experts: int
    width: int
    dtype: str | None  # in the engines' spelling; None for 16 bits
    block_shape: tuple[int, int] | None
    per_channel: bool
    is_down: bool


def file_stem(experts: int, width: int, device_slug: str, dtype: str | None) -> str:
    """Returns the part of a name that the engines share."""
    return f"E={experts},N={width},{device_part(device_slug)}" + (f",dtype={dtype}" if dtype else "")


def parse_name(name: str) -> MoEName:
    found = matched(_NAME, name, "E=8,N=7168,device_name=NVIDIA_L4.json")
    if found["backend"]:
        raise InputError(f"{printable(name)} is for the {found['backend']} kernel, not the Triton one.")
    block = (int(found["rows"]), int(found["columns"])) if found["rows"] else None
    return MoEName(
        engine=SGLANG if found["space"] or found["channel"] else VLLM if block else None,
        experts=int(found["experts"]),
        width=int(found["width"]),
        device=found["device"],
        dtype=found["dtype"],
        block_shape=block,
        per_channel=bool(found["channel"]),
        is_down=bool(found["down"]),
    )
