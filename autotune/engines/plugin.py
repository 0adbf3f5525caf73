"""Starts our plugin inside an engine: reads its switch, and installs each hook that it can."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

from autotune import device as devices
from autotune.engines import status
from autotune.engines.choosing import Choice
from autotune.engines.engine import Engine
from autotune.engines.fallback import reason_of
from autotune.engines.integration import Hook
from autotune.engines.interfaces import first_changed
from autotune.engines.status import ON
from autotune.errors import AutotuneError, InputError, printable
from autotune.log import log
from autotune.problem import Problem

_OFF = ("", "0", "false", "off", "no")
_choice = cache(Choice)  # A model's layers of one shape share it.
_installed: set[Hook] = set()


@dataclass(frozen=True)
class Switch:
    """What the plugin's variable asks for."""

    is_measured: bool = False  # Ours runs where a comparison says that it wins.
    forced: frozenset[str] = frozenset()  # the operations that are ours everywhere

    @classmethod
    def of(cls, engine: Engine) -> Switch | None:
        """Reads the engine's variable, and returns None if the plugin is off."""
        text = os.environ.get(engine.switch, "")
        words = {word for word in text.lower().replace(",", " ").split() if word not in _OFF}
        ops = [op for integration in engine.integrations for op in integration.ops]
        if words - {*ON, "all", *ops}:
            known = ", ".join(ops)
            raise InputError(f"{engine.switch} is {printable(text, 60)!r}, and must be 1, all, or a list of: {known}")
        forced = frozenset(ops if "all" in words else words.difference(ON))
        return cls(not words.isdisjoint(ON), forced) if words else None

    def covers(self, op: str) -> bool:
        return self.is_measured or op in self.forced


@dataclass(frozen=True)
class Plugin:
    """What a hook is given when it is installed."""

    engine: Engine
    switch: Switch
    # In a comparison there is no request to keep waiting, so nothing is compiled ahead, and faults are not hidden.
    is_serving: bool = True

    def choice(self, problem: Problem, default: str, is_forced: bool = False) -> Choice:
        """Returns which steps of this problem are ours, where `default` is the engine's own back end for it."""
        return _choice(self.engine, problem, devices.select(), default, is_forced or problem.op in self.switch.forced)

    def own_choice(self, problem: Problem) -> Choice:
        """Returns a silent choice that gives ours every step, and that no other layer shares."""
        choice = Choice(self.engine, problem, devices.select(), "", is_forced=True)
        choice.keep_quiet()
        return choice

    def hooks(self) -> list[Hook]:
        """Returns the hooks of the operations that the switch covers."""
        covered = (each for each in self.engine.integrations if any(map(self.switch.covers, each.ops)))
        return [*(hook for integration in covered for hook in integration.hooks), *self.engine.common_hooks]

    def install(self, hook: Hook) -> str | None:
        """Installs the hook, unless this process has it already. Returns why it could not."""
        if hook in _installed:
            return None
        if changed := first_changed(hook.needs):
            return changed
        try:
            import_module(hook.module).install(self)
        except Exception as error:
            return reason_of(error)
        _installed.add(hook)
        return None


def obstacle_of(engine: Engine) -> str | None:
    """Says why the whole plugin must stay out of this process."""
    try:
        engine.require_supported()
        return engine.plugin_obstacle()
    except Exception as error:
        return reason_of(error)


def _keeps(engine: Engine, what: str, reason: object) -> None:
    status.faults.append(f"{engine.title} keeps {what}, because {reason}.")
    log.warning("autotune: %s", status.faults[-1])


def _require_no_gaps() -> None:
    try:
        status.require_no_gaps()
    except AutotuneError as error:
        raise SystemExit(str(error)) from None  # An engine may go on after any other error of a plugin's.


def _install(plugin: Plugin, hooks: Sequence[Hook]) -> None:
    for hook in hooks:
        if reason := plugin.install(hook):
            _keeps(plugin.engine, hook.what, reason)
    _require_no_gaps()


def start_plugin(engine: Engine, before_layers: Callable[[Callable[[], None]], None] = lambda now: now()) -> None:
    """An engine's entry point calls this. Whatever stops a hook, a server that is not strict goes on after one line.

    `before_layers` is given a function, which it must have called before this process builds any layer.
    """
    try:
        switch = Switch.of(engine)
    except InputError as error:
        switch = None
        _keeps(engine, "its own kernels", error)
    if switch is not None:
        log.parent = logging.getLogger(engine.name)  # Our lines then have its format, and go where its own do.
        plugin = Plugin(engine, switch)
        if obstacle := obstacle_of(engine):
            _keeps(engine, "its own kernels", obstacle)
        else:
            _install(plugin, [hook for hook in plugin.hooks() if not hook.is_for_layers])
            before_layers(partial(_install, plugin, [hook for hook in plugin.hooks() if hook.is_for_layers]))
    _require_no_gaps()
