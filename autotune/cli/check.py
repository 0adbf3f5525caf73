"""`autotune check`."""

import json

from autotune.cli import lines, server_flags
from autotune.cli.options import Shared, Typed, command_with
from autotune.errors import AutotuneError


def _run(shared: Shared, given: Typed) -> None:
    from autotune.audit.serving import layers_of
    from autotune.engines.plugin import Switch

    engine, plan = server_flags.engine_and_plan("check", shared, given)
    server = plan.server
    software = f"{engine.title} {engine.version()}"
    command = "autotune model -- LAUNCH LINE" if server.reading else f"autotune model MODEL --engine {engine.name}"
    rows, is_on = layers_of(engine, plan, command), Switch.of(engine) is not None
    gaps = [row for row in rows if row["state"] == "uncompared"]
    if shared.as_json:
        left_out = [{"what": each.what, "why": each.why} for each in plan.left_out]
        answer = {"device": server.device.name, "engine": software, "is_on": is_on, "layers": rows}
        print(json.dumps({**answer, "left_out": left_out, **lines.account(server.reading)}, indent=2))
    else:
        print(f"{server.model.name} in {software} on {server.device.name}:")
        for row in rows:
            gain = f"{row['gain']:.2f}x" if row["gain"] and row["state"] != "uncompared" else "GAP"
            print(f"{gain:>7}  {row['account']}")
        for layer in plan.left_out:
            print(f"Left out: {layer}")
        if not is_on:
            print(f"The plugin is off. These choices hold once the server has {engine.switch}=1.")
    if gaps:
        hint = " No GPU is in use here, so name the server's with --device-name." * server.device.is_interpreter
        raise AutotuneError(
            f"{len(gaps)} of {len(rows)} shapes lack a current choice. On the GPU, run: {command}{hint and '.'}{hint}"
        )


check = command_with(server_flags.parameters(), lines.taking_a_line(_run), server_flags.FOR_STORED_CHOICES)
check.__doc__ = """Say what will serve each layer, and exit with 1 if a choice is missing or stale. It needs no GPU."""
