"""`autotune compare`."""

import json
import sys
from typing import Any

from autotune.cli import lines, server_flags
from autotune.cli.options import Shared, Typed, command_with, engine_named
from autotune.errors import AutotuneError, InputError
from autotune.machine import why_busy
from autotune.registry import ENGINES

_SHARED = (
    "engine",
    "batch_sizes",
    "out",
    "device",
    "seed",
    "timeout",
    "all_backends",
    "dry_run",
    "device_name",
    "as_json",
)


def _run(shared: Shared, given: Typed) -> None:
    if engine_named(shared.engine) is None:
        raise InputError(
            f"A comparison is with an engine's back ends. Add a launch line, or --engine {' or '.join(ENGINES)}."
        )
    if shared.device_name is not None and not shared.dry_run:
        raise InputError("--device-name only plans: a choice is measured on the GPU that it names. Add --dry-run.")
    from autotune.cli.comparing import compare_model

    plan = server_flags.plan_of(shared, given)
    faults: list[str] = []
    if not plan.compared:
        raise InputError(f"{plan.server.model.name} has no layer to compare. {' '.join(map(str, plan.left_out))}")
    for layer in plan.left_out:
        print(f"Left out: {layer}", file=sys.stderr)
    answer: dict[str, Any] = {
        "problems": [],
        "left_out": [{"what": each.what, "why": each.why} for each in plan.left_out],
        **lines.account(plan.server.reading),
    }
    for target, buckets in plan.compared.items():
        problem = target.problem
        answer["problems"].append({"op": problem.op, **problem.described(), "buckets": list(buckets)})
        if shared.dry_run and not shared.as_json:
            print(f"Would compare {problem.in_words()}\nat {', '.join(map(str, buckets))} {problem.bucket_unit}")
    if not shared.dry_run:
        for busy in filter(None, map(why_busy, shared.planned_devices())):
            print(f"warning: {busy}", file=sys.stderr)
        answer.update(compare_model(plan, shared, faults))
    if shared.as_json:
        print(json.dumps(answer, indent=2))
    if faults:
        raise AutotuneError("\n".join(faults))


compare = command_with(server_flags.parameters(), lines.taking_a_line(_run), (*server_flags.SPLIT, *_SHARED))
compare.__doc__ = """Time an engine's back ends for a model's layers beside ours, and store the choice."""
