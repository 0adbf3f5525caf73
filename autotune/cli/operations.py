"""The commands that tune one kind of layer: `autotune moe`, `autotune decode`, `autotune mamba` and so on.

Such a command tunes an operation of ours, or a kernel of an engine's, or either of them, as `--engine` says.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from typer import Option

from autotune.cli.options import Shared, Typed, engine_named, flags_for, parameters_of, tuning_command
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import read_model
from autotune.planning.buckets import buckets_of
from autotune.registry import OPERATIONS, TUNED_KERNELS


@dataclass(frozen=True)
class _LogFlags:
    from_log: Annotated[
        str | None, Option(metavar="FILE|-", help="Tune what an engine's warning in this log names.")
    ] = None


def _require_engine_has(name: str, shared: Shared) -> None:
    engine = engine_named(shared.engine)
    kernel = TUNED_KERNELS.get(name)
    if kernel is None:
        if engine is not None:
            raise InputError(f"{engine.title} reads no tuned file for {name}. Drop --engine, to tune our kernel.")
    elif shared.engine is not None and engine not in kernel.engines and (engine or name not in OPERATIONS):
        raise InputError(f"--engine {shared.engine} reads no tuned file for {name}. Use {kernel.engine_choices}.")


def _run(name: str, flags_class: type, shared: Shared, typed: Typed) -> None:
    _require_engine_has(name, shared)
    from autotune.cli import targets, tuning

    model = None if shared.model is None else read_model(shared.model)
    flags = flags_for(model, flags_class, {flag: value for flag, value in typed.items() if flag != "from_log"})
    if "from_log" in typed:
        planned, shared = targets.in_log(typed["from_log"], TUNED_KERNELS[name], model, flags, shared)
    elif name in OPERATIONS and engine_named(shared.engine) is None:
        planned = targets.ours(OPERATIONS[name], model, flags, shared)
    else:
        planned = targets.engines(TUNED_KERNELS[name], model, flags, shared)
    left_out = [each for each in planned if isinstance(each, UnsupportedError)]
    jobs = {
        each: buckets_of(each.problem, shared.batch_sizes, typed.get(f"max_{each.problem.batch_unit}"))
        for each in planned
        if not isinstance(each, UnsupportedError)
    }
    if not jobs:
        raise left_out[0] if left_out else UnsupportedError(str(shared.model), f"it has no layer for {name}.")
    tuning.run_jobs(jobs, shared, left_out)


def command_of(name: str) -> Callable[..., None]:
    flags_class = (OPERATIONS.get(name) or TUNED_KERNELS[name]).flags
    own = parameters_of(flags_class)
    if name in TUNED_KERNELS:
        own += parameters_of(_LogFlags)
    command = tuning_command(own, partial(_run, name, flags_class))
    command.__doc__ = flags_class.__doc__
    return command
