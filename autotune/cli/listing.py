"""`autotune list`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from autotune.store.listing import Item


def list_configs(
    device_name: Annotated[str | None, Option(metavar="NAME", help="List for this GPU, not the one here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show which configs would be served, and from where."""
    import triton

    from autotune import device as devices
    from autotune.registry import OPERATIONS
    from autotune.store import folders
    from autotune.store.listing import list_files

    device = devices.select() if device_name is None else devices.named(device_name)
    items = list_files(device, {name: each.problem for name, each in OPERATIONS.items()}, triton.__version__)
    search_path = folders.search_path()
    if as_json:
        found: dict[str, Any] = {"device": device.name, "folders": search_path, "files": [vars(item) for item in items]}
        print(json.dumps(found, indent=2, default=str))
    else:
        print("\n".join(_lines(device.name, search_path, items)))


def _lines(device_name: str, folders: list[Path], items: list[Item]) -> Iterator[str]:
    yield f"Configs for {device_name}, first folder first. What no file serves runs with the default."
    for folder in folders:
        here = [item for item in items if item.path.parent == folder]
        yield f"\n{folder}" + ("" if here else "  (empty)")
        for item in here:
            yield f"  {item.path.name}"
            if item.served:
                yield f"    serves {', '.join(map(str, item.served))}"
            yield from (f"    {note}" for note in item.notes)
