"""The files of `@triton.autotune` kernels: a winning config for each key. docs/files.md describes them."""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.machine import series
from autotune.problem import Problem
from autotune.store import folders, kept, schema

_LONGEST_NAME = 120  # bytes of a kernel's name, in that of its file


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class KernelProblem(Problem):
    op, buckets = "triton", (1,)
    kernel: str  # with its module

    def spelled(self) -> dict[str, str]:
        name = self.kernel.encode(errors="backslashreplace")
        end = name[-_LONGEST_NAME:].decode(errors="ignore")
        return {"kernel": end if len(name) <= _LONGEST_NAME else f"{digest(self.kernel)}.{end}"}


@dataclass(frozen=True)
class Winner:
    key: Mapping[str, Any]  # the key's values and the tensors' dtypes, by argument
    config: Mapping[str, Any]
    definition: str  # a digest of the kernel's own code
    source: str  # and one that also covers the helpers and constants that it uses
    settings: str  # and one of the candidates and of the check
    triton: str
    measured: Mapping[str, Any]

    @property
    def place(self) -> str:
        """A file has one winner for each place and source."""
        return digest(self.key, self.settings, series(self.triton))

    @property
    def tuned_at_ns(self) -> int:
        at = self.measured.get("at_ns")
        return at if isinstance(at, int) else 0

    @property
    def body(self) -> str:
        """This is `source` without the heuristics."""
        return str(self.measured.get("body", self.source))


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def problem_in(file: schema.Contents) -> KernelProblem | None:
    """None for any other kind of file."""
    name = file.shape.get("kernel")
    is_one = file.op == KernelProblem.op and not file.versions and isinstance(name, str)
    return KernelProblem(str(name)) if is_one else None


def winners_in(file: schema.Contents) -> list[Winner]:
    kinds = {each.name: str if each.type is str else dict for each in fields(Winner)}
    stored = file.document.get("winners")
    if not isinstance(stored, dict) or not all(
        isinstance(raw, dict) and all(isinstance(raw.get(name), kind) for name, kind in kinds.items())
        for raw in stored.values()
    ):
        raise InputError(f"{file.path} is damaged: its winners cannot be read.")
    return [Winner(**{name: raw[name] for name in kinds}) for raw in stored.values()]


@lru_cache(256)
def _by_place(path: Path, version: object, problem: KernelProblem, device_name: str) -> dict[str, list[Winner]]:
    """A file is read again only when its `version` changes, since a process asks at each new key."""
    file = schema.read(path)
    file.require_made_for(problem, device_name)
    found: dict[str, list[Winner]] = {}
    for winner in winners_in(file):
        found.setdefault(winner.place, []).append(winner)
    return found


def find(
    problem: KernelProblem, device_name: str, wanted: Winner, search_path: Sequence[Path]
) -> tuple[list[Winner], list[str]]:
    """Returns the winners for this key and source, of these folders in turn, and what is wrong with any file."""
    found, faults = [], []
    for folder in search_path:
        if os.path.lexists(path := folder / folders.file_name(problem, device_name)):
            status = path.stat() if os.path.exists(path) else path.lstat()
            version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
            try:
                alike = _by_place(path, version, problem, device_name).get(wanted.place, ())
                found += [each for each in alike if each.source == wanted.source]
            except InputError as error:
                faults.append(str(error))
    return found, faults


def write(folder: Path, problem: KernelProblem, device_name: str, winner: Winner, run: int) -> Path:
    """Drops the winners of the kernel's earlier code. If any is dropped or replaced, the file is first kept."""

    def stays(raw: Mapping[str, Any]) -> bool:
        """One function may stand under several tuners with unlike heuristics. Their winners have the same body."""
        other = Winner(**{each.name: raw[each.name] for each in fields(Winner)})
        return other.place != winner.place if other.source == winner.source else other.body == winner.body

    def change(document: dict[str, Any]) -> None:
        old = document.get("winners", {})
        staying = {name: raw for name, raw in old.items() if stays(raw)}
        if len(staying) < len(old):
            kept.keep([folder / folders.file_name(problem, device_name)], run)
        name = digest(winner.place, winner.source) if winner.place in staying else winner.place
        document["winners"] = {**staying, name: asdict(winner)}

    folder.mkdir(parents=True, exist_ok=True)
    return schema.rewrite(folder, problem, device_name, change, winners_in)[0]


def definition_of(function: ast.FunctionDef) -> str:
    """Its place in the file, its comments, its layout and its decorators do not count."""
    return digest([ast.unparse(part) for part in (function.args, *function.body)])


def _module_files(problem: KernelProblem) -> Iterator[Path]:
    parts = problem.kernel.split(".")
    if all(part.replace("-", "_").isidentifier() for part in parts):
        for count in range(len(parts) - 1, 0, -1):
            for root in ("", *sys.path):
                module = Path(root, *parts[:count])
                yield from (module.with_suffix(".py"), module / "__init__.py")


def definitions_today(problem: KernelProblem) -> set[str] | None:
    """Digests the functions of this name in the kernel's module, which is read and not run. None if it is not found."""
    name = problem.kernel.rpartition(".")[2]
    for path in _module_files(problem):
        with suppress(OSError, SyntaxError, ValueError):
            functions = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
            return {definition_of(each) for each in functions if each.name == name} or None
    return None
