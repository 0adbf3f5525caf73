"""Sets up the two engines of `autotune bench`, and prints what they did."""

import json
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table

from autotune import machine
from autotune.cli.comparing import environment_of
from autotune.cli.display import print_table
from autotune.cli.options import Shared, Typed
from autotune.cli.server_flags import plan_of
from autotune.comparing import advice, loads, servers
from autotune.comparing.gains import gain_on
from autotune.comparing.room import two_fit_together
from autotune.engines.engine import Engine
from autotune.engines.plugin import Switch
from autotune.errors import AutotuneError, InputError, printable
from autotune.models.files import Model
from autotune.models.shorten import at_lasting_path, shortened
from autotune.planning.plan import ModelPlan
from autotune.store import choices

WITHOUT, WITH = "without us", "with us"
_ONE_MOE_LAYER = (
    "warning: With one MoE layer, a wrong kernel may pass the check of log-probabilities, and the room for the KV "
    "cache is not that of a deeper model. Give more --layers."
)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _setups(engine: Engine, plan: ModelPlan, model: Model, flags: Shared, further: list[str]) -> list[servers.Setup]:
    """Ours starts first. What the first start compiles costs it memory, and that must not count for us."""
    words = engine.serve_command(replace(plan.server, model=model))
    stored = []
    for target in plan.compared:
        with suppress(choices.NoChoiceError):
            stored.append(choices.find(target.problem, plan.server.device.name, engine.software(target.problem), None))
    better = [word for flag in advice.recommended(stored)[1] for word in flag.split()]
    ours = {**environment_of(plan, flags), engine.switch: os.environ[engine.switch] if Switch.of(engine) else "1"}
    # If the user has exported our folder already, the other engine must not read it.
    is_exported = engine.variable in ours and os.environ.get(engine.variable) == ours[engine.variable]
    theirs = {engine.switch: "0", **({engine.variable: os.devnull} if is_exported else {})}
    return [servers.Setup(WITH, [*words, *better, *further], ours), servers.Setup(WITHOUT, [*words, *further], theirs)]


def _print(answer: dict[str, Any]) -> None:
    table = Table("load", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in (f"tokens/s {WITHOUT}", WITH, "gain", f"first token ms {WITHOUT}", WITH, ""):
        table.add_column(heading, justify="right")
    for row in answer["loads"]:
        rates, firsts = (
            [f"{row[side][key]:,.{digits}f} ± {row[side][f'{key}_spread']:,.{digits}f}" for side in ("without", "with")]
            for key, digits in (("tokens_a_second", 0), ("first_token_ms", 1))
        )
        gain = f"{row['gain']:.2f}x ± {row['gain_uncertainty']:.2f}"
        table.add_row(row["load"], *rates, gain, *firsts, "slower" if row["is_slower"] else "")
    print(*answer["plugin"], sep="\n")
    print_table(table)
    if not answer["took_turns"]:
        print(
            "The engines did not fit the GPU together, so one ran after the other, and the ± leaves out any drift of "
            "the host between them. With fewer --layers they take turns."
        )
    room, check = answer["kv_cache_tokens"], answer["log_probabilities"]
    print(f"Gain over the engine as it comes: {answer['gain']:.2f}x (geometric mean).")
    share = room["with"] / room["without"]
    print(f"Room in the KV cache: {room['without']:,} tokens {WITHOUT}, {room['with']:,} {WITH} ({share:.2f}x).")
    print(
        f"The log-probabilities {'agree' if check['agree'] else 'DO NOT AGREE'}. They differ most for "
        f"{check['where']}: over {check['tokens']} tokens by {check['median']:.3f} at the median, and by "
        f"{check['largest']:.3f} at most. Without us, the engine's own differ by {check['own_median']:.3f} at the "
        "median when its batches change."
    )


def bench_model(engine: Engine, flags: Shared, given: Typed) -> None:
    try:
        further = shlex.split(given.get("engine_flags", ""))
    except ValueError as error:
        raise InputError(f"--engine-flags {printable(given['engine_flags'])} cannot be read: {error}.") from None
    plan = plan_of(flags, given)
    model, device = plan.server.model, plan.server.device
    engine.version()
    if device.is_interpreter:
        raise InputError(f"{engine.title} needs a GPU, and none is in use. Run this on the server's machine.")
    if busy := machine.why_busy(device):
        _say(f"warning: {busy}")
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        layers = given.get("layers")
        if layers is not None:
            model, layers = shortened(model, layers, Path(folder))
            model = at_lasting_path(model)
            if layers != given["layers"]:
                _say(
                    f"The model gets {layers} layers"
                    + (", to have one of each kind." if layers > given["layers"] else ".")
                )
            if len(model.moe_layers()) == 1:
                _say(_ONE_MOE_LAYER)
        fit_together = two_fit_together(replace(plan.server, model=model))
        setups = _setups(engine, plan, model, flags, further)
        chosen, found = servers.measure(engine, setups, layers is not None, fit_together, given["rounds"], _say)
    rows = [gain_on(load, found[WITHOUT].samples[load.name], found[WITH].samples[load.name]) for load in chosen]
    theirs = found[WITHOUT].answers
    check = loads.agreement(theirs, found[WITH].answers)
    own = loads.agreement({loads.ALONE: theirs[loads.BATCHED]}, theirs)
    answer = {
        "model": plan.server.model.name,
        "layers": layers,
        "device": device.name,
        "engine": f"{engine.name} {engine.version()}",
        "plugin": list(found[WITH].said),
        "took_turns": fit_together,
        "loads": rows,
        "gain": geometric_mean(row["gain"] for row in rows),
        "kv_cache_tokens": {"without": found[WITHOUT].room_tokens, "with": found[WITH].room_tokens},
        "log_probabilities": {"agree": check.holds, **asdict(check), "own_median": own.median},
    }
    if flags.as_json:
        print(json.dumps(answer, indent=2))
    else:
        _print(answer)
    if not check.holds:
        message = f"The two engines answer differently. Leave {engine.switch} off for this model, and report it."
        if not own.holds:
            message += " Without us it differs from itself too, so first try fewer --layers, or the real weights."
        raise AutotuneError(message)
