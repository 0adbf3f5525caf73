"""Starting points from other files: another GPU's winners, or a like shape's, are worth trying early."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.device import INTERPRETER, Device
from autotune.errors import InputError
from autotune.problem import Config, Problem
from autotune.store import places, schema


def _distance(ours: Any, theirs: Any) -> float:
    if type(ours) is int and type(theirs) is int and min(ours, theirs) > 0:
        return abs(math.log2(ours / theirs))
    return 0.0 if ours == theirs else 3.0


def from_nearest_file(problem: Problem, device: Device, folders: Sequence[Path]) -> list[Config]:
    shape, found = json.loads(json.dumps(problem.shape())), []
    for path in sorted(path for folder in folders for path in folder.glob(f"{problem.op},*.json")):
        if path.name != places.file_name(problem, device.name):
            with suppress(InputError):  # a damaged file is reported to those who are served from it
                found.append(schema.read(path))
    nearest = min(
        (file for file in found if (file.device == INTERPRETER.name) == device.is_interpreter),
        key=lambda file: (
            (file.device != device.name)
            + sum(_distance(shape.get(name), file.shape.get(name)) for name in {*shape, *file.shape})
        ),
        default=None,
    )
    configs = []
    for entry in nearest.entries.values() if nearest else ():
        with suppress(InputError):
            configs.append(problem.parse_config(entry.config))
    return configs
