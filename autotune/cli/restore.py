"""`autotune restore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from autotune.store import kept, runs
from autotune.store.files import user_path


def restore(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="Only this config or choice.")] = None,
) -> None:
    """Undo the whole of the latest run, or what it did to one file. Each further call goes back one run more."""
    for path, is_back, successor in runs.undo_latest() if file is None else kept.restore(user_path(file)):
        kept_as = f"\n  What stood there is kept as {successor}" if successor else ""
        print(f"{'Restored' if is_back else 'Removed'} {path}{kept_as}")
    print("Restart the programs that use it.")
