"""Notes of the shapes that were served without a tuned config: a small file each, so that no process needs a lock."""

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


def folder() -> Path:
    return folders.home() / "missing"


def note(problem: Problem, device_name: str, size: int) -> None:
    """Never raises: a read-only home is common."""
    shape = {"op": problem.op, "shape": problem.shape(), "device": device_name}
    with suppress(Exception):
        path = folder() / folders.file_name(problem, device_name)
        if reach := problem.reach_needed(size):  # a file of its own, which a smaller size cannot replace
            path = path.with_suffix(f".{reach}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps({"format": schema.FORMAT, **shape, "size": size, "buckets": {}}), "utf-8")


def read(path: Path) -> Note:
    file = schema.read(path)
    if type(size := file.document.get("size")) is not int or not 0 <= size < 1 << 62:
        raise InputError(f"{path} is damaged: it has no size.")
    return Note(file, size)
