"""Records all the files that one command writes, so that `autotune restore` can undo the whole of it."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path

from autotune.errors import InputError
from autotune.store import folders, kept
from autotune.store.files import read_json, replacing


def _folder() -> Path:
    return folders.home() / "runs-to-undo"


@contextmanager
def recording() -> Iterator[None]:
    """The record is saved at each write, so a run that is killed can be undone too."""
    name, writes = f"{time.time_ns()}.json", list[tuple[object, ...]]()

    def add(write: kept.Write) -> None:
        writes.append(astuple(write))
        with suppress(OSError):  # With --out, the user's folder need not be writable. `restore FILE` still works.
            _folder().mkdir(parents=True, exist_ok=True)
            with replacing(_folder() / name) as draft:
                draft.write_text(json.dumps(writes, default=str), encoding="utf-8")

    token = kept.WATCHER.set(add)
    try:
        yield
    finally:
        kept.WATCHER.reset(token)


def _writes_in(record: Path) -> list[kept.Write]:
    try:
        return [kept.Write(list(map(Path, files)), place and Path(place), at) for files, place, at in read_json(record)]
    except (TypeError, ValueError):
        raise InputError(f"{record} is damaged. Delete it, and name each file to restore.") from None


def undo_latest() -> list[kept.Undone]:
    """Undoes the latest run that has anything left to undo."""
    for record in sorted(_folder().glob("*.json"), reverse=True):
        writes = _writes_in(record)
        kept.require_latest(writes)
        undone = [each for write in reversed(writes) for each in kept.undo(write)]
        record.unlink()
        if undone:
            return undone
    raise InputError(f"No run is left to undo in {folders.home()}. To bring back one file's earlier state, name it.")
