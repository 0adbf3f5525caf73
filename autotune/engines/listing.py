"""The files that were tuned for an engine's own kernel, and its stored choices of back end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from autotune.device import Device
from autotune.engines import files
from autotune.engines.engine import Engine
from autotune.engines.kernel import EngineKernel
from autotune.engines.names import parse_name
from autotune.errors import InputError
from autotune.machine import installed_version
from autotune.models.split import Split
from autotune.problem import Problem
from autotune.store import choices, folders, schema
from autotune.store.listing import Item, problem_of, unusable


def _engine_file(path: Path, folder: Path, engine: Engine, device: Device) -> Item:
    if (name := parse_name(path.name)).device != engine.device_slug(device.name):
        return Item(path, notes=[f"not served: it is for {name.device}"])
    buckets, exported = list(files.read_entries(path, engine)), os.environ.get(engine.variable)
    if exported and Path(exported).absolute() == folder:
        return Item(path, buckets)
    return Item(path, notes=[f"{engine.title} reads it once {engine.variable} is {folder}"])


def _further_file(path: Path, kernel: EngineKernel, engine: Engine, device: Device) -> Item:
    if (named := kernel.named(path.name)).device != engine.device_slug(device.name):
        return Item(path, notes=[f"not served: it is for {named.device}"])
    target = kernel.target(engine, kernel.named_layer(named, None, {}, Split()))
    buckets, wait = list(files.read_table(path, target.problem.other_keys)), target.shelf(device, path.parent).unread()
    return Item(path, notes=[f"{engine.title} reads it once {wait}"]) if wait else Item(path, buckets)


def engine_files(engine: Engine, device: Device, kernels: Iterable[EngineKernel] = ()) -> list[Item]:
    exported = [Path(named).absolute()] if (named := os.environ.get(engine.variable)) else []
    items = []
    for folder in dict.fromkeys([*exported, *(each / engine.name for each in folders.search_path())]):
        readers = {path: partial(_engine_file, path, folder) for path in folder.rglob("E=*.json")}
        for kernel in (each for each in kernels if engine in each.engines):
            readers |= {path: partial(_further_file, path, kernel) for path in folder.glob(f"{kernel.prefix}*.json")}
        for path in sorted(readers):
            try:
                items.append(readers[path](engine, device))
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
