"""`autotune restore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from autotune.store import kept
from autotune.store.files import user_path


def restore(file: Annotated[Path, Argument(metavar="FILE", help="A config or a choice that a run wrote.")]) -> None:
    """Bring back what the latest run replaced. Each further call goes back one run more."""
    for path, undone in kept.restore(user_path(file)):
        print(f"Restored {path}" + (f"\n  What stood there is kept as {undone}" if undone else ""))
    print("Restart the programs that use it.")
