"""Finds the targets of a tuning command: from its flags and a model, or from the warnings in an engine's log."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from autotune import device as devices
from autotune.cli.options import Shared, engine_named
from autotune.engines.engine import Engine
from autotune.engines.tuned.kernel import TunedKernel
from autotune.engines.tuned.logs import Missed, missing_files
from autotune.errors import InputError
from autotune.machine import installed_version
from autotune.models.files import Model
from autotune.models.split import Split, divided
from autotune.operation import Operation
from autotune.planning.plan import Planned, plan_layers
from autotune.registry import TUNED_KERNELS
from autotune.store.files import user_path

Kernel = TunedKernel[Any, Any, Any]


def ours(operation: Operation[Any, Any], model: Model | None, flags: Any, shared: Shared) -> list[Planned]:
    layers = list(operation.layers(model, flags))

    def plan_for(split: Split) -> list[Planned]:
        return plan_layers(
            layers, lambda layer: [operation.target(each, flags) for each in operation.problems(layer, split)]
        )

    return divided(shared.split, plan_for)


def _only_engine(kernel: Kernel) -> Engine | None:
    """Returns the one engine that has this kernel, or the one of them that is installed."""
    installed = [each for each in kernel.engines if installed_version(each.name)] or kernel.engines
    return installed[0] if len(installed) == 1 else None


def engines(kernel: Kernel, model: Model | None, flags: Any, shared: Shared) -> list[Planned]:
    engine = engine_named(shared.engine) or _only_engine(kernel)
    if engine is None:
        raise InputError(f"Both engines have this kernel. Add {kernel.engine_choices}.")
    device = shared.planned_devices()[0]

    def plan_for(split: Split) -> list[Planned]:
        layers = kernel.layers(engine, model, flags, split, device)
        return plan_layers(layers, lambda layer: [kernel.target(engine, layer, flags)])

    planned = divided(shared.split, plan_for)
    if not planned:
        raise InputError(f"{shared.model} has no {kernel.layer_name} layer. Drop --model, and give the sizes.")
    return planned


def _missed_in_log(source: str, kernel: Kernel, chosen: Engine | None) -> list[Missed]:
    try:
        with user_path(source).open("rb") if source != "-" else sys.stdin.buffer as file:
            found = missing_files(file, TUNED_KERNELS.values())
    except OSError as error:
        raise InputError(f"--from-log {source} cannot be read: {error.strerror}.") from None
    if not found:
        raise InputError(f'--from-log {source} holds no "{kernel.warning}" warning. Paste it whole, up to the ".json".')
    own = [each for each in found if each.kernel is kernel]
    if not own:
        raise InputError(
            f"The warning in {source} is another kernel's: it misses {found[0].name}. "
            f"Give it to `autotune {found[0].kernel.name} --from-log`."
        )
    if chosen and any(each.engine not in (None, chosen) for each in own):
        raise InputError(f"The warning is not {chosen.title}'s, but --engine is {chosen.name}. Drop --engine.")
    return own


def _on_the_logs_gpu(named: Sequence[tuple[Engine, str]], flags: Shared) -> Shared:
    """`named` has the GPU of each warning. For a dry run, the flags come back with it."""
    if flags.dry_run:
        return replace(flags, device_name=flags.device_name or named[0][1])
    if not (here := devices.select_kinds(flags.device)[0][0]).is_interpreter:
        for engine, device in named:
            if device != engine.device_slug(here.name):
                raise InputError(f"The warning is from a {device}, and this is a {here.name}. Run this there.")
    return flags


def in_log(
    source: str, kernel: Kernel, model: Model | None, flags: Any, shared: Shared
) -> tuple[list[Planned], Shared]:
    """Returns the targets that the warnings name. For a dry run, the flags come back with the log's GPU."""
    chosen = engine_named(shared.engine)
    planned: list[Planned] = []
    gpus = []
    for missed in _missed_in_log(source, kernel, chosen):
        name = kernel.parse_name(missed.name)  # It has lost its spaces, so its spelling tells nothing.
        engine = missed.engine or chosen or _only_engine(kernel) or kernel.engines[0]
        kernel.require_asked(name, engine)
        layer = kernel.named_layer(name, engine, model, flags, shared.split)
        if shared.engine == "native":
            planned.append(kernel.our_target(layer, flags))
        else:
            planned.append(replace(kernel.target(engine, layer, flags), has_run=True))
        gpus.append((engine, name.device))
    return planned, _on_the_logs_gpu(gpus, shared)
