"""`autotune mamba` and `autotune gemm`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from autotune.cli.operations import EngineFlags
from autotune.cli.options import Shared, engine_named, parameters_of, tuning_command
from autotune.engines.engine import Engine
from autotune.engines.kernel import EngineKernel
from autotune.errors import InputError
from autotune.machine import installed_version
from autotune.models.files import Model, read_model
from autotune.models.split import Sizes, divided

if TYPE_CHECKING:
    from autotune.engines.kernel_target import EngineKernelTarget


def _engine(kernel: EngineKernel, flags: Shared) -> Engine | None:
    """The one that was named, or else the only one that it could be."""
    if flags.engine is None:
        installed = [each for each in kernel.engines if installed_version(each.name)] or kernel.engines
        return installed[0] if len(installed) == 1 else None
    if (engine := engine_named(flags.engine)) not in kernel.engines:
        raise InputError(f"--engine {flags.engine} reads no tuned file for {kernel.name}. Use {_choices(kernel)}.")
    return engine


def _choices(kernel: EngineKernel) -> str:
    return " or ".join(f"--engine {each.name}" for each in kernel.engines)


def _in_log(
    kernel: EngineKernel, source: str, model: Model | None, given: Sizes, flags: Shared
) -> tuple[list["EngineKernelTarget"], Shared]:
    from autotune.cli import layers

    chosen, names = _engine(kernel, flags) if flags.engine else None, []
    for missed in layers.missed_in_log(source, kernel.name, chosen):
        named = kernel.named(missed.name)  # without its spaces, so the spelling tells nothing
        names.append(named._replace(engine=missed.engine or chosen or _engine(kernel, flags) or named.engine))
    targets = [kernel.target(each.engine, kernel.named_layer(each, model, given, flags.split)) for each in names]
    return targets, layers.on_the_logs_gpu([(each.engine, each.device) for each in names], flags)


def _asked(kernel: EngineKernel, model: Model | None, given: Sizes, flags: Shared) -> list["EngineKernelTarget"]:
    from autotune.cli.layers import planned_devices

    if (engine := _engine(kernel, flags)) is None:
        raise InputError(f"Both engines have this kernel. Add {_choices(kernel)}.")
    device = planned_devices(flags)[0]
    if not (found := divided(flags.split, lambda split: kernel.layers(model, given, split, engine, device))):
        raise InputError(f"{flags.model} has no {kernel.layer_name} layer. Drop --model, and give the sizes.")
    return [kernel.target(engine, sizes) for sizes in found]


def buckets_of(
    kernel: EngineKernel, target: "EngineKernelTarget", flags: Shared, largest: int | None
) -> Sequence[int] | None:
    from autotune.cli import tuning

    return tuning.buckets_of(target.problem, flags, largest, kernel.unit, target.problem.keys_per_unit)


def _run(kernel: EngineKernel, flags: Shared, given: Sizes) -> None:
    from autotune.cli import tuning

    log, largest = given.pop("from_log", None), given.pop(f"max_{kernel.unit}", None)
    model = None if flags.model is None else read_model(flags.model)
    if log is None:
        targets = _asked(kernel, model, given, flags)
    else:
        targets, flags = _in_log(kernel, log, model, given, flags)
    tuning.run_jobs({target: buckets_of(kernel, target, flags, largest) for target in targets}, flags)


def command_of(kernel: EngineKernel) -> Callable[..., None]:
    command = tuning_command(parameters_of(kernel.flags) + parameters_of(EngineFlags), partial(_run, kernel))
    command.__doc__ = kernel.flags.__doc__
    return command
