"""`autotune missing`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from autotune import device as devices
from autotune.cli.options import SamplerName, Shared
from autotune.errors import InputError, UnsupportedError
from autotune.problem import Problem
from autotune.registry import OPERATIONS
from autotune.store import folders

if TYPE_CHECKING:
    from autotune.target import Target


@dataclass(frozen=True)
class Gap:
    problem: Problem
    device_name: str
    size: int  # the largest that was noted
    buckets: list[int]  # that no file serves


def _gaps() -> Iterator[Gap]:
    from autotune.store import missing as noted
    from autotune.store.listing import problem_of
    from autotune.store.loader import Loader, nearest

    sizes: dict[tuple[Problem, str], list[int]] = {}
    for path in sorted(noted.folder().glob("*.json")):
        try:
            note = noted.read(path)
            if note.file.op not in OPERATIONS:
                raise InputError(f"{path} is for a kernel that this version lacks.")
            sizes.setdefault((problem_of(note.file, OPERATIONS[note.file.op].problem), note.file.device), []).append(
                note.size
            )
        except InputError as error:
            print(f"warning: {error} The note is left out.", file=sys.stderr)
    for (problem, name), seen in sizes.items():
        device = devices.named(name)
        if not devices.is_known(name):  # whatever was tuned on it suits it
            device = replace(device, arch=devices.ARCHITECTURES["sm_90"])
        loader = Loader(problem, device, quiet=True)
        if untuned := [size for size in seen if not loader.serve(size).is_tuned]:
            buckets = problem.buckets_up_to(problem.reach_needed(max(untuned)) or max(problem.buckets))
            if device.is_interpreter:  # which would take hours over them all
                buckets = tuple({nearest(size, buckets) for size in untuned})
            yield Gap(
                problem, name, max(untuned), [size for size in sorted(buckets) if not loader.serve(size).is_tuned]
            )


def _row(gap: Gap) -> dict[str, Any]:
    where = {"file": folders.file_name(gap.problem, gap.device_name), "device": gap.device_name}
    return {"op": gap.problem.op, **where, **gap.problem.described(), "command": gap.problem.command(gap.size)}


def _tune(gaps: list[Gap], flags: Shared) -> None:
    from autotune.cli.tuning import run_jobs

    here, left_out = devices.select(flags.device), []
    jobs: dict[Target, list[int]] = {}
    for gap in gaps:
        try:
            if folders.device_slug(gap.device_name) != folders.device_slug(here.name):
                raise InputError(f"it was served on {gap.device_name}, and this is {here.name}. Run this there.")
            jobs[OPERATIONS[gap.problem.op].target(gap.problem.shape())] = gap.buckets
        except InputError as error:
            left_out.append(UnsupportedError(gap.problem.command(gap.size), str(error)))
    run_jobs(jobs, flags, left_out)


def missing(
    tune: Annotated[bool, Option("--tune", help="Tune all of them that were served on this kind of GPU.")] = False,
    trials: Annotated[int | None, Option(help="How many configs to try for each.")] = None,
    budget: Annotated[str | None, Option(metavar="5m", help="End all of them within this time.")] = None,
    device: Annotated[str, Option(help="auto, cuda, cuda:N, or cpu for the interpreter.")] = "auto",
    sampler: SamplerName = "bucket",
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the shapes that your programs ran without a tuned config, or tune them."""
    flags = Shared(trials=trials, budget=budget, device=device, sampler=sampler, as_json=as_json)
    gaps = list(_gaps())
    if tune and gaps:
        _tune(gaps, flags)
    elif as_json:
        print(json.dumps({"problems": [_row(gap) for gap in gaps]}, indent=2))
    elif gaps:
        for gap in gaps:
            print(f"{gap.problem.command(gap.size)}  # {gap.device_name}")
        print("These ran without a config of their own. To tune them all: autotune missing --tune")
    else:
        print("Nothing is missing: each shape that was noted has a tuned config.")
