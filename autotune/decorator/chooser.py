"""Finds the config for a key that a kernel has not met in this process: in a file, or else by tuning."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
from filelock import FileLock

from autotune import machine
from autotune.compat.dynamo import hinted
from autotune.compat.kernels import innermost
from autotune.compat.tuner import has_own_hooks, is_verbose
from autotune.decorator import modes
from autotune.decorator.call import Call
from autotune.decorator.identity import code_of, spelled_config
from autotune.decorator.options import Options
from autotune.decorator.uses import UnstorableError, name_of
from autotune.errors import InputError, summary
from autotune.log import log
from autotune.store import folders, missing, winners
from autotune.store.schema import Provenance
from autotune.store.winners import Winner, digest, in_words
from autotune.version import __version__

if TYPE_CHECKING:
    from autotune.decorator.tuning import Result

TO_TUNE = "To tune: autotune run --tune -- YOUR COMMAND"
_unwritable: set[Path] = set()


class Found(NamedTuple):
    config: Any  # None if none was tuned for the call
    wanted: Winner | None  # the entry in which a new winner belongs, if it can have one
    time_us: Any = None


class Chooser:
    def __init__(self, tuner: Any, options: Options) -> None:
        self._tuner = tuner
        self._options = options
        self._chosen: dict[tuple[str, str, str], Any] = {}  # in this process, by device, place and source
        self._said: set[str] = set()

    @cached_property
    def _settings(self) -> str:
        options, listed = self._options, getattr(self._tuner, "listed", self._tuner.configs)
        configs = sorted(digest(spelled_config(each, is_strict=False)) for each in listed)
        check = sorted(options.ignore), options.tolerance, options.reference and code_of(options.reference)
        space = {name: list(values) for name, values in options.space.items()}
        hooks = sorted({code_of(each.pre_hook) for each in listed if each.pre_hook})
        return digest(configs, space, options.trials, check, *hooks)

    def warn(self, sentence: str) -> None:
        if sentence not in self._said:
            self._said.add(sentence)
            log.warning("autotune: %s %s", name_of(innermost(self._tuner).fn), sentence)

    def _stored(self, call: Call, wanted: Winner) -> list[Winner]:
        """Returns the winners that are stored for this entry. Another process may have added to the files."""
        search_path = dict.fromkeys(filter(None, (self._options.own_folder, *folders.search_path())))
        found, faults = winners.find(call.identity.problem, call.device.name, wanted, list(search_path))
        for fault in faults:
            self.warn(f"has a file that is not used: {fault}")
        if modes.mode() == "retune":  # Then only what another rank has just tuned counts.
            return [each for each in found if each.tuned_at_ns > modes.run_started()]
        return found

    def _wanted(self, call: Call, is_bucketed: bool) -> Winner | None:
        """Returns the entry that would serve this call, as yet without a config, or None if it cannot have one."""
        identity = call.identity
        if identity.unknown:
            self.warn(f"is not stored, because {identity.unknown}, and a change in that could not be seen.")
            return None
        rounded = self._options.bucket if is_bucketed else lambda name, value: value
        try:
            key = {**call.key(lambda name, value: rounded(name, hinted(value))), **identity.closure}
        except UnstorableError as error:
            self.warn(f"has a key that cannot be stored: {error}. So each process tunes it anew. Use numbers or text.")
            return None
        return Winner(key, {}, identity.definition, identity.source, self._settings, triton.__version__, {})

    def find(self, call: Call, is_sound: Callable[[Any], bool] = lambda config: True) -> Found:
        """Looks for the config that was tuned for this call.

        If a bucket's winner is pruned or not sound at this size, the size gets an entry of its own.
        """
        for is_bucketed in (True, False):
            if (wanted := self._wanted(call, is_bucketed)) is None:
                break
            known = self._stored(call, wanted)
            known += filter(None, [self._chosen.get((call.device.name, wanted.place, wanted.source))])
            if not known:
                break
            for winner in known:
                config = call.config_like(winner.config)
                if config is not None and config not in call.refused and is_sound(config):
                    missing.clear_key(call.identity.problem, call.device.name, winner)
                    return Found(config, wanted, winner.measured.get("time_us"))
        return Found(None, wanted)

    def note(self, call: Call, wanted: Winner | None) -> None:
        if wanted is not None:
            missing.note_key(call.identity.problem, call.device.name, wanted)

    def first(self, call: Call, wanted: Winner | None, why: str) -> Any:
        """Serves a call that may not be tuned. Another key's winner is no safer: it was checked for that key alone."""
        self.note(call, wanted)
        self.warn(f"met a key that is not tuned, and {why}; using its first config, unchecked. {TO_TUNE}")
        return next((each for each in call.configs if each not in call.refused), call.configs[0])

    @property
    def _folder(self) -> Path:
        return self._options.own_folder or folders.home()

    @contextmanager
    def alone(self, call: Call, wanted: Winner | None) -> Iterator[None]:
        """Of the processes that meet one key at once, such as a model's ranks, one tunes and the others wait for it."""
        with ExitStack() as stack:
            with suppress(OSError):
                if wanted is not None and not has_own_hooks(self._tuner):  # A hook may wait for those others.
                    (runs := folders.home() / "runs").mkdir(parents=True, exist_ok=True)
                    stack.enter_context(
                        FileLock(runs / f".{digest(wanted.place, wanted.source, call.device.name)}.lock")
                    )
            yield

    def matches_reference(self, call: Call, config: Any) -> bool:
        """A bucket's winner was checked at one size. With a reference, each further size costs only one launch."""
        if self._options.reference is None or not self._options.buckets:
            return True
        from autotune.decorator.tuning import Tuning

        return Tuning(call, self._options, self.warn).passes(config)

    def tune(self, call: Call, wanted: Winner | None) -> Result:
        from autotune.decorator.tuning import Tuning

        started = time.monotonic()
        result = Tuning(call, self._options, self.warn).run()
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
        problem = call.identity.problem
        path, place = None, self._folder
        try:
            if wanted is not None:
                winner = replace(wanted, config=spelled_config(result.config))
                self._chosen[call.device.name, wanted.place, wanted.source] = winner
                if result.winner is not None:
                    winner = replace(winner, measured=_measured(call, result, provenance))
                    path = winners.write(place, problem, call.device.name, winner, modes.run_started())
                    missing.clear_key(problem, call.device.name, winner)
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
        **{name: round(us, 2) if math.isfinite(us) else None for name, us in times.items()},
        "tried": len(result.contest.outcomes),
        "agreeing": len(result.contest.ran),
        **{name: getattr(provenance, name) for name in ("torch", "driver", "autotune", "date")},
        "at_ns": time.time_ns(),
        "body": call.identity.body,
    }
