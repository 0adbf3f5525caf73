"""The names and contents of the engines' config files. Nothing here needs an engine."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from autotune.engines.config import Entry, from_entries
from autotune.engines.problem import ENGINES, EngineProblem
from autotune.errors import InputError
from autotune.problem import Config
from autotune.store.catalogue import nearest
from autotune.store.files import read_json

_NAME = re.compile(
    r"E=(?P<experts>\d{1,9}),N=(?P<width>\d{1,9}),device_name=(?P<device>[^,]+?)(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=\[(?P<rows>\d+),(?P<space> ?)(?P<columns>\d+)\])?(?P<channel>,per_channel_quant=True)?"
    r"(?:,backend=(?P<backend>\w+?))?(?P<down>_down)?\.json"
)
# What each engine's loader can ask for.
_ASKED = {
    "vllm": (None, "fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32"),
    "sglang": (None, "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32"),
}


def device_slug(engine: str, device_name: str) -> str:
    if engine == "sglang":
        return device_name.replace(" ", "_")
    slug = re.sub(r"[\s/]+", "_", device_name)
    return "NVIDIA_H200" if "H200" in slug.split("_") else slug


def paths(problem: EngineProblem, device_name: str) -> list[Path]:
    """Within the folder that the engine's variable names: the file, and for SGLang that of the down GEMM."""
    is_vllm = problem.engine == "vllm"
    width = problem.intermediate if is_vllm else problem.weight_shapes[1][2]
    name = f"E={problem.experts},N={width},device_name={device_slug(problem.engine, device_name)}"
    if problem.dtype_name:
        name += f",dtype={problem.dtype_name}"
    if problem.block_shape:
        name += f",block_shape={list(problem.block_shape)}".replace(" ", "" if is_vllm else " ")
    if is_vllm:
        return [Path(f"{name}.json")]
    if problem.scales == "channel":
        name += ",per_channel_quant=True"
    folder = Path("configs", "triton_" + metadata.version("triton").split("+")[0].replace(".", "_"))
    return [folder / f"{name}.json", folder / f"{name}_down.json"]


@dataclass(frozen=True)
class Name:
    """What a file's name says. It holds neither the hidden size nor top-k."""

    engine: str | None  # None if both could ask for it
    experts: int
    width: int
    device: str
    dtype: str | None
    block_shape: tuple[int, int] | None
    per_channel: bool
    is_down: bool

    def require_asked_by(self, engine: str) -> None:
        title = ENGINES[engine].title
        if self.dtype not in _ASKED[engine]:
            raise InputError(f"{title} never asks for dtype={self.dtype}, so it would never load this file.")
        if self.block_shape and self.dtype not in ("fp8_w8a8", "int8_w8a8", "fp8_w8a16") and engine == "sglang":
            raise InputError(f"{title} never asks for a block_shape with this dtype, so it would never load this file.")

    def sizes(self, engine: str) -> dict[str, Any]:
        """As values of the moe command's flags."""
        packed = 2 if engine == "sglang" and self.dtype == "int4_w4a16" else 1
        sizes: dict[str, Any] = {"experts": self.experts, "intermediate": self.width * packed}
        if self.dtype:
            sizes["dtype"] = self.dtype.replace("fp8_w8a8", "fp8")
        if self.dtype == "fp8_w8a8":
            scales = "channel" if self.per_channel else "tensor"
            sizes.update({"block_shape": self.block_shape} if self.block_shape else {"scales": scales})
        return sizes


def parse_name(name: str) -> Name:
    if re.search(r"device_name=(,|\.json)", name):
        raise InputError(f"{name} names no device, so no engine would ever load it.")
    if not (found := _NAME.fullmatch(name)):
        raise InputError(f"{name} is not named as the engines name their files: E=8,N=7168,device_name=NVIDIA_L4.json.")
    if found["backend"]:
        raise InputError(f"{name} is for the {found['backend']} kernel, not the Triton one.")
    block = (int(found["rows"]), int(found["columns"])) if found["rows"] else None
    engine = "sglang" if found["space"] or found["channel"] else "vllm" if block else None
    return Name(
        engine, int(found["experts"]), int(found["width"]), found["device"], found["dtype"],
        block, bool(found["channel"]), bool(found["down"]),
    )  # fmt: skip


def _entries(path: Path, engine: str) -> dict[int, Entry]:
    document = read_json(path)
    if not isinstance(document, dict):
        raise InputError(f"{path} does not map token counts to configs.")
    entries = {}
    for key, entry in document.items():
        if key == "triton_version" and engine == "vllm":
            continue
        if not re.fullmatch(r"[1-9]\d{0,8}", key) or not isinstance(entry, dict):
            raise InputError(f"{path}: {key[:40]!r} is not a token count with a config, and would crash the engine.")
        if entry != {"USE_TMA": False} or not path.name.endswith("_down.json"):  # vLLM's way to skip a down bucket
            entries[int(key)] = entry
    if not entries:
        raise InputError(f"{path} holds no config.")
    return dict(sorted(entries.items()))


def read(path: Path, engine: str) -> dict[int, Config]:
    """For SGLang, with the file of the other GEMM if that lies beside it."""
    up_path = path.with_name(path.name.replace("_down.json", ".json"))
    down_path = up_path.with_name(f"{up_path.stem}_down.json")
    is_pair = engine == "sglang" and up_path.exists() and down_path.exists()
    ups, downs = (_entries(each, engine) for each in ((up_path, down_path) if is_pair else (path, path)))
    configs = {}
    for bucket in sorted({*ups, *downs}):
        try:
            up, down = (table[nearest(bucket, table)] for table in (ups, downs))
            configs[bucket] = from_entries(ENGINES[engine].structures[0], up, down)
        except InputError as error:
            raise InputError(f"{path}, bucket {bucket}: {error}") from None
    return configs
