"""From whole layers, or an engine's log, to the targets of one GPU. Operations and engines do the dividing."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace

from autotune import device as devices
from autotune.cli.options import Shared, engine_named
from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.logs import Missed, missing_files
from autotune.engines.names import Name, parse_name
from autotune.engines.planning import engine_target, named_layer
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import Model
from autotune.models.split import Sizes, Split, divided
from autotune.operation import Operation
from autotune.registry import ENGINE_KERNELS, ENGINES
from autotune.store.files import user_path
from autotune.target import Target

_WARNINGS = {"moe": "Using default MoE config", **{name: each.warning for name, each in ENGINE_KERNELS.items()}}


def planned_devices(flags: Shared) -> list[Device]:
    if flags.device_name is not None:
        return [devices.named(flags.device_name)]
    return [gpus[0] for gpus in devices.select_kinds(flags.device)]


def targets_of(
    layers: Sequence[tuple[Operation, Sizes | UnsupportedError]], model: Model | None, flags: Shared
) -> tuple[list[Target], list[UnsupportedError]]:
    """The targets for these layers, and what is left out. A split that an error offers works for all of them."""
    engine = engine_named(flags.engine)
    device = planned_devices(flags)[0] if engine else None

    def targets(operation: Operation, layer: Sizes, split: Split) -> list[Target]:
        if engine is None or device is None:
            return [operation.target(sizes) for sizes in operation.on_each_gpu(layer, split)]
        return [engine_target(engine, sizes) for sizes in engine.on_each_gpu(layer, model, split, device)]

    def divide(split: Split) -> tuple[list[Target], list[UnsupportedError]]:
        found: list[Target] = []
        left_out = []
        for operation, layer in layers:
            try:
                if isinstance(layer, UnsupportedError):
                    raise layer
                found += targets(operation, layer, split)
            except UnsupportedError as error:
                left_out.append(error)
        return found, left_out

    return divided(flags.split, divide)


def missed_in_log(source: str, command: str, chosen: Engine | None) -> list[Missed]:
    try:
        with user_path(source).open("rb") if source != "-" else sys.stdin.buffer as file:
            found = missing_files(file, ENGINES.values())
    except OSError as error:
        raise InputError(f"--from-log {source} cannot be read: {error.strerror}.") from None
    if not found:
        raise InputError(
            f'--from-log {source} holds no "{_WARNINGS[command]}" warning. Paste it whole, up to the ".json".'
        )
    if not (ours := [each for each in found if each.layer == command]):
        raise InputError(
            f"The warning in {source} is another kernel's: it misses {found[0].name}. "
            f"Give it to `autotune {found[0].layer} --from-log`."
        )
    if chosen and any(each.engine not in (None, chosen) for each in ours):
        raise InputError(f"The warning is not {chosen.title}'s, but --engine is {chosen.name}. Drop --engine.")
    return ours


def on_the_logs_gpu(named: Sequence[tuple[Engine, str]], flags: Shared) -> Shared:
    """`named` has the GPU of each warning. For a dry run, the flags come back with it."""
    if flags.dry_run:
        return replace(flags, device_name=flags.device_name or named[0][1])
    if not (here := devices.select_kinds(flags.device)[0][0]).is_interpreter:
        for engine, device in named:
            if device != engine.device_slug(here.name):
                raise InputError(f"The warning is from a {device}, and this is a {here.name}. Run this there.")
    return flags


def targets_in_log(
    source: str, operation: Operation, model: Model | None, given: Sizes, flags: Shared
) -> tuple[list[Target], Shared]:
    """What the warnings in a log name. For a dry run, the flags come back with the log's GPU."""
    chosen, names = engine_named(flags.engine), list[tuple[Engine, Name]]()
    for missed in missed_in_log(source, operation.name, chosen):
        names.append((missed.engine or chosen or next(iter(ENGINES.values())), parse_name(missed.name)))
    layers = [(engine, named_layer(name, engine, model, given, flags.redundant_experts)) for engine, name in names]
    targets = [
        operation.target(sizes) if flags.engine == "native" else engine_target(engine, sizes)
        for engine, sizes in layers
    ]
    return targets, on_the_logs_gpu([(engine, name.device) for engine, name in names], flags)
