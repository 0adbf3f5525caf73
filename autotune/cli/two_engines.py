"""Sets up the engine without us and the one with us, for `autotune bench` and `autotune profile`."""

import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune import machine
from autotune.cli.comparing import environment_of
from autotune.cli.options import Shared, Typed
from autotune.cli.saying import say
from autotune.cli.server_flags import plan_of
from autotune.comparing import advice, servers
from autotune.engines.engine import Engine
from autotune.engines.plugin import Switch
from autotune.errors import InputError, printable
from autotune.models.files import Model
from autotune.models.shorten import at_lasting_path, shortened
from autotune.planning.plan import ModelPlan
from autotune.store import choices

WITHOUT, WITH = "without us", "with us"


def checked_plan(engine: Engine, flags: Shared, given: Typed) -> tuple[ModelPlan, list[str]]:
    """Returns the plan and the engine's further flags, once it is known that the engine can start here."""
    try:
        further = shlex.split(given.get("engine_flags", ""))
    except ValueError as error:
        raise InputError(f"--engine-flags {printable(given['engine_flags'])} cannot be read: {error}.") from None
    plan = plan_of(flags, given)
    engine.version()
    if plan.server.device.is_interpreter:
        raise InputError(f"{engine.title} needs a GPU, and none is in use. Run this on the server's machine.")
    if busy := machine.why_busy(plan.server.device):
        say(f"warning: {busy}")
    return plan, further


def with_few_layers(model: Model, asked: int, folder: Path) -> tuple[Model, int]:
    model, layers = shortened(model, asked, folder)
    if layers != asked:
        say(f"The model gets {layers} layers" + (", to have one of each kind." if layers > asked else "."))
    return at_lasting_path(model), layers


def setups_of(engine: Engine, plan: ModelPlan, model: Model, flags: Shared, further: list[str]) -> list[servers.Setup]:
    """Ours starts first. What the first start compiles costs it memory, and that must not count for us."""
    reading, stand_in = plan.server.reading, None if model is plan.server.model else model.to_load
    words = engine.line_of(replace(plan.server, model=model)).command
    stored = []
    for target in () if reading else plan.compared:  # A user's own line gains only variables.
        with suppress(choices.NoChoiceError):
            stored.append(choices.find(target.problem, plan.server.device.name, engine.software(target.problem), None))
    better = [word for flag in advice.recommended(stored)[1] for word in flag.split()]
    ours = {**environment_of(plan, flags), engine.switch: os.environ[engine.switch] if Switch.of(engine) else "1"}
    # If the user has exported our folder already, the other engine must not read it.
    is_exported = engine.variable in ours and os.environ.get(engine.variable) == ours[engine.variable]
    theirs = {engine.switch: "0", **({engine.variable: os.devnull} if is_exported else {})}
    return [
        servers.Setup(WITH, [*words, *better, *further], ours, stand_in),
        servers.Setup(WITHOUT, [*words, *further], theirs, stand_in),
    ]
