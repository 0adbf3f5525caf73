"""Where a run's winners go, and what is served there today."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.device import Device
from autotune.errors import InputError
from autotune.problem import Config, Problem
from autotune.store import folders, schema
from autotune.store.loader import Loader


class ConfigFile:
    """One of our own files. An engine's back end has a subclass. Making one reads and writes nothing."""

    def __init__(self, problem: Problem, device: Device, out: Path | None) -> None:
        self.problem, self.device, self.folder = problem, device, (out or folders.home()).absolute()

    @property
    def path(self) -> Path:
        return self.folder / folders.file_name(self.problem, self.device.name)

    @property
    def record(self) -> Path:
        """The file in our own format. Beside an engine's file, it holds the times."""
        return self.path.with_name(folders.file_name(self.problem, self.device.name))

    def workloads(self) -> dict[int, str]:
        """Returns what each stored bucket was timed on."""
        try:
            entries = schema.read(self.record).entries
        except InputError:
            return {}
        return {bucket: str(each.provenance.workload) for bucket, each in entries.items() if each.provenance.workload}

    def require_own(self) -> None:
        """Raises if writing the file would harm what was tuned for another problem."""

    @property
    def grid(self) -> set[int]:
        """The buckets that stand beside the tuned ones, and so bound the sizes that those serve."""
        return set(self.problem.buckets)

    @property
    def search_path(self) -> list[Path]:
        return list(dict.fromkeys([self.folder, *folders.search_path()]))

    def incumbents(self, buckets: Sequence[int]) -> dict[int, Config]:
        loader = Loader(self.problem, self.device, self.search_path)
        return {bucket: now.config for bucket in buckets if (now := loader.serve(bucket)).path}

    def kind_incumbents(self, buckets: Sequence[int]) -> dict[int, Mapping[str, Config]]:
        """By bucket: the configs of the kinds of batch that have their own."""
        if not self.problem.told_kinds:
            return {}
        loader = Loader(self.problem, self.device, self.search_path, quiet=True)
        return {bucket: loader.serve(bucket).kinds for bucket in buckets}

    def write(self, entries: Mapping[int, schema.Entry]) -> Path | None:
        """Returns the place to which an unusable file was moved, if one was."""
        return schema.merge(self.folder, self.problem, self.device.name, entries)[1]

    def advice(self, buckets: Sequence[int], function: str) -> str:
        """How to use what was written for these buckets."""
        if variables := folders.variables_for(self.folder):
            exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
            return f"To have autotune.{function}(...) run with it:\n  export {exports}"
        now = Loader(self.problem, self.device)
        if hiding := {now.serve(bucket).path for bucket in buckets} - {self.path}:
            return f"It is hidden by {hiding.pop()}. Remove that file, or unset AUTOTUNE_CONFIG_DIR."
        return f"autotune.{function}(...) now runs with it; restart programs that are already running."
