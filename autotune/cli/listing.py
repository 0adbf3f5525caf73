"""`autotune list`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from autotune.store.inventory import Item


def list_configs(
    device_name: Annotated[str | None, Option(metavar="NAME", help="List for this GPU, not the one here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show which configs would be served, and from where."""
    import triton

    from autotune import device as devices
    from autotune.kernels.problems import PROBLEMS
    from autotune.store import places
    from autotune.store.inventory import take_inventory

    device = devices.select() if device_name is None else devices.named(device_name)
    items = take_inventory(device, PROBLEMS, triton.__version__)
    folders = places.folders()
    if as_json:
        found: dict[str, Any] = {"device": device.name, "folders": folders, "files": [vars(item) for item in items]}
        print(json.dumps(found, indent=2, default=str))
    else:
        print("\n".join(_lines(device.name, folders, items)))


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
