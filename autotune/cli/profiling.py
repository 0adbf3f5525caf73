"""Runs `autotune profile`, stores what it found, and prints it."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from autotune.cli.display import print_table
from autotune.cli.options import Shared, Typed
from autotune.cli.saying import say
from autotune.cli.two_engines import WITH, WITHOUT, checked_plan, setups_of, with_few_layers
from autotune.comparing import profiling, room
from autotune.engines.engine import Engine
from autotune.errors import InputError
from autotune.moe.problem import MoEProblem
from autotune.parts import PARTS
from autotune.store import profiles
from autotune.store.files import why_unwritable

_SIDES = {"without": WITHOUT, "with": WITH}
_MOST_SHARE = 0.42  # of the memory, for the weights of an engine with a small cache


def _table(load: dict[str, Any], profile: dict[str, Any]) -> Table:
    table = Table(load["load"], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in (f"us {WITHOUT}", "launches", f"us {WITH}", "launches", "gain", "roofline us"):
        table.add_column(heading, justify="right")
    sides = [load[side] for side in _SIDES]

    def add(name: str, times: list[float], launches: list[Any], roofline: float | None = None) -> None:
        cells = [text for us, count in zip(times, launches, strict=True) for text in (f"{us:,.1f}", str(count))]
        gain = f"{times[0] / times[1]:.2f}x" if all(times) else ""
        table.add_row(name, *cells, gain, "" if roofline is None else f"{roofline:,.1f}")

    for part in PARTS:
        if any(launches := [side["launches"].get(part, 0) for side in sides]):
            add(part, [side["parts_us"].get(part, 0) for side in sides], launches, load["roofline_us"].get(part))
    table.add_section()
    launches = [sum(side["launches"].values()) for side in sides]
    add("the step", [side["gpu_us"] for side in sides], launches, sum(load["roofline_us"].values()))
    add("a layer", [side["layers_us"] / profile["layers"] for side in sides], ["", ""])
    add(f"the step at {profile['full_layers']} layers", [side["full_depth_us"] for side in sides], ["", ""])
    return table


def _print(profile: dict[str, Any]) -> None:
    print(*profile["plugin"], sep="\n")
    for load in profile["loads"]:
        print_table(_table(load, profile))
        for side, name in _SIDES.items():
            if load[side]["is_host_bound"]:
                print(
                    f"At full depth the host would set the pace {name}: it takes {load[side]['host_us']:,} us a step."
                )
    print(f"Each decoding request has {profile['loads'][0]['keys']:,} keys. Full depth is worked out, and was not run.")


def profile_model(engine: Engine, flags: Shared, given: Typed) -> None:
    plan, further = checked_plan(engine, flags, given)
    if cause := why_unwritable(profiles.folder()):
        raise InputError(f"Cannot write to {profiles.folder()}: {cause}. Set AUTOTUNE_HOME to another folder.")
    whole = plan.server.model
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        model, layers = with_few_layers(whole, given["layers"], Path(folder))
        if not room.two_fit_together(replace(plan.server, model=model), _MOST_SHARE):
            raise InputError(f"Two engines of {layers} layers do not fit the GPU side by side. Give fewer --layers.")
        ours, theirs = setups_of(engine, plan, model, flags, further)
        experts = [target.problem for target in plan.ours if isinstance(target.problem, MoEProblem)][:1]
        setups = {"without": theirs, "with": ours}
        loads, said = profiling.profile(engine, setups, experts * len(model.moe_layers()), whole.layers / layers, say)
    profile = {
        "model": whole.name,
        "layers": layers,
        "full_layers": whole.layers,
        "device": plan.server.device.name,
        "engine": f"{engine.name} {engine.version()}",
        "plugin": said,
        "loads": loads,
    }
    path = profiles.write(profile)
    if flags.as_json:
        print(json.dumps({**profile, "path": str(path)}, indent=2))
    else:
        _print(profile)
        print(f"Profile: {path}\n`autotune report` draws it.")
