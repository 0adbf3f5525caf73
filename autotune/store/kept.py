"""Keeps the files that a run replaces, so that `autotune restore` can bring them back.

Beside a file lies the folder `replaced`. Each write has a numbered folder in it, with all the files that it replaced.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from autotune.errors import InputError
from autotune.store.files import replacing

_KEPT, _UNDONE = ".kept", ".undone"  # no loader reads these, though it may look into every folder


def _writes(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(
        (each for each in folder.glob("replaced/*") if each.name.isdecimal()), key=lambda each: int(each.name)
    )


def keep(paths: Sequence[Path]) -> None:
    """Copies those of these files that exist. They lie in one folder, whose lock the caller holds."""
    if existing := [path for path in paths if path.exists()]:
        earlier = _writes(paths[0].parent)
        place = paths[0].parent / "replaced" / str(int(earlier[-1].name) + 1 if earlier else 1)
        place.mkdir(parents=True)
        for path in existing:
            shutil.copyfile(path, place / f"{path.name}{_KEPT}")


def restore(path: Path) -> list[tuple[Path, Path | None]]:
    """Undoes the latest write that replaced this file. Returns the files that came back, and their successors."""
    place = next((each for each in _writes(path.parent)[::-1] if (each / f"{path.name}{_KEPT}").exists()), None)
    if place is None:
        fix = "To go back to what was served before it, delete it." if path.exists() else "Check the path."
        raise InputError(f"No run has replaced {path}, so there is nothing to bring back. {fix}")
    restored = []
    with FileLock(path.parent / ".lock"):
        for kept in sorted(place.glob(f"*{_KEPT}")):
            file, undone = path.with_name(kept.stem), kept.with_suffix(_UNDONE)
            restored.append((file, shutil.copyfile(file, undone) if file.exists() else None))
            with replacing(file) as draft:
                shutil.copyfile(kept, draft)
            kept.unlink()
    return restored
