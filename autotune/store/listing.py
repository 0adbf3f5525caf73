"""Every config file in the folders, and what a device would be served from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.device import Device
from autotune.errors import InputError, printable
from autotune.machine import series, triton_series
from autotune.problem import Problem
from autotune.store import folders, schema, winners
from autotune.store.loader import Loader


@dataclass(frozen=True)
class Item:
    path: Path
    served: list[int] = field(default_factory=list)  # buckets
    notes: list[str] = field(default_factory=list)


def problem_of(file: schema.Contents, kind: type[Problem]) -> Problem:
    try:
        return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in file.shape.items()})
    except (TypeError, InputError):
        raise InputError(f"{file.path} has a shape that this version lacks: {printable(dict(file.shape))}.") from None


def stale_winners(file: schema.Contents, kernel: winners.KernelProblem) -> list[winners.Winner] | None:
    """Those of another definition than the kernel has today. None if its source is not found from here."""
    if file.path.name != (name := folders.file_name(kernel, file.device)):
        raise InputError(f"{file.path} would never be served: by its contents, its name must be {name}")
    stored, today = winners.winners_in(file), winners.definitions_today(kernel)
    return None if today is None else [each for each in stored if each.definition not in today]


def _kernel_item(file: schema.Contents, kernel: winners.KernelProblem, device: Device) -> Item:
    stale, notes = stale_winners(file, kernel) or [], []
    if folders.device_slug(file.device) != folders.device_slug(device.name):
        return Item(file.path, notes=[f"not served: it is for {file.device}"])
    for each in winners.winners_in(file):
        verdict = "serves"
        if each in stale:
            verdict = "stale, since the kernel's source has changed:"
        elif series(each.triton) != triton_series():
            verdict = f"stale, since it was tuned with Triton {each.triton}:"
        notes.append(printable(f"{verdict} {winners.in_words(each.key)}", 1000))
    return Item(file.path, notes=notes)


def _item(path: Path, device: Device, problems: Mapping[str, type[Problem]]) -> Item:
    file = schema.read(path)
    if kernel := winners.problem_in(file):
        return _kernel_item(file, kernel, device)
    notes, served, entries = [], list(file.entries), file.entries_for(triton_series()).values()
    if folders.device_slug(file.device) != folders.device_slug(device.name):
        notes.append(f"not served: it is for {file.device}")
        served = []
    elif "engine" in file.shape:
        notes.append(f"not served: it holds the times of a file for {file.shape['engine']}")
        served = []
    elif file.op in problems:  # a user's own kernel is known only to the user's program
        problem = problem_of(file, problems[file.op])
        if path.name != (name := folders.file_name(problem, device.name)):
            raise InputError(f"its name must be {name}")
        loader = Loader(problem, device, quiet=True)
        served = [bucket for bucket in file.entries if loader.serve(bucket).path == path]
        if path in loader.faults:
            notes.append(f"not usable here: {loader.faults[path].removeprefix(f'{path}, ')}")
        elif hidden := [bucket for bucket in file.entries if bucket not in served]:
            notes.append(f"hidden by an earlier folder: {', '.join(map(str, hidden))}")
        if any(entry.provenance.kernel != problem.kernel_version for entry in entries):
            notes.append("stale: tuned on another version of the kernel")
    for version in sorted({str(entry.provenance.triton) for entry in entries if not entry.suits(triton_series())}):
        notes.append(f"stale: tuned with Triton {version}, and this is {triton_series()}")
    return Item(path, served, notes)


def unusable(path: Path, error: InputError) -> Item:
    return Item(path, notes=[f"not served: {str(error).replace(str(path), 'it')}"])


def list_files(device: Device, problems: Mapping[str, type[Problem]]) -> list[Item]:
    items = []
    for path in (path for folder in folders.search_path() for path in sorted(folder.glob("*.json"))):
        try:
            items.append(_item(path, device, problems))
        except InputError as error:
            items.append(unusable(path, error))
    return items
