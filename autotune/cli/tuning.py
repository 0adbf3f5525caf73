"""What every tuning command does once it has its target."""

import json
import sys
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from autotune import device as devices
from autotune.cli import display
from autotune.cli.options import Shared
from autotune.cli.saying import say
from autotune.device import Device
from autotune.errors import AutotuneError, InputError, MachineError, UnsupportedError
from autotune.parsing import parse_seconds
from autotune.registry import OPERATIONS
from autotune.search.overlap import Share, fit_side_by_side, side_by_side
from autotune.search.plan import Plan, make_plan
from autotune.search.run import Progress, TuneResult
from autotune.search.samplers import sampler_name
from autotune.search.tune import tune
from autotune.store import folders, schema
from autotune.store.loader import Loader
from autotune.target import Target
from autotune.workers.finding import worker_groups
from autotune.workers.group import WorkerGroup

_LARGEST_INTERPRETED = 256
_BRIEF_TRIALS = 64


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


class _Runs:
    """Tunes each target on each kind of GPU. A budget is for all of them together."""

    def __init__(
        self,
        jobs: Mapping[Target, Sequence[int] | None],
        found: Sequence[WorkerGroup],
        flags: Shared,
        is_brief: bool,
        places: Mapping[Target, Path],
    ) -> None:
        self._is_brief, self._places = is_brief, places
        self._jobs, self._found, self._flags = jobs, found, flags
        self._budget_s, self._left = parse_seconds("--budget", flags.budget), len(jobs) * len(found)
        self._display = display.ProgressDisplay()
        self.faults: list[str] = []

    def _buckets(self, target: Target, device: Device) -> Sequence[int] | None:
        wanted = buckets = self._jobs[target]
        if device.is_interpreter and wanted is not None:
            are_few = self._flags.batch_sizes or len(wanted) <= 3
            buckets = [bucket for bucket in wanted if bucket <= _LARGEST_INTERPRETED] if are_few else []
            if len(buckets) < len(wanted):
                say("The interpreter leaves out the larger batch sizes.")
        return buckets or None

    def _trials(self, target: Target, device: Device, buckets: Sequence[int] | None) -> int | None:
        if self._flags.trials or not self._is_brief or device.is_interpreter:
            return self._flags.trials
        usual = target.usual_trials(len(buckets or target.problem.buckets))
        return max(min(usual, _BRIEF_TRIALS), usual // 2)

    def _tune(self, target: Target, share: Share) -> TuneResult:
        flags, budget_s = self._flags, self._budget_s
        with self._display.paused():
            _announce(target, share.group.device, flags)
        buckets = self._buckets(target, share.group.device)
        with self._display.of_run(f"{target.problem.op}: " if share.jobs else "") as show:

            def progress(state: Progress) -> None:
                share.check()
                show(state)

            return tune(
                target,
                buckets=buckets,
                trials=self._trials(target, share.group.device, buckets),
                budget_s=budget_s and max(1.0, budget_s - (time.monotonic() - flags.started)) / self._left,
                space=flags.space,
                out=self._places.get(target, flags.out),
                device=share.group,
                seed=flags.seed,
                sampler=flags.sampler,
                jobs=share.jobs or flags.jobs,
                timeout_s=parse_seconds("--timeout", flags.timeout),
                progress=progress,
            )

    def _end(self, target: Target, result_of: Callable[[], TuneResult], heading: str = "") -> TuneResult | None:
        """One problem's fault does not stop the others."""
        try:
            result = result_of()
        except AutotuneError as error:
            if len(self._jobs) * len(self._found) == 1 or isinstance(error, MachineError):
                raise
            self.faults.append(f"{target.problem.in_words()}: {error}")
            return None
        finally:
            self._left -= 1
        if not self._flags.as_json:
            operation = OPERATIONS.get(target.problem.op)
            with self._display.paused():
                print(heading, end="")
                display.print_result(result, operation.function if operation else "lookup")
        if result.unsolved:
            self.faults.append(f"No config was right at {list(result.unsolved)}. The causes are in {result.table}.")
        return result

    def _on(self, group: WorkerGroup) -> list[TuneResult]:
        """A limit on the time or on the processes is kept by one run at a time."""
        is_limited = self._budget_s or self._flags.jobs
        largest = {target: 2 * max(buckets or target.problem.buckets) for target, buckets in self._jobs.items()}
        shared = [] if is_limited else fit_side_by_side(group, largest)
        alone = (target for target in self._jobs if target not in shared)
        results = {target: self._end(target, partial(self._tune, target, Share(group))) for target in alone}
        if shared:
            with closing(side_by_side(group, shared, self._tune)) as ending:
                for target, run in ending:
                    results[target] = self._end(target, run.result, f"\nTuned {target.problem.in_words()}\n")
        return [result for target in self._jobs if (result := results[target])]

    def results(self) -> list[TuneResult]:
        for group, target in product(self._found, self._jobs):
            if refusal := target.refusal(group.device) or target.unready(group.device):
                raise InputError(refusal)
        try:
            return [result for group in self._found for result in self._on(group)]
        except KeyboardInterrupt:
            say("Interrupted. Finished trials are kept: run the same command to go on.")
            sys.exit(130)


def run_jobs(
    jobs: Mapping[Target, Sequence[int] | None],
    flags: Shared,
    left_out: Sequence[UnsupportedError] = (),
    finish: Callable[[list[str]], dict[str, Any]] = lambda faults: {},
    is_brief: bool = False,
    places: Mapping[Target, Path] | None = None,
) -> None:
    """`finish` runs after the tuning. It may add faults, and returns further keys for --json.

    With `is_brief`, a long search gets half of its usual trials. `places` has the folder of each target that does not
    go where the flags say.
    """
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
            runs = _Runs(jobs, found, flags, is_brief, places or {})
            done, faults = list(map(_measured, runs.results())), runs.faults
    further = finish(faults)
    if flags.as_json:
        answer = {"problems": done, "left_out": [{"what": each.what, "why": each.why} for each in left_out], **further}
        print(json.dumps(answer, indent=2))
    if faults:
        raise AutotuneError("\n".join(faults))
