"""Keeps the files that a run replaces, so that `autotune restore` can bring them back.

Beside a file lies the folder `replaced`. Each write has a numbered folder in it, with all the files that it replaced.
A run that writes many times, as one of the decorator does, has one such folder.
"""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from autotune.errors import InputError
from autotune.store.files import read_json, replacing

_KEPT, _UNDONE = ".kept", ".undone"  # No loader reads these, though it may look into every folder.


@dataclass(frozen=True)
class Write:
    files: Sequence[Path]  # in one folder
    place: Path | None  # holds those of them that existed
    after: int  # the number of the latest such place until then


class Undone(NamedTuple):
    file: Path
    is_back: bool  # Else the run had made it, and it is gone.
    successor: Path | None  # where what stood there is kept


WATCHER = ContextVar[Callable[[Write], None]]("watcher", default=lambda write: None)


def _writes(folder: Path) -> list[Path]:
    """Returns the numbered folders, oldest first."""
    return sorted(
        (each for each in folder.glob("replaced/*") if each.name.isdecimal()), key=lambda each: int(each.name)
    )


def _latest(folder: Path) -> int:
    return max((int(each.name) for each in _writes(folder)), default=0)


def _new_place(folder: Path) -> Path:
    place = folder / "replaced" / str(_latest(folder) + 1)
    place.mkdir(parents=True)
    return place


def _copy_all(copies: Sequence[tuple[Path, Path]]) -> None:
    """Takes pairs of a file and its copy. No copy is in place until all are whole."""
    with ExitStack() as drafts:
        for source, target in copies:
            shutil.copyfile(source, drafts.enter_context(replacing(target)))


def keep(paths: Sequence[Path], run: int | None = None) -> None:
    """Copies those of these files that exist. They lie in one folder, whose lock the caller holds.

    With the number of a run, a file is kept only as it was before that run's first write.
    """
    folder, place = paths[0].parent, None
    latest = _latest(folder)
    if existing := [path for path in paths if path.exists()]:
        marked = (each for each in _writes(folder) if run is not None and (each / f"run-{run}").exists())
        place = next(marked, None) or _new_place(folder)
        if run is not None:
            (place / f"run-{run}").touch()
        copies = ((path, place / f"{path.name}{_KEPT}") for path in existing)
        _copy_all([(path, copy) for path, copy in copies if not copy.exists()])
    if run is None:  # A program's own kernels are tuned by no command of ours.
        WATCHER.get()(Write([path.absolute() for path in paths], place and place.absolute(), latest))


def _is_whole(place: Path) -> bool:
    """Release 0.2 left half a copy when the disk filled. The write behind it failed too, so it replaced nothing."""
    try:
        for copy in place.glob(f"*{_KEPT}"):
            read_json(copy)
    except InputError:
        return False
    return True


def _bring_back(place: Path) -> list[Undone]:
    folder = place.parent.parent
    with FileLock(folder / ".lock"):
        files = {copy: folder / copy.stem for copy in sorted(place.glob(f"*{_KEPT}"))}
        undone = {file: copy.with_suffix(_UNDONE) for copy, file in files.items() if file.exists()}
        _copy_all(list(undone.items()))
        _copy_all(list(files.items()))
        for copy in files:
            copy.unlink()
    return [Undone(file, True, undone.get(file)) for file in files.values()]


def restore(path: Path) -> list[Undone]:
    """Undoes the latest write that replaced this file."""
    holding = (each for each in _writes(path.parent)[::-1] if (each / f"{path.name}{_KEPT}").exists())
    place = next(filter(_is_whole, holding), None)
    if place is None:
        fix = "To go back to what was served before it, delete it." if path.exists() else "Check the path."
        raise InputError(f"No run has replaced {path}, so there is nothing to bring back. {fix}")
    return _bring_back(place)


def require_latest(writes: Sequence[Write]) -> None:
    """Raises if some other write has replaced one of these files since."""
    own = {write.place for write in writes}
    for write in writes:
        later = (each for each in _writes(write.files[0].parent) if int(each.name) > write.after and each not in own)
        for place in later:
            for file in (each for each in write.files if (place / f"{each.name}{_KEPT}").exists()):
                raise InputError(f"{file} was replaced again after that run. Restore that file first, by its name.")


def undo(write: Write) -> list[Undone]:
    """Brings back what a write replaced, and sets aside what it made."""
    place, folder = write.place, write.files[0].parent
    had = {each.stem for each in place.iterdir()} if place and place.is_dir() else set()
    undone = _bring_back(place) if place and had else []
    is_known = place is None or bool(had)  # If the place was deleted, it no longer tells which files were new.
    if made := [file for file in write.files if is_known and file.name not in had and file.exists()]:
        with FileLock(folder / ".lock"):
            aside = _new_place(folder)
            undone += [Undone(file, False, file.rename(aside / f"{file.name}{_UNDONE}")) for file in made]
    return undone
