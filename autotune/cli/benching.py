"""Runs `autotune bench`, and prints what its two engines did."""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Table

from autotune.cli.display import print_table
from autotune.cli.options import Shared, Typed
from autotune.cli.saying import say
from autotune.cli.two_engines import WITH, WITHOUT, checked_plan, setups_of, with_few_layers
from autotune.comparing import loads, servers
from autotune.comparing.gains import gain_on
from autotune.comparing.room import two_fit_together
from autotune.engines.engine import Engine
from autotune.errors import AutotuneError

_ONE_MOE_LAYER = (
    "warning: With one MoE layer, a wrong kernel may pass the check of log-probabilities, and the room for the KV "
    "cache is not that of a deeper model. Give more --layers."
)


def _latencies(rows: list[dict[str, Any]]) -> Table:
    table = Table("load", "ms until", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in (f"median {WITHOUT}", WITH, f"99th percentile {WITHOUT}", WITH):
        table.add_column(heading, justify="right")
    for row in rows:
        for key, words in (("first_token", "the first token"), ("next_token", "the next"), ("request", "the last")):
            sides = [row[side]["latency_ms"][key] for side in ("without", "with")]
            if all(sides):
                cells = (f"{side[name]:,.2f}" for name in ("median", "p99") for side in sides)
                table.add_row(row["load"] * (key == "first_token"), words, *cells)
    return table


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
    print_table(_latencies(answer["loads"]))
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
    asked = [loads.parse_load(text) for text in dict.fromkeys(given.get("load", ()))]
    plan, further = checked_plan(engine, flags, given)
    model, device = plan.server.model, plan.server.device
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        layers = given.get("layers")
        if layers is not None:
            model, layers = with_few_layers(model, layers, Path(folder))
            if len(model.moe_layers()) == 1:
                say(_ONE_MOE_LAYER)
        fit_together = two_fit_together(replace(plan.server, model=model))
        setups = setups_of(engine, plan, model, flags, further)
        chosen, found = servers.measure(engine, setups, asked, fit_together, given["rounds"], say)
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
    if slower := [row["load"] for row in rows if row["is_slower"]]:
        raise AutotuneError(
            f"With us the engine is slower on: {', '.join(slower)}. Leave {engine.switch} off for those."
        )
