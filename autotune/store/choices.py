"""The files that hold comparisons, and so the choice of a back end. docs/files.md describes them."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError, printable
from autotune.problem import LARGEST_BUCKET, Problem
from autotune.store import folders, kept, schema
from autotune.store.comparisons import Comparison, Row, Software, Time, Times

_SHORTEST_US, _LONGEST_US = 1e-3, 1e12  # No call was timed outside these.


class NoChoiceError(InputError):
    """No stored comparison is true here. The message is a clause that says why."""


def folder_of(engine: str, config_folder: Path) -> Path:
    return config_folder / "choices" / engine


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _time(raw: Any) -> Time:
    time, spread = map(float, _typed(raw, list))
    if not (_SHORTEST_US <= time <= _LONGEST_US and 0 <= spread <= _LONGEST_US):
        raise ValueError
    return time, spread


def _times(raw: Any) -> Times:
    return {name: {kind: _time(time) for kind, time in kinds.items()} for name, kinds in raw.items()}


def _row(bucket: str, raw: Any) -> tuple[int, Row]:
    times, gpu_times = _times(raw["times"]), _times(raw.get("gpu_times", {}))
    kinds = {frozenset(each) for each in (*times.values(), *gpu_times.values())}
    if not (0 < int(bucket) <= LARGEST_BUCKET and times and len(kinds) == 1 and all(kinds)):
        raise ValueError
    return int(bucket), Row(_typed(raw["config"], dict), _typed(raw["is_graphed"], bool), times, gpu_times)


def _comparison(raw: Any) -> Comparison:
    if not raw["rows"] or not isinstance(raw["software"].get("libraries") or {}, dict):
        raise ValueError
    return Comparison(
        software=Software(**raw["software"]),
        date=_typed(raw["date"], str),
        default=_typed(raw["default"], str),
        flags={name: _typed(flag, str) for name, flag in raw["flags"].items()},
        alternating=_typed(raw["alternating"], list),
        not_run=_typed(raw["not_run"], dict),
        rows=dict(sorted((_row(*item) for item in raw["rows"].items()), key=lambda item: item[0])),
        told_kinds=_typed(raw.get("told_kinds", []), list),
    )


def comparisons_in(file: schema.Contents) -> list[Comparison]:
    """One for each version of the engine and of Triton, the latest first."""
    try:
        found = [_comparison(raw) for raw in file.document["comparisons"].values()]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        found = []
    if not found:
        raise InputError(f"{file.path} is damaged: its comparisons cannot be read.")
    return found


def files_in(config_folder: Path) -> list[Path]:
    return sorted(config_folder.glob("choices/*/*.json"))


def find(problem: Problem, device_name: str, software: Software, default: str | None) -> Comparison:
    """The first comparison in the folders that is true for this software, and that timed this back end."""
    reasons = []
    for folder in folders.search_path():
        if not os.path.lexists(path := folder_of(software.engine, folder) / folders.file_name(problem, device_name)):
            continue
        try:
            file = schema.read(path)
            file.require_made_for(problem, device_name)
            stored = comparisons_in(file)
        except InputError as error:
            reasons.append(str(error).rstrip("."))
            continue
        found = next((each for each in stored if not each.software.differences(software)), None)
        if found is None:
            reasons.append(
                f"its comparison is stale: it was made with {printable(stored[0].software.differences(software))}"
            )
        elif default and not found.has_timed(default):
            reasons.append(f"its comparison is stale: {printable(default)} was not timed in it")
        elif found.software.libraries is None and (default or "").startswith("FLASHINFER"):
            reasons.append("its comparison is stale: release 0.2 timed FlashInfer without its autotuner")
        else:
            return found
    raise NoChoiceError(reasons[0] if reasons else f"it has not been compared on {device_name}")


def write(config_folder: Path, problem: Problem, device_name: str, comparison: Comparison) -> tuple[Path, Path | None]:
    """Other buckets, and comparisons of other software, stay. Returns what `schema.rewrite` does."""
    software = comparison.software
    folder, key = folder_of(software.engine, config_folder), f"{software.version}, Triton {software.triton}"
    folder.mkdir(parents=True, exist_ok=True)

    def change(document: dict[str, Any]) -> None:
        kept.keep([folder / folders.file_name(problem, device_name)])
        others = dict(document.get("comparisons", {}))
        old = _comparison(others.pop(key)) if key in others else comparison
        rows = {**({} if old.software.differences(software) else old.rows), **comparison.rows}
        document["comparisons"] = {key: asdict(replace(comparison, rows=dict(sorted(rows.items())))), **others}
        document["comparisons"][key]["rows"] = {
            str(at): row for at, row in document["comparisons"][key]["rows"].items()
        }

    return schema.rewrite(folder, problem, device_name, change, comparisons_in, levels=6)
