"""`autotune missing`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from autotune import device as devices
from autotune.cli.options import SamplerName, Shared
from autotune.errors import InputError, UnsupportedError, printable
from autotune.registry import ENGINES, OPERATIONS
from autotune.store import folders
from autotune.store.missing import take_note
from autotune.store.winners import in_words

if TYPE_CHECKING:
    from autotune.audit.gaps import Gap


def _row(gap: Gap) -> dict[str, Any]:
    where = {"file": folders.file_name(gap.problem, gap.device_name), "device": gap.device_name}
    fix = {"command": gap.problem.command(gap.size)}
    if gap.engine:
        fix = {"command": "autotune missing --tune", "engine": gap.engine.name, "why": gap.why}
    return {"op": gap.problem.op, **where, **gap.problem.described(), **fix}


def tune_gaps(gaps: list[Gap], flags: Shared) -> None:
    from autotune.cli import comparing
    from autotune.cli.tuning import run_jobs

    here, left_out, targets = devices.select(flags.device), [], dict[Any, Any]()
    for gap in gaps:
        try:
            if folders.device_slug(gap.device_name) != folders.device_slug(here.name):
                raise InputError(f"it was served on {gap.device_name}, and this is {here.name}. Run this there.")
            if gap.engine and (refusal := gap.engine.cannot_run(here)):
                raise InputError(refusal)
            target = gap.theirs[0] if gap.theirs else OPERATIONS[gap.problem.op].target(gap.problem)
            targets[gap.engine, gap.problem] = target.in_a_server() if gap.engine else target, gap
        except InputError as error:
            left_out.append(UnsupportedError(gap.problem.command(gap.size), str(error)))
    jobs: dict[Any, list[int]] = {}
    for target, gap in targets.values():
        if gap.buckets:
            jobs[target] = sorted({*jobs.get(target, ()), *gap.buckets})

    def compare(faults: list[str]) -> dict[str, Any]:
        found = []
        for engine in ENGINES.values():
            asked = {target: gap.all_buckets for target, gap in targets.values() if gap.engine is engine}
            tuned = Path(flags.out or folders.home(), engine.name)  # the engine is timed at its best
            environment = {engine.variable: str(tuned)} if tuned.is_dir() else {}
            found += comparing.as_json(comparing.compare_all(engine, here, asked, flags, environment, faults))
        return {"comparisons": found} if found else {}

    run_jobs(jobs, flags, left_out, compare, places=dict(gap.theirs for gap in gaps if gap.theirs))


def missing(
    tune: Annotated[bool, Option("--tune", help="Tune all of them that were served on this kind of GPU.")] = False,
    note: Annotated[str | None, Option(metavar="JSON", help="A note that a server logged and could not write.")] = None,
    trials: Annotated[int | None, Option(help="How many configs to try for each.")] = None,
    budget: Annotated[str | None, Option(metavar="5m", help="End all of them within this time.")] = None,
    device: Annotated[str, Option(help="auto, cuda, cuda:N, or cpu for the interpreter.")] = "auto",
    sampler: SamplerName = "bucket",
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the shapes that your programs ran without a tuned config or a comparison, or tune and compare them."""
    from autotune.audit.gaps import uncompared, untuned, untuned_keys

    flags = Shared(trials=trials, budget=budget, device=device, sampler=sampler, as_json=as_json)
    if note is not None:
        take_note(note, ENGINES)
    lacking_configs, lacking_choices = list(untuned()), list(uncompared())
    gaps, keys = lacking_configs + lacking_choices, list(untuned_keys())
    for row in keys if tune or not as_json else ():
        line = printable(f"{row['kernel']} ({in_words(row['key'])}) on {row['device']}", 1000)
        print(f"{row['command']}  # {' '.join(line.split())}", file=sys.stderr if tune else sys.stdout)
    if tune and gaps:
        tune_gaps(gaps, flags)
    elif as_json:
        print(json.dumps({"problems": [_row(gap) for gap in gaps] + keys}, indent=2))
    elif gaps:
        for gap in lacking_configs:
            print(f"{gap.problem.command(gap.size)}  # {gap.device_name}")
        for gap in lacking_choices:
            print(
                f"# {gap.problem.in_words()} stayed on {gap.engine and gap.engine.title}'s kernel, because {gap.why}."
            )
        lack = "a config of their own" + (", or a comparison" if lacking_choices else "")
        print(f"These ran without {lack}. To tune them all: autotune missing --tune")
    elif keys:
        print("These kernels met keys that are not tuned. Only their own program can tune them.")
    else:
        print("Nothing is missing: each shape that was noted has a tuned config.")
