"""The command of each operation: `autotune moe`, `autotune decode` and so on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from typer import Option

from autotune.cli.options import Shared, engine_named, parameters_of, tuning_command
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import read_model
from autotune.models.split import Sizes
from autotune.operation import Operation
from autotune.registry import ENGINES


@dataclass(frozen=True)
class EngineFlags:
    from_log: Annotated[
        str | None, Option(metavar="FILE|-", help="Tune what an engine's warning in this log names.")
    ] = None


def _run(operation: Operation, shared: Shared, given: Sizes) -> None:
    engine = engine_named(shared.engine)
    if engine is not None and operation.name not in engine.operations:
        raise InputError(f"{engine.title} reads no tuned file for {operation.name}. Drop --engine, to tune our kernel.")
    from autotune.cli import layers, tuning

    log, largest = given.pop("from_log", None), given.pop(f"max_{operation.problem.bucket_unit}", None)
    model, sizes = None if shared.model is None else read_model(shared.model), operation.read_flags(given)
    if log is not None:
        targets, shared = layers.targets_in_log(log, operation, model, sizes, shared)
        return tuning.run(targets, shared, largest)
    found = [(operation, layer) for layer in operation.layers(model, sizes)]
    targets, left_out = layers.targets_of(found, model, shared)
    if not targets:
        raise left_out[0] if left_out else UnsupportedError(str(shared.model), f"it has no layer for {operation.name}.")
    tuning.run(targets, shared, largest, left_out)


def command_of(operation: Operation) -> Callable[..., None]:
    own = parameters_of(operation.flags)
    if any(operation.name in engine.operations for engine in ENGINES.values()):
        own += parameters_of(EngineFlags)
    command = tuning_command(own, partial(_run, operation))
    command.__doc__ = operation.flags.__doc__
    return command
