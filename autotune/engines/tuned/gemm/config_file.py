"""A dense kernel's file. No variable names a folder for it, so it counts only inside the engine's package."""

import filecmp
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path

from autotune.engines.tuned.config_file import EngineConfigFile
from autotune.engines.tuned.gemm.problem import GemmProblem


class DenseFile(EngineConfigFile):
    problem: GemmProblem

    @property
    def environment(self) -> dict[str, str]:
        return {}

    def unread(self) -> str | None:
        """This must not import the engine."""
        package = find_spec(self._engine.name)
        within = f"{self._engine.name}/{self.problem.own_folder}"
        installed = package and package.origin and Path(package.origin).parents[1] / within / self.path.name
        if installed and installed.is_file() and filecmp.cmp(installed, self.path, shallow=False):
            return None
        return f"it is copied to {installed.parent if installed else within}"

    def _pointed_here(self) -> AbstractContextManager[object]:
        return self.problem.adapter().reading(self.folder)

    def _copy_what_the_export_would_hide(self) -> None:
        """Nothing is exported."""

    def advice(self, buckets: Sequence[int], function: str) -> str:
        title, own = self._engine.title, self.problem.adapter().folder
        if own == self.folder.resolve():
            return f"{title}'s own loader was asked, and got this file. Restart servers that are already running."
        return (
            f"{title}'s own loader was asked, and got this file. It looks only in its own package, so install it "
            f"there, and again after each upgrade:\n  {shlex.join(['cp', str(self.path), f'{own}/'])}"
        )
