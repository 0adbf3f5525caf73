"""Writes winners where an engine reads them, so that nothing else that it serves changes."""

import json
import logging
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import cast
from unittest import mock

from filelock import FileLock

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.tuned.entries import EntryConfig
from autotune.engines.tuned.problem import TunedProblem
from autotune.errors import AutotuneError, InputError, UnsupportedError
from autotune.problem import Config
from autotune.store import folders, kept, schema
from autotune.store.config_file import ConfigFile
from autotune.store.files import replacing
from autotune.store.listing import problem_of


def records_of(path: Path, kind: type[TunedProblem]) -> dict[TunedProblem, schema.Contents]:
    """Returns the times of each problem that was tuned into an engine's file. Its name tells only some of the sizes."""
    found = {}
    for record in path.parent.glob(f"{kind.op},*engine={kind.host.name}*.json"):
        with suppress(InputError):
            file = schema.read(record)
            problem = cast(TunedProblem, problem_of(file, kind))
            if problem.file_paths(file.device)[0].name == path.name:
                found[problem] = file
    return found


def other_versions(record: schema.Contents, engine: Engine) -> set[str]:
    """Returns the versions of the engine, besides the installed one, with which a record's entries were tuned."""
    made_with = {str(entry.provenance.engine).partition(",")[0] for entry in record.entries.values()}
    return made_with - {f"{engine.name} {engine.version()}"}


class EngineConfigFile(ConfigFile):
    """Beside the engine's file lies one in our format, with the times and their provenance."""

    problem: TunedProblem

    def __init__(self, problem: TunedProblem, device: Device, out: Path | None) -> None:
        super().__init__(problem, device, out or folders.home() / problem.host.name)
        self._engine = problem.host
        self.paths = [self.folder / path for path in problem.file_paths(device.name)]

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def grid(self) -> set[int]:
        return set(self.problem.grid)

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which the engine finds this file."""
        return {self._engine.variable: str(self.folder)}

    def unread(self) -> str | None:
        """Says what must hold before the engine reads this file, unless it does."""
        if (named := os.environ.get(self._engine.variable)) and Path(named).absolute() == self.folder:
            return None
        return f"{self._engine.variable} is {self.folder}"

    def require_own(self) -> None:
        for problem, file in records_of(self.path, type(self.problem)).items():
            if problem != self.problem and self.path.exists():
                raise UnsupportedError(
                    f"{self._engine.title}'s file {self.path.name}",
                    f"it was tuned for {problem.in_words()}, which this could make slower. Give this model a folder of "
                    f"its own with --out. If the other is no longer served, delete {file.path}",
                )

    def _pointed_here(self) -> AbstractContextManager[object]:
        return mock.patch.dict(os.environ, self.environment)

    @contextmanager
    def _loader(self, pointed_here: bool) -> Iterator[None]:
        """Empties the cache of the engine's loader, and silences its warning of a missing file."""
        adapter = self.problem.adapter()
        silenced = logging.root.manager.disable
        logging.disable(logging.WARNING)
        adapter.forget_files()
        try:
            with self._pointed_here() if pointed_here else nullcontext():
                yield
        finally:
            adapter.forget_files()
            logging.disable(silenced)

    def _served(self, buckets: Sequence[int], pointed_here: bool) -> dict[int, Config]:
        """Returns what the engine serves at these buckets, and at those of the file that it reads."""
        with self._loader(pointed_here):
            try:
                return self.problem.adapter().served_configs(self.problem, buckets)
            except (ValueError, OSError, KeyError, AttributeError, TypeError) as error:
                variables = [name for name in self.environment if name in os.environ and not pointed_here]
                where = self.folder if pointed_here else next(map(os.getenv, variables), "its own folder")
                raise InputError(
                    f"{self._engine.title} cannot load {self.path.name} from {where} ({error}). "
                    f"Mend or move that file{''.join(f', or unset {name}' for name in variables)}."
                ) from None

    def incumbents(self, buckets: Sequence[int]) -> dict[int, Config]:
        served = self._served(buckets, self.path.exists())  # an earlier run's file counts, exported or not
        return {bucket: served[bucket] for bucket in buckets}

    def _copy_what_the_export_would_hide(self) -> None:
        """The variable names one folder. In SGLang it also hides the files that the engine ships."""
        named = os.environ.get(self._engine.variable)
        source = Path(named) if named else self.problem.adapter().HIDDEN_BY_EXPORT
        if source is None or source.resolve() == self.folder.resolve():
            return
        for path in source.glob(self.problem.adapter().FILES):
            copy = self.folder / path.relative_to(source)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with replacing(copy) as draft:
                    shutil.copyfile(path, draft)

    def write(self, entries: Mapping[int, schema.Entry]) -> Path | None:
        with FileLock(self.folder / ".export.lock"):
            configs = self._served(sorted(self.grid), self.path.exists())
            for bucket in [at for at, config in configs.items() if self.problem.obstacle(config, self.device)]:
                configs[bucket] = self.problem.default_config(bucket, self.device)  # some shipped ones are wrong
            configs.update({bucket: self.problem.parse_config(entry.config) for bucket, entry in entries.items()})
            self._copy_what_the_export_would_hide()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            kept.keep([*self.paths, self.record])
            for at, path in enumerate(self.paths):
                table = {str(bucket): cast(EntryConfig, configs[bucket]).to_entries()[at] for bucket in sorted(configs)}
                with replacing(path) as draft:
                    draft.write_text(json.dumps(table, indent=4) + "\n", encoding="utf-8")
            set_aside = schema.merge(self.path.parent, self.problem, self.device.name, entries, is_kept=True)[1]
            if self._served(list(configs), True) != configs:
                raise AutotuneError(
                    f"{self.path} was written, but {self._engine.title} {self._engine.version()}'s loader does not "
                    "serve it. Check that batch-invariant mode is off; else this version names its files otherwise."
                )
        return set_aside

    def advice(self, buckets: Sequence[int], function: str) -> str:
        export = f"export {self._engine.variable}={shlex.quote(str(self.folder))}"
        return f"{self._engine.title}'s own loader was asked, and got this file. To use it:\n  {export}"
