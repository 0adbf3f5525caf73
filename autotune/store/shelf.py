"""Where a run's winners go, and what is served there today."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.device import Device
from autotune.problem import Config, Problem
from autotune.store import places, schema
from autotune.store.catalogue import Catalogue


class Shelf:
    """Our own folders and files. An engine's target has a subclass. Making one reads and writes nothing."""

    def __init__(self, problem: Problem, device: Device, out: Path | None) -> None:
        self.problem, self.device, self.folder = problem, device, (out or places.home()).absolute()

    @property
    def path(self) -> Path:
        return self.folder / places.file_name(self.problem, self.device.name)

    @property
    def grid(self) -> set[int]:
        """The buckets that stand beside the tuned ones, and so bound the sizes that those serve."""
        return set(self.problem.buckets)

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys([self.folder, *places.folders()]))

    def incumbents(self, buckets: Sequence[int]) -> dict[int, Config]:
        catalogue = Catalogue(self.problem, self.device, self.folders)
        return {bucket: now.config for bucket in buckets if (now := catalogue.serve(bucket)).path}

    def write(self, entries: Mapping[int, schema.Entry]) -> Path | None:
        """Returns the place to which an unusable file was moved, if one was."""
        return schema.merge(self.folder, self.problem, self.device.name, entries)[1]

    def advice(self, buckets: Sequence[int], function: str) -> str:
        """How to use what was written for these buckets."""
        if self.folder not in places.folders():
            export = f"export AUTOTUNE_CONFIG_DIR={shlex.quote(str(self.folder))}"
            return f"To have autotune.{function}(...) run with it:\n  {export}"
        now = Catalogue(self.problem, self.device)
        if hiding := {now.serve(bucket).path for bucket in buckets} - {self.path}:
            return f"It is hidden by {hiding.pop()}. Remove that file, or unset AUTOTUNE_CONFIG_DIR."
        return f"autotune.{function}(...) now runs with it; restart programs that are already running."
