"""`autotune model`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Argument

from autotune.cli.options import Shared, engine_named, parameters_of, tuning_command
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import read_model
from autotune.models.split import Sizes
from autotune.models.untuned import untuned_layers
from autotune.operation import Operation
from autotune.registry import OPERATIONS


@dataclass(frozen=True)
class _Flags:
    """Tune every kernel that a model needs, each distinct problem once. A size flag overrides the model's field."""

    model: Annotated[str, Argument(metavar="PATH_OR_HUB_ID", help="Only its config files are read.")]


def _run(shared: Shared, given: Sizes) -> None:
    from autotune.cli import layers, tuning

    if shared.space is not None:
        raise InputError("A space is for one operation. Give --space to `autotune moe --model`, or the like.")
    model, engine = read_model(given["model"]), engine_named(shared.engine)
    found: list[tuple[Operation, Sizes | UnsupportedError]] = []
    for operation in OPERATIONS.values():
        sizes = operation.read_flags({name: given[name] for name in operation.model_flags if name in given})
        for layer in operation.layers_in(model, sizes):
            if engine is not None and operation.name not in engine.operations:
                layer = UnsupportedError(operation.layer_name, f"{engine.title} reads no tuned file for it.")
            found.append((operation, layer))
    targets, left_out = layers.targets_of(found, model, shared)
    left_out += untuned_layers(model)
    if not targets and not shared.dry_run:
        reasons = " ".join(map(str, dict.fromkeys(left_out)))
        raise InputError(f"{model.name} has no layer that autotune can tune. {reasons}")
    tuning.run(targets, shared, left_out=left_out)


# Where several operations have a flag, the first one's help is shown.
_own = {each.name: each for op in reversed(OPERATIONS.values()) for each in parameters_of(op.flags, op.model_flags)}
_in_order = dict.fromkeys(name for op in OPERATIONS.values() for name in op.model_flags)
model = tuning_command([*parameters_of(_Flags), *(_own[name] for name in _in_order)], _run)
model.__doc__ = _Flags.__doc__
