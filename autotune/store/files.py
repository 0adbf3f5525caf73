"""Reading and writing files with care: as people really save them, and never half written."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.errors import InputError, printable

MAX_BYTES = 16 << 20
MAX_DEPTH = 100
LONGEST_NAME = 255  # in bytes, on every usual file system
_LONGEST_PATH = 3500  # leaves room for our names under it


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path that a user gave, with `~` expanded. One that no file system would take is refused."""
    try:
        path = Path(given).expanduser()
        encoded = os.fsencode(path)
    except RuntimeError:
        raise InputError(f"{printable(given)} starts with the home of an unknown user. Write the path out.") from None
    except (TypeError, UnicodeError):
        raise InputError(f"{printable(given)} is not a path. Give the name of a file or folder.") from None
    if b"\0" in encoded or len(encoded) > _LONGEST_PATH or max(map(len, encoded.split(b"/"))) > LONGEST_NAME:
        raise InputError(
            f"{printable(given, 60)!r}... cannot be a path: a name in it may have {LONGEST_NAME} bytes, and no NUL."
        )
    return path


def read_text(path: Path) -> str:
    """A small text file in UTF-8 or UTF-16, with any line ends."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, which no such file is. Check the path.")
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text at byte {error.start}. Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    text = read_text(path)
    too_deep = InputError(f"{path} is nested over {MAX_DEPTH} deep, which no config is.")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [child for container in containers for child in container]
    if level:
        raise too_deep
    return document


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. A reader of `path` sees the whole old file or the whole new one."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def why_never_writable(folder: Path) -> str | None:
    """What shows of `why_unwritable` without creating anything."""
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
    if not os.path.isdir(nearest):
        return "it is a file, not a folder" if nearest == folder.absolute() else f"{nearest} is a file, not a folder"
    return None if os.access(nearest, os.W_OK | os.X_OK) else "Permission denied, or a read-only file system"


def why_unwritable(folder: Path) -> str | None:
    """Creates the folder and tries it, since permission bits do not tell of read-only mounts."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return None
    except FileExistsError:
        return "it is a file, not a folder"
    except OSError as error:
        return error.strerror
