"""Finds the config for a key that a kernel has not met in this process: in a file, or else by tuning."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import triton
from filelock import FileLock

from autotune import machine
from autotune.compat.dynamo import hinted
from autotune.compat.tuner import is_verbose
from autotune.decorator import modes
from autotune.decorator.call import Call
from autotune.decorator.identity import Identity, UnstorableError, code_of, spelled_config
from autotune.decorator.options import Options
from autotune.errors import InputError, summary
from autotune.log import log
from autotune.store import folders, missing, winners
from autotune.store.loader import distance
from autotune.store.schema import Provenance
from autotune.store.winners import Winner, digest, in_words
from autotune.version import __version__

if TYPE_CHECKING:
    from autotune.decorator.tuning import Result

TO_TUNE = "To tune: autotune run --tune -- YOUR COMMAND"
_unwritable: set[Path] = set()


class Chooser:
    def __init__(self, tuner: Any, options: Options) -> None:
        self._tuner, self._options = tuner, options
        self._chosen: dict[tuple[str, str], Any] = {}  # in this process, by device and place
        self._said: set[str] = set()

    @cached_property
    def _identity(self) -> Identity:
        return Identity.of(self._tuner)

    @cached_property
    def _settings(self) -> str:
        options, listed = self._options, getattr(self._tuner, "listed", self._tuner.configs)
        configs = sorted(digest(spelled_config(each, is_strict=False)) for each in listed)
        check = sorted(options.ignore), options.tolerance, options.reference and code_of(options.reference)
        return digest(configs, {name: list(values) for name, values in options.space.items()}, options.trials, check)

    def warn(self, sentence: str) -> None:
        if sentence not in self._said:
            self._said.add(sentence)
            log.warning("autotune: %s %s", self._identity.problem.kernel, sentence)

    def _stored(self, call: Call) -> list[Winner]:
        """Those of today's source. The files are read each time, since another process may have added to them."""
        search_path = dict.fromkeys(filter(None, (self._options.own_folder, *folders.search_path())))
        found, faults = winners.read_all(self._identity.problem, call.device.name, list(search_path))
        for fault in faults:
            self.warn(f"has a file that is not used: {fault}")
        return [each for each in found if each.source == self._identity.source]

    def _wanted(self, call: Call, is_bucketed: bool) -> Winner | None:
        """The entry that would serve this call, as yet without a config. None if it cannot have one."""
        rounded = self._options.bucket if is_bucketed else lambda name, value: value
        try:
            key = {**call.key(lambda name, value: rounded(name, hinted(value))), **self._identity.closure}
        except UnstorableError as error:
            self.warn(f"has a key that cannot be stored: {error}. So each process tunes it anew. Use numbers or text.")
            return None
        return Winner(key, {}, self._identity.definition, self._identity.source, self._settings, triton.__version__, {})

    def find(self, call: Call) -> tuple[Any, Winner | None]:
        """The config that was tuned for this call, if there is one, and the entry in which a new one belongs.

        If the kernel's pruning rules out a bucket's winner at this size, the size gets an entry of its own.
        """
        stored = [] if modes.mode() == "retune" else self._stored(call)
        for is_bucketed in (True, False):
            if (wanted := self._wanted(call, is_bucketed)) is None:
                break
            known = [each.config for each in stored if each.place == wanted.place]
            known += filter(None, [self._chosen.get((call.device.name, wanted.place))])
            if not known:
                break
            if config := next(filter(None, map(call.config_like, known)), None):
                return config, wanted
        return None, wanted

    def note(self, call: Call, wanted: Winner | None) -> None:
        if wanted is not None:
            missing.note_key(self._identity.problem, call.device.name, wanted)

    def nearest(self, call: Call, wanted: Winner | None, why: str) -> Any:
        """For a call that may not be tuned: the winner of the most alike key, or else the first config."""
        near = sorted(self._stored(call), key=lambda each: distance(each.key, wanted.key)) if wanted else []
        config = next(filter(None, (call.config_like(each.config) for each in near)), None)
        self.note(call, wanted)
        served = "the nearest stored config" if config else "its first config, unchecked"
        self.warn(f"met a key that is not tuned, and {why}; using {served}. {TO_TUNE}")
        return config or call.configs[0]

    @property
    def _folder(self) -> Path:
        return self._options.own_folder or folders.home()

    @contextmanager
    def alone(self, call: Call, wanted: Winner | None) -> Iterator[None]:
        """Of the processes that meet one key at once, such as a model's ranks, one tunes and the others wait for it."""
        with ExitStack() as stack:
            with suppress(OSError):
                if wanted is not None:
                    (runs := folders.home() / "runs").mkdir(parents=True, exist_ok=True)
                    stack.enter_context(
                        FileLock(runs / f".{digest(wanted.place, wanted.source, call.device.name)}.lock")
                    )
            yield

    def tune(self, call: Call, wanted: Winner | None) -> Result:
        from autotune.decorator.tuning import Tuning

        started = time.monotonic()
        result = Tuning(call, self._identity, self._options, self.warn).run()
        key = wanted.key if wanted else call.key(self._options.bucket, is_strict=False)
        path = self._keep(call, wanted, key, result)
        if is_verbose() or modes.mode() in ("tune", "retune"):
            chosen = in_words(spelled_config(result.config, is_strict=False))
            took = f"{len(result.times_ms)} configs in {time.monotonic() - started:.1f} s"
            self.warn(f"({in_words(key)}): {chosen}, of {took}." + (f" Stored in {path}" if path else ""))
        return result

    def _keep(self, call: Call, wanted: Winner | None, key: Any, result: Result) -> Path | None:
        from autotune.decorator.trials import write_trials

        versions = triton.__version__, str(torch.__version__), machine.driver_version(call.device)
        provenance = Provenance(*versions, autotune=__version__, date=date.today().isoformat())
        problem, path, place = self._identity.problem, None, self._folder
        try:
            if wanted is not None:
                self._chosen[call.device.name, wanted.place] = config = spelled_config(result.config)
                if result.winner is not None:
                    winner = replace(wanted, config=config, measured=_measured(call, result, provenance))
                    path = winners.write(place, problem, call.device.name, winner)
            if result.contest is not None and result.contest.outcomes:
                place = folders.home()
                write_trials(problem, key, call.device, provenance, result.contest, result.winner)
        except UnstorableError as error:
            self.warn(f"has a config that cannot be stored: {error}. So each process tunes it anew.")
        except (OSError, InputError) as error:
            if place not in _unwritable:
                _unwritable.add(place)
                lost = "its trials are" if path else "it is"
                self.warn(
                    f"was tuned, but {lost} not stored: {place} cannot be written to ({summary(error)}). "
                    "Set AUTOTUNE_HOME to a folder that can."
                )
        return path


def _measured(call: Call, result: Result, provenance: Provenance) -> dict[str, Any]:
    assert result.contest is not None and result.winner is not None
    (timing,), first_ms = result.winner.timings.values(), result.times_ms.get(call.configs[0], math.inf)
    times = {"time_us": timing.time_us, "first_config_us": 1e3 * first_ms}
    return {
        **{name: round(time, 2) if math.isfinite(time) else None for name, time in times.items()},
        "tried": len(result.contest.outcomes),
        "agreeing": len(result.contest.ran),
        **{name: getattr(provenance, name) for name in ("torch", "driver", "autotune", "date")},
    }
