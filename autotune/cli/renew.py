"""`autotune renew`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.cli.missing import tune_gaps
from autotune.cli.options import Shared
from autotune.cli.saying import say
from autotune.errors import InputError
from autotune.store import folders
from autotune.store.files import user_path


def renew(
    folder: Annotated[Path | None, Argument(metavar="[FOLDER]", help="[default: the user's]")] = None,
    trials: Annotated[int | None, Option(help="How many configs to try for each shape.")] = None,
    budget: Annotated[str | None, Option(metavar="5m", help="End all tuning within this time.")] = None,
    device: Annotated[str, Option(help="auto, cuda, cuda:N, or cpu for the interpreter.")] = "auto",
    all_backends: Annotated[bool, Option("--all-backends", help="Also time those that take long to build.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what is stale. Needs no GPU.")] = False,
    device_name: Annotated[str | None, Option(metavar="NAME", help="With --dry-run: the GPU to list for.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """After an upgrade of an engine or of Triton, tune and compare again all that a folder holds for this GPU."""
    from autotune.audit.gaps import stale_in

    place = (folders.home() if folder is None else user_path(folder)).absolute()
    if not place.is_dir():
        raise InputError(f"{place} is no folder. Name the one that `autotune model` or `autotune export` wrote.")
    if device_name is not None and not dry_run:
        raise InputError("--device-name only lists: a choice is measured on the GPU that it names. Add --dry-run.")
    flags = Shared(
        trials=trials,
        budget=budget,
        device=device,
        all_backends=all_backends,
        device_name=device_name,
        out=None if folder is None else str(place),
        as_json=as_json,
    )
    os.environ.update(folders.variables_for(place))
    here = flags.planned_devices()[0]
    gaps = list(stale_in(place, here))
    for gap in gaps:
        say(f"Stale: {gap.problem.in_words()}, because {gap.why}.")
    if gaps and not dry_run:
        tune_gaps(gaps, flags)
    elif as_json:
        rows = [{"op": gap.problem.op, **gap.problem.described(), "why": gap.why} for gap in gaps]
        print(json.dumps({"problems": rows}, indent=2))
    elif not gaps:
        print(f"Nothing in {place} is stale for {here.name}.")
