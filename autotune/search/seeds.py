"""Configs that are worth trying early: the best of an unfinished run, another GPU's winners, or a like shape's."""

import glob
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from autotune.device import INTERPRETER, Device
from autotune.errors import InputError
from autotune.problem import Config, Problem
from autotune.search.journal import read_outcomes
from autotune.store import folders, schema
from autotune.store.loader import distance

_MOST_JOURNALS = 3


def from_unfinished_runs(problem: Problem, own_journal: Path) -> list[Config]:
    """Each bucket's two fastest in the journals beside this run's, which other software or settings left."""
    others = [
        path
        for path in own_journal.parent.glob("*.journal")
        if path != own_journal and not path.with_suffix(".done").exists()
    ]
    configs = []
    for path in sorted(others, key=os.path.getmtime, reverse=True)[:_MOST_JOURNALS]:
        times: dict[int, dict[Config, float]] = {}
        for outcome in read_outcomes(path, problem):
            for bucket, timing in outcome.timings.items():
                times.setdefault(bucket, {})[outcome.config] = timing.time_us
        configs += [config for each in times.values() for config in sorted(each, key=each.__getitem__)[:2]]
    return configs


def from_nearest_file(problem: Problem, device: Device, search_path: Sequence[Path]) -> list[Config]:
    shape, found = json.loads(json.dumps(problem.shape())), []
    for path in sorted(path for folder in search_path for path in folder.glob(f"{glob.escape(problem.op)},*.json")):
        if path.name != folders.file_name(problem, device.name):
            with suppress(InputError):  # a damaged file is reported to those who are served from it
                found.append(schema.read(path))
    nearest = min(
        (file for file in found if (file.device == INTERPRETER.name) == device.is_interpreter),
        key=lambda file: (file.device != device.name) + distance(shape, file.shape),
        default=None,
    )
    configs: list[Config] = []
    for entry in nearest.entries.values() if nearest else ():
        with suppress(InputError):
            configs += map(problem.parse_config, (entry.config, *entry.kinds.values()))
    return configs
