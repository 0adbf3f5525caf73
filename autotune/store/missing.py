"""Notes of the shapes that were served untuned or uncompared: a small file each, so that no process needs a lock."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError
from autotune.problem import Problem
from autotune.store import folders, schema
from autotune.store.files import replacing


@dataclass(frozen=True)
class Note:
    file: schema.Contents  # with no buckets
    size: int
    default: str | None = None  # where a comparison is missing: the back end that the engine ran


def folder(engine: str = "") -> Path:
    """Of the notes of missing configs, or of an engine's missing comparisons."""
    return folders.home() / "missing" / engine


def note(problem: Problem, device_name: str, size: int, engine: str = "", default: str | None = None) -> None:
    """Never raises: a read-only home is common."""
    document = {**schema.header(problem, device_name), "size": size, **({"default": default} if engine else {})}
    with suppress(Exception):
        path = folder(engine) / folders.file_name(problem, device_name)
        if reach := problem.reach_needed(size):  # a file of its own, which a smaller size cannot replace
            path = path.with_suffix(f".{reach}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps(document), "utf-8")


def read(path: Path) -> Note:
    file = schema.read(path)
    if type(size := file.document.get("size")) is not int or not 0 <= size < 1 << 62:
        raise InputError(f"{path} is damaged: it has no size.")
    return Note(file, size, default if isinstance(default := file.document.get("default"), str) else None)
