"""What every tuning command does once it has its target."""

import json
import sys
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

from autotune import device as devices
from autotune.cli import display
from autotune.cli.options import Shared
from autotune.cli.saying import say
from autotune.device import Device
from autotune.errors import AutotuneError, InputError, MachineError, UnsupportedError
from autotune.parsing import parse_seconds
from autotune.registry import OPERATIONS
from autotune.search.plan import Plan, make_plan
from autotune.search.run import TuneResult
from autotune.search.samplers import sampler_name
from autotune.search.tune import tune
from autotune.store import folders, schema
from autotune.store.loader import Loader
from autotune.target import Target
from autotune.workers.finding import worker_groups
from autotune.workers.group import WorkerGroup

_LARGEST_INTERPRETED = 256


def _planned(plan: Plan) -> dict[str, Any]:
    problem = plan.target.problem
    where = {"file": plan.path.name, "path": str(plan.path), "device": plan.device.name}
    return {"op": problem.op, **where, **problem.described(), "buckets": list(plan.buckets)}


def _measured(result: TuneResult) -> dict[str, Any]:
    winners = [
        {
            "bucket": winner.bucket,
            "config": winner.config.to_dict(),
            "source": winner.source,
            "time_us": winner.timing.time_us,
            "spread_us": winner.timing.spread_us,
            "default_us": winner.default_us,
            "served_us": winner.served and winner.served.time_us,
            "limit_us": winner.limit_us,
            "gain": winner.gain,
            "gain_over_served": winner.gain_over_served,
            "within_noise": winner.within_noise,
        }
        for winner in result.winners
    ]
    run = {name: getattr(result, name) for name in ("unsolved", "trials", "resumed", "failures", "seconds")}
    return {**_planned(result.plan), "results": winners, **run, "table": str(result.table)}


def _stored(plan: Plan) -> dict[str, list[int]]:
    """Returns the plan's buckets that are tuned for this Triton already: by the user, and in the shipped files."""
    problem = plan.target.problem
    if plan.target.is_foreign:  # Only the engine could say what it serves. Our record beside its file tells enough.
        recorded: Container[int] = ()
        with suppress(InputError):
            recorded = schema.read(plan.path.with_name(folders.file_name(problem, plan.device.name))).entries
        return {"tuned": [bucket for bucket in plan.buckets if bucket in recorded], "shipped": []}
    loader = Loader(problem, plan.device, [plan.path.parent, *folders.search_path()], quiet=True)
    paths = {bucket: served.path for bucket in plan.buckets if (served := loader.serve(bucket)).is_tuned}
    shipped = [bucket for bucket, path in paths.items() if path and path.parent == folders.shipped("configs")]
    return {"tuned": [bucket for bucket in paths if bucket not in shipped], "shipped": shipped}


def _dry_run(target: Target, device: Device, flags: Shared, buckets: Sequence[int] | None) -> dict[str, Any]:
    plan = make_plan(target, device, buckets or target.problem.buckets, flags.space, flags.out)
    plan.require_writable()
    if device.is_interpreter:
        say(
            'No GPU is in use, so the file is named for the interpreter. Plan for one with --device-name "NVIDIA H200".'
        )
    for caution in filter(None, (*target.cautions(device), plan.memory_caution())):
        say(f"warning: {caution}")
    stored = _stored(plan)
    if not flags.as_json:
        print(f"Would tune {target.problem.in_words()} on {device.name}")
        print(f"at {', '.join(map(str, plan.buckets))} {target.problem.bucket_unit}\nand write {plan.path}")
        for source, found in stored.items():
            if found:
                print(f"Already {source}: {'all' if len(found) == len(plan.buckets) else ', '.join(map(str, found))}")
    return _planned(plan) | stored


def _announce(target: Target, device: Device, flags: Shared) -> None:
    say(f"Tuning {target.problem.in_words()}" + ("" if device.is_interpreter else f" on {device.name}"))
    for caution in target.cautions(device):
        say(f"warning: {caution}")
    if device.is_interpreter:
        cause = "No GPU was found" if flags.device != "cpu" and not devices.interpreting() else "No GPU is in use"
        say(f"{cause}, so a small shape runs on Triton's interpreter: {target.miniature().problem.in_words()}")


def _tune(
    target: Target, group: WorkerGroup, flags: Shared, buckets: Sequence[int] | None, budget_s: float | None
) -> TuneResult:
    device = group.device
    _announce(target, device, flags)
    if device.is_interpreter and buckets is not None:
        wanted, are_few = buckets, flags.batch_sizes or len(buckets) <= 3
        buckets = [bucket for bucket in buckets if bucket <= _LARGEST_INTERPRETED] if are_few else []
        if len(buckets) < len(wanted):
            say("The interpreter leaves out the larger batch sizes.")
    try:
        with display.progress_display() as progress:
            return tune(
                target,
                buckets=buckets or None,
                trials=flags.trials,
                budget_s=budget_s,
                space=flags.space,
                out=flags.out,
                device=group,
                seed=flags.seed,
                sampler=flags.sampler,
                jobs=flags.jobs,
                timeout_s=parse_seconds("--timeout", flags.timeout),
                progress=progress,
            )
    except KeyboardInterrupt:
        say("Interrupted. Finished trials are kept: run the same command to go on.")
        sys.exit(130)


def _tune_all(
    jobs: Mapping[Target, Sequence[int] | None], found: Sequence[WorkerGroup], flags: Shared, done: list[dict[str, Any]]
) -> list[str]:
    """Returns the faults. One problem's does not stop the others, and a budget is for all of them together."""
    runs = [(group, target) for group in found for target in jobs]
    faults = []
    budget_s = parse_seconds("--budget", flags.budget)
    for group, target in runs:
        if refusal := target.refusal(group.device) or target.unready(group.device):
            raise InputError(refusal)
    for at, (group, target) in enumerate(runs):
        share_s = budget_s and max(1.0, budget_s - (time.monotonic() - flags.started)) / (len(runs) - at)
        try:
            result = _tune(target, group, flags, jobs[target], share_s)
        except AutotuneError as error:
            if len(runs) == 1 or isinstance(error, MachineError):
                raise
            faults.append(f"{target.problem.in_words()}: {error}")
            continue
        done.append(_measured(result))
        if not flags.as_json:
            operation = OPERATIONS.get(target.problem.op)
            display.print_result(result, operation.function if operation else "lookup")
        if result.unsolved:
            faults.append(f"No config was right at {list(result.unsolved)}. The causes are in {result.table}.")
    return faults


def run_jobs(
    jobs: Mapping[Target, Sequence[int] | None],
    flags: Shared,
    left_out: Sequence[UnsupportedError] = (),
    finish: Callable[[list[str]], dict[str, Any]] = lambda faults: {},
) -> None:
    """`finish` runs after the tuning. It may add faults, and returns further keys for --json."""
    sampler_name(flags.sampler)
    left_out = list(dict.fromkeys(left_out))
    for layer in left_out:
        say(f"Left out: {layer}")
    if flags.ray is not None and any(target.is_foreign for target in jobs):
        raise InputError("An engine's file is confirmed by its loader on this machine's GPU. Drop --ray.")
    done: list[dict[str, Any]] = []
    faults: list[str] = []
    if flags.dry_run:
        done = [_dry_run(each, device, flags, jobs[each]) for device in flags.planned_devices() for each in jobs]
    elif flags.device_name is not None:
        raise InputError("--device-name only plans: a config is measured on the GPU that it names. Add --dry-run.")
    elif jobs:
        with worker_groups(flags.device, flags.ray) as found:
            faults = _tune_all(jobs, found, flags, done)
    further = finish(faults)
    if flags.as_json:
        answer = {"problems": done, "left_out": [{"what": each.what, "why": each.why} for each in left_out], **further}
        print(json.dumps(answer, indent=2))
    if faults:
        raise AutotuneError("\n".join(faults))
