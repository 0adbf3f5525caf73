"""Keeps the files that a run replaces, so that `autotune restore` can bring them back.

Beside a file lies the folder `replaced`. Each write has a numbered folder in it, with all the files that it replaced.
A run that writes many times, as one of the decorator does, has one such folder.
"""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from autotune.errors import InputError
from autotune.store.files import read_json, replacing

_KEPT, _UNDONE = ".kept", ".undone"  # No loader reads these, though it may look into every folder.


def _writes(folder: Path) -> list[Path]:
    """Returns the numbered folders, oldest first."""
    return sorted(
        (each for each in folder.glob("replaced/*") if each.name.isdecimal()), key=lambda each: int(each.name)
    )


def _copy_all(copies: Sequence[tuple[Path, Path]]) -> None:
    """Takes pairs of a file and its copy. No copy is in place until all are whole."""
    with ExitStack() as drafts:
        for source, target in copies:
            shutil.copyfile(source, drafts.enter_context(replacing(target)))


def keep(paths: Sequence[Path], run: int | None = None) -> None:
    """Copies those of these files that exist. They lie in one folder, whose lock the caller holds.

    With the number of a run, a file is kept only as it was before that run's first write.
    """
    if not (existing := [path for path in paths if path.exists()]):
        return
    earlier = _writes(paths[0].parent)
    place = next((each for each in earlier if run is not None and (each / f"run-{run}").exists()), None)
    if place is None:
        place = paths[0].parent / "replaced" / str(int(earlier[-1].name) + 1 if earlier else 1)
        place.mkdir(parents=True)
        if run is not None:
            (place / f"run-{run}").touch()
    copies = ((path, place / f"{path.name}{_KEPT}") for path in existing)
    _copy_all([(path, copy) for path, copy in copies if not copy.exists()])


def _is_whole(place: Path) -> bool:
    """Release 0.2 left half a copy when the disk filled. The write behind it failed too, so it replaced nothing."""
    try:
        for copy in place.glob(f"*{_KEPT}"):
            read_json(copy)
    except InputError:
        return False
    return True


def restore(path: Path) -> list[tuple[Path, Path | None]]:
    """Undoes the latest write that replaced this file. Returns the files that came back, and their successors."""
    holding = (each for each in _writes(path.parent)[::-1] if (each / f"{path.name}{_KEPT}").exists())
    place = next(filter(_is_whole, holding), None)
    if place is None:
        fix = "To go back to what was served before it, delete it." if path.exists() else "Check the path."
        raise InputError(f"No run has replaced {path}, so there is nothing to bring back. {fix}")
    with FileLock(path.parent / ".lock"):
        files = {copy: path.with_name(copy.stem) for copy in sorted(place.glob(f"*{_KEPT}"))}
        undone = {file: copy.with_suffix(_UNDONE) for copy, file in files.items() if file.exists()}
        _copy_all(list(undone.items()))
        _copy_all(list(files.items()))
        for copy in files:
            copy.unlink()
    return [(file, undone.get(file)) for file in files.values()]
