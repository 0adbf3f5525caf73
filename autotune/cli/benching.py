"""Sets up the two engines of `autotune bench`, and prints what they did."""

from __future__ import annotations

import json
import math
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

from autotune import device as devices
from autotune import machine
from autotune.cli.comparing import environment_of
from autotune.cli.display import print_table
from autotune.cli.model_plan import ModelPlan, plan_model
from autotune.cli.options import Shared
from autotune.comparing import advice, loads, servers
from autotune.engines.choosing import Switch
from autotune.engines.engine import Engine
from autotune.errors import AutotuneError, InputError, printable
from autotune.measure.timer import summarise
from autotune.models.files import LAYER_COUNTS, Model, size
from autotune.models.shorten import at_lasting_path, shortened
from autotune.models.split import Sizes
from autotune.moe.model import expert_bytes
from autotune.store import choices

WITHOUT, WITH = "without us", "with us"
_ALLOWED = 0.02  # slower; the measured spread or the gain's uncertainty, whichever is less, counts if it is larger
_MOST_SHARED = 0.3  # of a GPU's memory for one engine's weights, if two are to run on it
_ONE_MOE_LAYER = (
    "warning: With one MoE layer, a wrong kernel may pass the check of log-probabilities, and the room for the KV "
    "cache is not that of a deeper model. Give more --layers."
)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _least_bytes(model: Model) -> float:
    """Of the weights: the experts, the embedding, and a byte for each weight that any layer has at least."""
    hidden, layers, words = (size(model.text, names) or 0 for names in (["hidden_size"], LAYER_COUNTS, ["vocab_size"]))
    return expert_bytes(model) + 2 * words * hidden + 8 * hidden * hidden * layers


def _share_of_memory(plan: ModelPlan, model: Model) -> float:
    """What the weights take of each GPU. Raises if there are too few."""
    split, device = plan.server.split, plan.server.device
    count = len(devices.select_kinds("all")[0])
    if split.gpus > count:
        raise InputError(
            f"This split needs {split.gpus} GPUs, and there are {count}. Drop it and give --layers 4, to time a few "
            "whole layers; `autotune compare` times one GPU's share."
        )
    needed, free = _least_bytes(model), machine.free_bytes(device)
    if free is not None and needed > 0.9 * free * split.gpus:
        raise InputError(
            f"The weights take at least {needed / 1e9:.0f} GB, so they need {math.ceil(needed / (0.9 * free))} GPUs "
            f"or more with {free / 1e9:.0f} GB free, and {split.gpus} would be used. Raise --tp, or give few --layers."
        )
    return 0.0 if free is None else needed / split.gpus / free


def _setups(engine: Engine, plan: ModelPlan, model: Model, flags: Shared, further: list[str]) -> list[servers.Setup]:
    """Ours starts first. What the first start compiles costs it memory, and that must not count for us."""
    words, stored = engine.serve_command(replace(plan.server, model=model)), []
    for target in plan.compared:
        with suppress(choices.NoChoiceError):
            stored.append(choices.find(target.problem, plan.server.device.name, engine.software(target.problem), None))
    better = [word for flag in advice.recommended(stored)[1] for word in flag.split()]
    ours = {**environment_of(plan, flags), engine.switch: os.environ[engine.switch] if Switch.of(engine) else "1"}
    # If the user has exported our folder already, the other engine must not read it.
    is_exported = engine.variable in ours and os.environ.get(engine.variable) == ours[engine.variable]
    theirs = {engine.switch: "0", **({engine.variable: os.devnull} if is_exported else {})}
    return [servers.Setup(WITH, [*words, *better, *further], ours), servers.Setup(WITHOUT, [*words, *further], theirs)]


def _row(load: loads.Load, found: dict[str, servers.Measured]) -> dict[str, Any]:
    row: dict[str, Any] = {"load": load.name}
    spreads, errors = [], []
    for side, name in (("without", WITHOUT), ("with", WITH)):
        samples = found[name].samples[load.name]
        rate = summarise([load.tokens / seconds for seconds, _ in samples])
        first = summarise([1e3 * first_s for _, first_s in samples])
        row[side] = {
            "tokens_a_second": rate.time_us,
            "tokens_a_second_spread": rate.spread_us,
            "first_token_ms": first.time_us,
            "first_token_ms_spread": first.spread_us,
            "seconds": [round(seconds, 5) for seconds, _ in samples],
        }
        spreads.append(rate.spread_us / rate.time_us)
        errors.append(servers.relative_error([seconds for seconds, _ in samples]))
    gain = row["with"]["tokens_a_second"] / row["without"]["tokens_a_second"]
    uncertainty = gain * math.hypot(*errors)
    is_slower = gain < 1 - max(_ALLOWED, min(sum(spreads), uncertainty))
    return {**row, "gain": gain, "gain_uncertainty": uncertainty, "is_slower": is_slower}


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


def bench_model(engine: Engine, flags: Shared, given: Sizes) -> None:
    try:
        further = shlex.split(given.get("engine_flags", ""))
    except ValueError as error:
        raise InputError(f"--engine-flags {printable(given['engine_flags'])} cannot be read: {error}.") from None
    plan = plan_model(flags, given)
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
        fit_together = _share_of_memory(plan, model) < _MOST_SHARED
        setups = _setups(engine, plan, model, flags, further)
        chosen, found = servers.measure(engine, setups, layers is not None, fit_together, given["rounds"], _say)
    rows = [_row(load, found) for load in chosen]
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
