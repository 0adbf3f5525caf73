"""The files in which `autotune profile` keeps what it found, for the report."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.store import folders
from autotune.store.files import read_json, replacing

FORMAT = 1
_SUFFIX = ".profile.json"


def folder() -> Path:
    return folders.home() / "runs"


def write(profile: dict[str, Any]) -> Path:
    """It replaces the last profile of the same model, depth, engine and device."""
    words = profile["model"][-80:], f"{profile['layers']} layers", profile["engine"], profile["device"]
    path = folder() / (",".join(map(folders.device_slug, words)) + _SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **profile}, indent=1), encoding="utf-8")
    return path


def is_profile(path: Path) -> bool:
    return path.name.endswith(_SUFFIX)


def files_in(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        yield from sorted(path.rglob(f"*{_SUFFIX}")) if path.is_dir() else filter(is_profile, [path])


def read(path: Path) -> dict[str, Any]:
    profile = read_json(path)
    if not isinstance(profile, dict) or profile.get("format") != FORMAT:
        raise InputError(f"{path} is no profile that this release can read. Run `autotune profile` again.")
    return profile
