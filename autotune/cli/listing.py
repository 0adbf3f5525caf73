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
    """Show which configs, engine files and choices of back end would be served, and from where."""
    from autotune import device as devices
    from autotune.audit.listing import choice_files, engine_files
    from autotune.registry import ENGINES, OPERATIONS
    from autotune.store import folders
    from autotune.store.listing import list_files

    device = devices.select() if device_name is None else devices.asked_for(device_name)
    problems, search_path = {name: each.problem for name, each in OPERATIONS.items()}, folders.search_path()
    kinds = {
        "files": list_files(device, problems),
        "engine_files": [item for engine in ENGINES.values() for item in engine_files(engine, device)],
        "choices": [item for engine in ENGINES.values() for item in choice_files(engine, device, problems)],
    }
    if as_json:
        found: dict[str, Any] = {name: [vars(item) for item in items] for name, items in kinds.items()}
        print(json.dumps({"device": device.name, "folders": search_path, **found}, indent=2, default=str))
        return
    print(f"Configs for {device.name}, first folder first. What no file serves runs with the default.")
    print("\n".join(_lines(search_path, kinds["files"])))
    for title, name in (("Files for the engines' own kernels", "engine_files"), ("Choices of back end", "choices")):
        if items := kinds[name]:
            print(f"\n{title}.", *_lines(list(dict.fromkeys(item.path.parent for item in items)), items), sep="\n")


def _lines(folders: list[Path], items: list[Item]) -> Iterator[str]:
    for folder in folders:
        here = [item for item in items if item.path.parent == folder]
        yield f"\n{folder}" + ("" if here else "  (empty)")
        for item in here:
            yield f"  {item.path.name}"
            if item.served:
                yield f"    serves {', '.join(map(str, item.served))}"
            yield from (f"    {note}" for note in item.notes)
