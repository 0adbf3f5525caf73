"""The config file: docs/files.md describes it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from autotune.device import named
from autotune.errors import InputError
from autotune.machine import series
from autotune.problem import LARGEST_BUCKET, Config, Problem
from autotune.store import kept
from autotune.store.files import read_json, replacing
from autotune.store.folders import device_slug, file_name

FORMAT = 2  # the latest that is read. A file is written as format 1 unless it needs more.


class TooNewError(InputError):
    """The file is sound, but of a later format."""


@dataclass(frozen=True)
class Provenance:
    """Kept for each bucket, since one file can hold several runs."""

    triton: str | None = None
    torch: str | None = None
    driver: str | None = None
    kernel: int | None = None
    autotune: str | None = None
    date: str | None = None
    workload: str | None = None
    engine: str | None = None


@dataclass(frozen=True)
class Entry:
    config: Mapping[str, Any]
    time_us: float | None = None
    spread_us: float | None = None
    default_us: float | None = None
    limit_us: float | None = None
    provenance: Provenance = Provenance()
    kinds: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the configs of those that have their own

    def configs(self, problem: Problem) -> tuple[Config, dict[str, Config]]:
        """Its own, and those of the kinds of batch that the problem knows."""
        config, known = problem.parse_config(self.config), (kind for kind in problem.told_kinds if kind in self.kinds)
        return config, {kind: problem.parse_config(self.kinds[kind]) for kind in known}

    def suits(self, triton_series: str) -> bool:
        """An entry that names no Triton was written by hand, and is taken at its word."""
        return series(self.provenance.triton) in (None, triton_series)


@dataclass(frozen=True)
class Contents:
    path: Path
    op: str
    shape: Mapping[str, Any]
    device: str
    versions: Mapping[int, Sequence[Entry]]  # of each bucket: one for each Triton series, the latest first
    document: Mapping[str, Any]  # as read, so that a merge keeps what this version does not know

    @property
    def entries(self) -> dict[int, Entry]:
        """Each bucket's latest."""
        return {bucket: versions[0] for bucket, versions in self.versions.items()}

    def entries_for(self, triton_series: str) -> dict[int, Entry]:
        """Each bucket's entry of this series, or else its latest."""
        return {
            bucket: next((entry for entry in versions if entry.suits(triton_series)), versions[0])
            for bucket, versions in self.versions.items()
        }

    def require_made_for(self, problem: Problem, device_name: str) -> None:
        """A name is easily changed; what was measured is not."""
        if device_slug(self.device) != device_slug(device_name):
            raise InputError(f"{self.path} was measured on {self.device}, not on {device_name}.")
        if (self.op, self.shape) != (problem.op, json.loads(json.dumps(problem.shape()))):
            raise InputError(f"{self.path} was measured for another shape than its name says: {dict(self.shape)}.")


def _entry(path: Path, key: str, raw: Any) -> Entry:
    if not isinstance(raw, dict) or not isinstance(raw.get("config"), dict):
        raise InputError(f"{path} has no config under bucket {key}.")
    times = {name: raw.get(name) for name in ("time_us", "spread_us", "default_us", "limit_us")}
    origin = raw.get("provenance", {})
    if not isinstance(origin, dict) or any(not isinstance(time, int | float | None) for time in times.values()):
        raise InputError(f"{path} has a damaged time or provenance under bucket {key}.")
    kinds = raw.get("kinds", {})
    if not isinstance(kinds, dict) or not all(isinstance(config, dict) for config in kinds.values()):
        raise InputError(f"{path} is damaged: the kinds under bucket {key} are not configs by name.")
    provenance = Provenance(**{each.name: origin.get(each.name) for each in fields(Provenance)})
    return Entry(raw["config"], provenance=provenance, kinds=kinds, **times)


def _bucket(path: Path, key: str, raw: Any) -> tuple[int, list[Entry]]:
    if not (key.isascii() and key.isdigit() and len(key) < 12 and 0 < int(key) <= LARGEST_BUCKET):
        raise InputError(f"{path} has the bucket {key[:40]!r}, which is not a count up to {LARGEST_BUCKET}.")
    latest = _entry(path, key, raw)
    if not isinstance(others := raw.get("others", []), list):
        raise InputError(f"{path} is damaged: the others under bucket {key} are not a list.")
    return int(key), [latest, *(_entry(path, key, other) for other in others)]


def read(path: Path) -> Contents:
    document = read_json(path)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not an autotune config: it has no format number.")
    if version > FORMAT:
        raise TooNewError(f"{path} has format {version}; this version reads up to {FORMAT}. Upgrade kernel-autotune.")
    for key, kind in (("op", str), ("shape", dict), ("device", str), ("buckets", dict)):
        if not isinstance(document.get(key), kind):
            raise InputError(f"{path} is damaged: {key!r} is missing or of the wrong type.")
    try:
        named(document["device"])
    except InputError:
        raise InputError(f"{path} is damaged: its device has no usable name.") from None
    versions = dict(sorted((_bucket(path, *item) for item in document["buckets"].items()), key=lambda item: item[0]))
    return Contents(path, document["op"], document["shape"], document["device"], versions, document)


def _render(document: Mapping[str, Any], levels: int) -> str:
    """JSON with one line for each fact of a bucket, so that files can be read and compared."""

    def block(value: Any, depth: int, levels: int) -> str:
        if not (levels and isinstance(value, dict) and value):
            return json.dumps(value)
        lines = (
            f"{'  ' * depth}{json.dumps(key)}: {block(item, depth + 1, 0 if key == 'shape' else levels - 1)}"
            for key, item in value.items()
        )
        return "{\n" + ",\n".join(lines) + "\n" + "  " * (depth - 1) + "}"

    return block(document, 1, levels) + "\n"


def header(problem: Problem, device_name: str) -> dict[str, Any]:
    """What every file of ours starts with."""
    return {"format": 1, "op": problem.op, "shape": problem.shape(), "device": device_name, "buckets": {}}


def rewrite(
    folder: Path,
    problem: Problem,
    device_name: str,
    change: Callable[[dict[str, Any]], None],
    check: Callable[[Contents], object] = lambda contents: None,
    levels: int = 3,
) -> tuple[Path, Path | None]:
    """Changes a problem's file, or a new one, under the folder's lock.

    Returns the file, and the place to which an unusable file of that name was moved, if there was one.

    Args:
        check: Raises `InputError` if the file is unusable in a way that `read` does not see.
        levels: How deep the JSON is spread over lines.
    """
    path, document, set_aside = folder / file_name(problem, device_name), header(problem, device_name), None
    with FileLock(folder / ".lock"):
        if path.exists():
            try:
                found = read(path)
                found.require_made_for(problem, device_name)
                check(found)
                document = dict(found.document)
            except TooNewError:
                raise
            except InputError:
                set_aside = next(p for n in count(1) if not (p := path.with_suffix(f".unusable-{n}")).exists())
                path.rename(set_aside)
        change(document)
        with replacing(path) as draft:
            draft.write_text(_render(document, levels), encoding="utf-8")
    return path, set_aside


def _succeeded(old: Mapping[str, Any] | None, entry: Entry) -> dict[str, Any]:
    """A bucket with this entry in front. Those of other Triton series stay behind it."""
    earlier = [{key: old[key] for key in old if key != "others"}, *old.get("others", [])] if old else []
    mine = series(entry.provenance.triton)
    others = [each for each in earlier if series(each.get("provenance", {}).get("triton")) not in (None, mine)]
    facts = {**asdict(entry), "others": others}
    return {key: value for key, value in facts.items() if value or key not in ("kinds", "others")}


def merge(
    folder: Path, problem: Problem, device_name: str, entries: Mapping[int, Entry], is_kept: bool = False
) -> tuple[Path, Path | None]:
    """Writes these buckets, and leaves the file's others as they are. Returns what `rewrite` does.

    Args:
        is_kept: The caller has kept the file as it was, together with others.
    """

    def change(document: dict[str, Any]) -> None:
        if not is_kept:
            kept.keep([folder / file_name(problem, device_name)])
        old = document["buckets"]
        buckets = {**old, **{str(bucket): _succeeded(old.get(str(bucket)), entry) for bucket, entry in entries.items()}}
        document["buckets"] = dict(sorted(buckets.items(), key=lambda item: int(item[0])))
        document["format"] = 2 if any("others" in bucket or "kinds" in bucket for bucket in buckets.values()) else 1

    return rewrite(folder, problem, device_name, change)
