"""Writes a folder that holds only what one server reads."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from glob import escape
from pathlib import Path

from autotune.device import Device
from autotune.engines.choosing import Choice
from autotune.engines.engine import Engine
from autotune.engines.tuned.config_file import EngineConfigFile
from autotune.planning.plan import ModelPlan
from autotune.store import choices, folders, schema
from autotune.store.loader import Loader


def write_layer(folder: Path, choice: Choice, device: Device) -> None:
    """Writes a layer's comparison, and for each bucket the config that is served now from whichever folder."""
    problem, loader = choice.problem, Loader(choice.problem, device, quiet=True)
    assert choice.comparison is not None
    choices.write(folder, problem, device.name, choice.comparison)
    by_name: dict[str, dict[int, schema.Entry]] = defaultdict(dict)
    for served in map(loader.serve, loader.tuned):
        if served.path and served.entry:
            by_name[served.path.name][served.bucket] = served.entry
    for tuned_for in filter(None, (problem, problem.stand_in())):
        if entries := by_name.get(folders.file_name(tuned_for, device.name)):
            schema.merge(folder, tuned_for, device.name, entries)


def engine_files(engine: Engine, plan: ModelPlan) -> Iterator[EngineConfigFile]:
    """Yields the tuned files of the engine's own kernels: from the folder that its variable names, or the user's."""
    named = os.environ.get(engine.variable)
    places = [Path(named), None] if named else [None]
    for target in plan.theirs:
        shelves = (target.shelf(plan.server.device, out) for out in places)
        found = [each for each in shelves if isinstance(each, EngineConfigFile) and each.path.exists()]
        yield from sorted(found, key=lambda each: not each.record.exists())[:1]  # One that we tuned comes first.


def copy_engine_files(folder: Path, engine: Engine, files: Sequence[EngineConfigFile]) -> bool:
    """Copies these files, and returns whether there were any.

    Where the engine's variable hides the files that it ships, our copies of those for this GPU go along.
    """
    for file in files:
        for_this_gpu = file.folder.rglob(f"*device_name={escape(engine.device_slug(file.device.name))}[,.]*json")
        for path in {*file.paths, *(for_this_gpu if engine.variable_hides_shipped else ())}:
            (target := folder / path.relative_to(file.folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    return bool(files)
