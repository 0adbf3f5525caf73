"""What noted shapes, or a folder after an upgrade, still lack: tuned configs, or a comparison with an engine."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune import device as devices
from autotune.device import Device
from autotune.engines.choosing import Choice
from autotune.engines.engine import Engine
from autotune.engines.tuned.config_file import other_versions, records_of
from autotune.engines.tuned.kernel import kernel_of
from autotune.errors import InputError, printable
from autotune.machine import installed_version
from autotune.problem import Problem
from autotune.registry import ENGINES, OPERATIONS, TUNED_KERNELS
from autotune.store import choices, folders, missing, schema, winners
from autotune.store.listing import problem_of
from autotune.store.loader import Loader, nearest

if TYPE_CHECKING:
    from autotune.engines.tuned.target import TunedTarget
    from autotune.target import Target

_OTHER_TRITON = "it is not tuned for this Triton"


@dataclass(frozen=True)
class Gap:
    problem: Problem
    device_name: str
    size: int  # the largest that was noted
    buckets: list[int]  # that no file serves
    engine: Engine | None = None  # with whose back ends it must be compared
    why: str = ""
    compared: tuple[int, ...] = ()  # the buckets of an earlier comparison
    theirs: "tuple[Target, Path] | None" = None  # for an engine's own kernel: its target, and the folder of its file

    @property
    def all_buckets(self) -> tuple[int, ...]:
        return self.compared or self.problem.buckets_up_to(
            self.problem.reach_needed(self.size) or max(self.problem.buckets)
        )


def _noted(engine_name: str = "") -> Iterator[tuple[Problem, Device, list[missing.Note]]]:
    notes: dict[tuple[Problem, str], list[missing.Note]] = {}
    for path in sorted(missing.folder(engine_name).glob("*.json")):
        try:
            note = missing.read(path)
            if note.file.op not in OPERATIONS:
                raise InputError(f"{path} is for a kernel that this version lacks.")
            problem = problem_of(note.file, OPERATIONS[note.file.op].problem)
            notes.setdefault((problem, note.file.device), []).append(note)
        except InputError as error:
            print(f"warning: {error} The note is left out.", file=sys.stderr)
    for (problem, name), found in notes.items():
        device = devices.named(name)
        # Whatever was tuned on a GPU that we do not know suits it.
        yield problem, device if devices.is_known(name) else replace(device, arch=devices.ARCHITECTURES["sm_90"]), found


def _not_tuned(problem: Problem, device: Device, buckets: Iterable[int]) -> list[int]:
    loader = Loader(problem, device, quiet=True)
    return [bucket for bucket in buckets if not loader.serve(bucket).is_tuned]


def _with_untuned(gap: Gap, device: Device, sizes: list[int]) -> Gap:
    buckets = gap.all_buckets
    if device.is_interpreter:  # which would take hours over them all
        buckets = tuple({nearest(size, buckets) for size in sizes})
    return replace(gap, buckets=_not_tuned(gap.problem, device, sorted(buckets)))


def untuned() -> Iterator[Gap]:
    for problem, device, notes in _noted():
        if sizes := _not_tuned(problem, device, (note.size for note in notes)):
            yield _with_untuned(Gap(problem, device.name, max(sizes), []), device, sizes)


def untuned_keys() -> Iterator[dict[str, Any]]:
    """Yields the keys that `@triton.autotune` kernels lack. Only their program has the tensors to tune them with."""
    for path in sorted(missing.folder(winners.KernelProblem.op).glob("*.json")):
        try:
            if kernel := winners.problem_in(note := schema.read(path)):
                where = {"op": note.op, "kernel": kernel.kernel, "device": note.device}
                command = "autotune run --tune -- YOUR COMMAND"
                yield from (
                    {**where, "key": each.key, "command": command} for each in missing.keys_lacking(note, kernel)
                )
        except InputError as error:
            print(f"warning: {error} The note is left out.", file=sys.stderr)


def _why_uncompared(engine: Engine, problem: Problem, device: Device, note: missing.Note) -> str | None:
    if not installed_version(engine.name):
        return f"{engine.title} is not installed here, so nothing can be said of it"
    choice = Choice(engine, problem, device, note.default or "", is_forced=False)
    if any(span.verdict is None for span in choice.spans(note.size)):
        return choice.gap or "some sizes were not compared with the configs that are served now"
    return None


def uncompared() -> Iterator[Gap]:
    for engine in ENGINES.values():
        for problem, device, notes in _noted(engine.name):
            if whys := {note.size: why for note in notes if (why := _why_uncompared(engine, problem, device, note))}:
                gap = Gap(problem, device.name, max(whys), [], engine, whys[max(whys)])
                yield _with_untuned(gap, device, list(whys))


def _stale_choices(folder: Path, device: Device) -> Iterator[Gap]:
    for file, problem in filter(None, (_for_this_device(path, device) for path in choices.files_in(folder))):
        stored = choices.comparisons_in(file)[0]
        engine = ENGINES.get(stored.software.engine)
        if engine is None or not installed_version(engine.name):
            continue
        note, stale = missing.Note(file, max(stored.rows)), _not_tuned(problem, device, stored.rows)
        why = _why_uncompared(engine, problem, device, note)
        if why or stale:
            yield Gap(problem, device.name, note.size, stale, engine, why or _OTHER_TRITON, tuple(stored.rows))


def _for_this_device(path: Path, device: Device) -> tuple[schema.Contents, Problem] | None:
    """Returns a file of one of our operations with its problem, or None for any other."""
    try:
        file = schema.read(path)
        is_ours = file.op in OPERATIONS and "engine" not in file.shape
        if is_ours and folders.device_slug(file.device) == folders.device_slug(device.name):
            return file, problem_of(file, OPERATIONS[file.op].problem)
    except InputError as error:
        print(f"warning: {error} It is left out.", file=sys.stderr)
    return None


def _tuned_into(path: Path, engine: Engine, device: Device) -> "Iterator[tuple[TunedTarget, schema.Contents]]":
    """Yields the targets whose winners a file of the engine's own kernel holds for this GPU, with their records."""
    kernel = kernel_of(path.name, (each for each in TUNED_KERNELS.values() if engine in each.engines))
    with suppress(InputError):  # It is not a file that we wrote.
        if kernel and (name := kernel.parse_name(path.name)).device == engine.device_slug(device.name):
            stand_in = kernel.stand_in(name, engine)
            for problem, record in records_of(path, type(stand_in.problem)).items():
                yield replace(stand_in, problem=problem), record


def _stale_engine_files(folder: Path, engine: Engine, device: Device) -> Iterator[Gap]:
    """`--out` puts them into the folder itself. Otherwise they lie in one that is named after the engine."""
    for path in sorted(folder.rglob("*.json")):
        place = folder / engine.name if path.is_relative_to(folder / engine.name) else folder
        for target, record in _tuned_into(path, engine, device):
            today = target.shelf(device, place).path  # SGLang reads another one for each version of Triton.
            others = other_versions(record, engine) if today == path else set()
            if others or not today.exists():
                why = f"it was tuned with {printable(min(others))}" if others else _OTHER_TRITON
                buckets = sorted(record.entries)
                yield Gap(target.problem, device.name, buckets[-1], buckets, why=why, theirs=(target, place))


def stale_in(folder: Path, device: Device) -> Iterator[Gap]:
    """Yields those of the folder's files for this GPU that do not hold for the installed software."""
    for engine in ENGINES.values():
        if installed_version(engine.name):
            yield from _stale_engine_files(folder, engine, device)
    yield from _stale_choices(folder, device)
    for path in sorted(folder.glob("*.json")):
        if found := _for_this_device(path, device):
            file, problem = found
            if stale := _not_tuned(problem, device, file.entries):
                yield Gap(problem, device.name, max(stale), stale, why=_OTHER_TRITON)
