"""`autotune run`."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.decorator import modes
from autotune.errors import InputError, printable
from autotune.parsing import parse_seconds, require_settings
from autotune.store.files import user_path, why_never_writable


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Such as: python script.py --size 8")],
    tune: Annotated[bool, Option("--tune", help="Check, tune and store the keys that no file has.")] = False,
    retune: Annotated[bool, Option("--retune", help="Do that for every key, also those that are stored.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Read winners here first, and write them here.")] = None,
    jobs: Annotated[int | None, Option(help="Compiling processes.  [default: the spare cores]")] = None,
    timeout: Annotated[str | None, Option(metavar="60s", help="When a running config counts as hung.")] = None,
) -> None:
    """Run an unchanged program, and serve each of its @triton.autotune kernels what is stored for it."""
    require_settings(jobs=jobs, timeout_s=parse_seconds("--timeout", timeout))
    folder = out and user_path(out).absolute()
    if folder and (tune or retune) and (cause := why_never_writable(folder)):
        raise InputError(f"Cannot write to {folder}: {cause}. Choose another folder with --out.")
    startup = Path(modes.__file__).with_name("startup")
    changes = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(startup), os.environ.get("PYTHONPATH")))),
        modes.RUN: "retune" if retune else "tune" if tune else "serve",
        modes.ONLINE: "1" if tune or retune else None,
        modes.STARTED: time.time_ns(),
        modes.OUT: folder,
        modes.JOBS: jobs,
        modes.TIMEOUT: timeout,
    }
    environment = {**os.environ, **{name: str(value) for name, value in changes.items() if value is not None}}
    ignored = {each: signal.signal(each, signal.SIG_DFL) for each in (signal.SIGPIPE, signal.SIGXFSZ)}  # by Python
    sys.stdout.flush()
    try:
        # The program takes this process's place, so its streams, signals and exit code are its own.
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        for each, handler in ignored.items():
            signal.signal(each, handler)
        name, why = printable(command[0]), getattr(error, "strerror", error)
        fix = f"Did you mean: python {name}" if name.endswith(".py") else "Give a program, such as: python script.py"
        raise InputError(f"{name!r} cannot be run: {why}. {fix}") from None
