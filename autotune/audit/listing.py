"""Lists the files that were tuned for an engine's own kernel, and its stored choices of back end."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.tuned import files
from autotune.engines.tuned.config_file import EngineConfigFile, other_versions, records_of
from autotune.engines.tuned.kernel import TunedKernel, kernel_of
from autotune.errors import InputError, printable
from autotune.machine import installed_version
from autotune.problem import Problem
from autotune.registry import TUNED_KERNELS
from autotune.store import choices, folders, schema
from autotune.store.listing import Item, problem_of, unusable


def _stale_notes(path: Path, stand_in: EngineConfigFile, engine: Engine) -> Iterator[str]:
    if not installed_version(engine.name):
        return
    now = f"{engine.name} {engine.version()}"
    for problem, record in records_of(path, type(stand_in.problem)).items():
        if others := other_versions(record, engine):
            renew = f"{problem.command(max(record.entries))} --out {shlex.quote(str(stand_in.folder))}"
            yield f"stale: tuned with {printable(min(others))}, and this is {now}. To renew it: {renew}"


def _engine_file(path: Path, folder: Path, kernel: TunedKernel[Any, Any, Any], engine: Engine, device: Device) -> Item:
    name = kernel.parse_name(path.name)
    if name.device != engine.device_slug(device.name):
        return Item(path, notes=[f"not served: it is for {name.device}"])
    target = kernel.stand_in(name, engine)
    buckets = list(files.read_entries(path, type(target.problem)))
    file = target.shelf(device, folder)
    notes = list(_stale_notes(path, file, engine))
    if condition := file.unread():
        return Item(path, notes=[f"{engine.title} reads it once {condition}", *notes])
    return Item(path, buckets, notes)


def engine_files(engine: Engine, device: Device) -> list[Item]:
    kernels = [kernel for kernel in TUNED_KERNELS.values() if engine in kernel.engines]
    exported = [Path(named).absolute()] if (named := os.environ.get(engine.variable)) else []
    items = []
    for folder in dict.fromkeys([*exported, *(each / engine.name for each in folders.search_path())]):
        for path in sorted(folder.rglob("*.json")):
            if kernel := kernel_of(path.name, kernels):
                try:
                    items.append(_engine_file(path, folder, kernel, engine, device))
                except InputError as error:
                    items.append(unusable(path, error))
    return items


def _choice(path: Path, engine: Engine, device: Device, problems: Mapping[str, type[Problem]]) -> Item:
    file = schema.read(path)
    stored = choices.comparisons_in(file)
    if folders.device_slug(file.device) != folders.device_slug(device.name):
        return Item(path, notes=[f"not served: it is for {file.device}"])
    if file.op not in problems:
        raise InputError("it is for a kernel that this version lacks")
    notes, found = [], stored[0]
    if installed_version(engine.name):
        now = engine.software(problem_of(file, problems[file.op]))
        found = next((each for each in stored if each.software == now), found)
        notes += [f"stale: made with {found.software.differences(now)}"] if found.software != now else []
    won = found.buckets_won(found.default)
    summary = (
        f"{'ours beat' if won else 'ours did not beat'} {found.default} in {engine.title} {found.software.version}"
    )
    return Item(path, [] if notes else won, [summary, *notes])


def choice_files(engine: Engine, device: Device, problems: Mapping[str, type[Problem]]) -> list[Item]:
    items = []
    for folder in folders.search_path():
        for path in sorted(choices.folder_of(engine.name, folder).glob("*.json")):
            try:
                items.append(_choice(path, engine, device, problems))
            except InputError as error:
                items.append(unusable(path, error))
    return items
