"""Reads the engines' config files, and tells what in them would crash an engine. Nothing here needs one."""

import json
import os
import re
from collections.abc import Container
from pathlib import Path

from autotune import device as devices
from autotune.engines.tuned.entries import Entry
from autotune.engines.tuned.problem import TunedProblem
from autotune.errors import InputError
from autotune.problem import Config
from autotune.store.files import read_json
from autotune.store.loader import nearest

# The keys that only one vendor's Triton takes, by a word of that vendor's device names.
_VENDOR_KEYS = {
    "AMD": (r"AMD|Instinct|Radeon|gfx|MI\d", ("waves_per_eu", "kpack", "matrix_instr_nonkdim")),
    "Intel": (r"Intel", ("grf_mode",)),
}
_NEVER_ZERO = ("BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_ctas")


def _read_table(path: Path, other_keys: Container[str]) -> dict[int, Entry]:
    """`other_keys` are the keys that the engine's loader passes over."""
    document = read_json(path)
    if not isinstance(document, dict):
        raise InputError(f"{path} does not map token counts to configs.")
    entries = {}
    for key, entry in document.items():
        if key in other_keys:
            continue
        if not re.fullmatch(r"[1-9][0-9]{0,8}", key) or not isinstance(entry, dict):
            raise InputError(f"{path}: {key[:40]!r} is not a token count with a config, and would crash the engine.")
        if entry != {"USE_TMA": False} or not path.name.endswith("_down.json"):  # vLLM's way to skip a down bucket
            entries[int(key)] = entry
    if not entries:
        raise InputError(f"{path} holds no config.")
    return dict(sorted(entries.items()))


def _read_together(path: Path, problem: type[TunedProblem]) -> list[Path]:
    """Returns the file, and where the engine has one for each GEMM, the other if that lies beside it."""
    up = path.with_name(path.name.replace("_down.json", ".json"))
    pair = [up, up.with_name(f"{up.stem}_down.json")]
    return pair if len(problem.structures[0].keys) == 2 and all(map(os.path.exists, pair)) else [path]


def read_entries(path: Path, problem: type[TunedProblem]) -> dict[int, list[Entry]]:
    """Returns what the engine would launch with at each of the files' buckets: an entry from each file."""
    tables = [_read_table(each, problem.other_keys) for each in _read_together(path, problem)]
    return {bucket: [table[nearest(bucket, table)] for table in tables] for bucket in sorted(set().union(*tables))}


def read_configs(path: Path, problem: type[TunedProblem]) -> dict[int, Config]:
    configs: dict[int, Config] = {}
    for bucket, entries in read_entries(path, problem).items():
        try:
            configs[bucket] = problem.structures[0].from_entries(*entries)
        except InputError as error:
            raise InputError(f"{path}, bucket {bucket}: {error}") from None
    return configs


def require_loadable(path: Path, problem: type[TunedProblem]) -> None:
    """We read a file however it was saved, and the engines do not."""
    for each in _read_together(path, problem):
        try:
            json.loads(each.read_text(encoding="utf-8"))
        except ValueError:
            raise InputError(
                f"{each} would crash {problem.host.title}, which reads only UTF-8 without a byte-order mark. "
                "Save it so."
            ) from None


def tritons_fault(entry: Entry, multiplies_bytes: bool, device_name: str) -> str | None:
    """Says why Triton would refuse this entry, in any engine's GEMM."""
    for vendor, (signs, keys) in _VENDOR_KEYS.items():
        if not re.search(signs, device_name) and (foreign := [key for key in keys if key in entry]):
            return f"{foreign[0]} is a key of {vendor}'s Triton, and would crash the engine on this GPU"
    if zero := next((key for key in _NEVER_ZERO if entry.get(key) == 0), None):
        return f"{zero} is 0, which would crash the engine"
    arch = devices.named(device_name).arch
    if devices.is_known(device_name) and not arch.is_amd:
        if entry.get("num_ctas", 1) > 1 and not arch.has_tma:
            return "num_ctas above 1 needs Hopper or later, and would crash the engine on this GPU"
        if multiplies_bytes and entry.get("BLOCK_SIZE_K", 32) < 32:
            return "BLOCK_SIZE_K below 32 does not compile for 8-bit products, and would crash the engine"
    return None
