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
from autotune.registry import ENGINES
from autotune.store.files import user_path
from autotune.target import Target

_OTHER_WARNINGS = {"gemm": "the dense block-fp8 GEMM's", "mamba": "the Mamba state update's"}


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


def _missed_in_log(source: str, operation: Operation) -> list[Missed]:
    try:
        with user_path(source).open("rb") if source != "-" else sys.stdin.buffer as file:
            found = missing_files(file, ENGINES.values())
    except OSError as error:
        raise InputError(f"--from-log {source} cannot be read: {error.strerror}.") from None
    if ours := [each for each in found if each.layer == operation.name]:
        return ours
    if found:
        raise InputError(
            f"The warning in {source} is {_OTHER_WARNINGS[found[0].layer]}, not the MoE layer's: it misses "
            f"{found[0].name}. autotune does not tune that kernel; the engine's own benchmark scripts write its file."
        )
    raise InputError(
        f'--from-log {source} holds no "Using default MoE config" warning. Paste it whole, up to the ".json".'
    )


def targets_in_log(
    source: str, operation: Operation, model: Model | None, given: Sizes, flags: Shared
) -> tuple[list[Target], Shared]:
    """What the warnings in a log name. For a dry run, the flags come back with the log's GPU."""
    chosen, names = engine_named(flags.engine), list[tuple[Engine, Name]]()
    for missed in _missed_in_log(source, operation):
        if chosen and missed.engine not in (None, chosen):
            raise InputError(f"The warning is not {chosen.title}'s, but --engine is {chosen.name}. Drop --engine.")
        names.append((missed.engine or chosen or next(iter(ENGINES.values())), parse_name(missed.name)))
    layers = [(engine, named_layer(name, engine, model, given, flags.redundant_experts)) for engine, name in names]
    targets = [
        operation.target(sizes) if flags.engine == "native" else engine_target(engine, sizes)
        for engine, sizes in layers
    ]
    if flags.dry_run:
        return targets, replace(flags, device_name=flags.device_name or names[0][1].device)
    if not (here := devices.select_kinds(flags.device)[0][0]).is_interpreter:
        for engine, name in names:
            if name.device != engine.device_slug(here.name):
                raise InputError(f"The warning is from a {name.device}, and this is a {here.name}. Run this there.")
    return targets, flags
