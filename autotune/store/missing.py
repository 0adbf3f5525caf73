"""Notes of the shapes that were served untuned or uncompared: a small file each, so that no process needs a lock."""

import json
import shlex
from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.problem import Problem
from autotune.store import folders, schema
from autotune.store.files import replacing
from autotune.store.winners import KernelProblem, Winner, digest, find, winners_in


@dataclass(frozen=True)
class Note:
    file: schema.Contents  # with no buckets
    size: int
    default: str | None = None  # where a comparison is missing: the back end that the engine ran


def folder(engine: str = "") -> Path:
    """Returns the folder for the notes of missing configs, or for those of an engine's missing comparisons."""
    return folders.home() / "missing" / engine


def note(problem: Problem, device_name: str, size: int, engine: str = "", default: str | None = None) -> str:
    """Returns the command that fills the gap. Where the note cannot be written, as is common, that carries it."""
    document = {**schema.header(problem, device_name), "size": size, **({"default": default} if engine else {})}
    # Beyond the standard buckets it gets a file of its own, which a smaller size cannot replace.
    if _write(engine, folders.file_name(problem, device_name), problem.reach_needed(size), document):
        return "autotune missing --tune"
    return f"autotune missing --tune --note {shlex.quote(json.dumps({**document, 'engine': engine}))}"


def take_note(text: str, engines: Container[str]) -> None:
    """Writes a note that a command carries."""
    try:
        document = json.loads(text)
        engine = document.pop("engine")
        is_known = engine == "" or engine in engines
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        is_known = False
    if not is_known:
        raise InputError("--note is not a note. Paste the command whole, as the server logged it.")
    if not _write(engine, f"{digest(document)}.json", None, document):
        raise InputError(f"Cannot write to {folder(engine)}. Set AUTOTUNE_HOME to a folder that can be written.")


def note_key(problem: KernelProblem, device_name: str, wanted: Winner) -> None:
    """Does the same for a key of a `@triton.autotune` kernel. The note is a file of winners with no config."""
    document = {**schema.header(problem, device_name), "winners": {wanted.place: asdict(wanted)}}
    _write(problem.op, folders.file_name(problem, device_name), digest(wanted.key), document)


def clear_key(problem: KernelProblem, device_name: str, winner: Winner) -> None:
    """Deletes the note of a key that has a winner now, whatever the kernel's source was when it was noted."""
    path = folder(problem.op) / folders.file_name(problem, device_name)
    for variant in (digest(winner.key), winner.place):  # Release 0.2 named a note by its place.
        with suppress(OSError):
            path.with_suffix(f".{variant}.json").unlink()


def _write(kind: str, name: str, variant: object, document: dict[str, Any]) -> bool:
    with suppress(Exception):
        path = folder(kind) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.with_suffix(f".{variant}.json") if variant else path) as draft:
            draft.write_text(json.dumps(document), "utf-8")
        return True
    return False


def keys_lacking(note: schema.Contents, problem: KernelProblem) -> list[Winner]:
    """Returns the keys of a note that no file has a winner for."""
    return [each for each in winners_in(note) if not find(problem, note.device, each, folders.search_path())[0]]


def read(path: Path) -> Note:
    file = schema.read(path)
    if type(size := file.document.get("size")) is not int or not 0 <= size < 1 << 62:
        raise InputError(f"{path} is damaged: it has no size.")
    return Note(file, size, default if isinstance(default := file.document.get("default"), str) else None)
