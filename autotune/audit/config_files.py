"""Opens any config file, ours or an engine's, for `autotune verify`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from autotune import device as devices
from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.tuned import files
from autotune.engines.tuned.kernel import TunedKernel, kernel_of
from autotune.engines.tuned.names import FileName
from autotune.errors import InputError, printable
from autotune.machine import installed_version, triton_series
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.parsing import record_of
from autotune.problem import Config
from autotune.registry import OPERATIONS, TUNED_KERNELS
from autotune.store import folders, schema, winners
from autotune.store.listing import problem_of, stale_winners
from autotune.store.loader import nearest
from autotune.target import Target


@dataclass(frozen=True)
class Opened:
    kernel: str  # whose
    device_name: str
    configs: Mapping[int, Config]
    shared_bytes: Callable[[Config, Device], int]  # an estimate
    fault: Callable[[int, str], str | None]  # what would stop a bucket on the named GPU, besides shared memory
    target: Callable[[Model | None, Mapping[str, Any]], Target]  # from a model, and the values of typed flags
    other_sizes: Sequence[int] = ()  # an engine takes the nearest bucket, however far that is
    kinds: Mapping[int, Mapping[str, Config]] = field(default_factory=dict)  # of batch, that have their own config

    def served(self, sizes: Sequence[int] | None) -> dict[int, Config]:
        """Returns the configs at these sizes, or else at the file's buckets and at each standard one that it serves."""
        if sizes is None:
            sizes = [*self.configs, *self.other_sizes]
        elif not self.other_sizes and (absent := set(sizes) - set(self.configs)):
            raise InputError(f"The file has no bucket {min(absent)}. It has: {', '.join(map(str, self.configs))}.")
        return {size: self.configs[nearest(size, self.configs)] for size in sorted(set(sizes))}


def _ours(path: Path) -> Opened:
    file = schema.read(path)
    if "engine" in file.shape:
        raise InputError(f"{path} only holds times. Give the engine's file beside it.")
    if (operation := OPERATIONS.get(file.op)) is None:
        raise InputError(f"{path} is for the kernel {file.op!r}, which is not one of ours.")
    problem = problem_of(file, operation.problem)
    configs: dict[int, Config] = {}
    kinds: dict[int, Mapping[str, Config]] = {}
    if path.name != (name := folders.file_name(problem, file.device)):
        raise InputError(f"{path} would never be served: by its contents, its name must be {name}")
    file.require_made_for(problem, file.device)
    for bucket, entry in file.entries_for(triton_series()).items():
        try:
            for other in file.versions[bucket]:  # Each is served under its own Triton.
                other.configs(problem)
            configs[bucket], kinds[bucket] = entry.configs(problem)
        except InputError as error:
            raise InputError(f"{path}, bucket {bucket}: {error}") from None
    if not configs:
        raise InputError(f"{path} holds no config. If it is a choice of back end, `autotune compare` times it again.")

    def target(model: Model | None, typed: Mapping[str, Any]) -> Target:
        """The file gives the shape. Flags may say what else it would be served to."""
        changes = {name: typed[name] for name in ("activation", "routing") if name in typed}
        flags = record_of(operation.flags, changes, operation.name)
        if "activation" not in changes:
            return operation.target(problem, flags)
        return operation.target(replace(problem, activation=changes["activation"].replace("-", "_")), flags)  # type: ignore[call-arg]

    def fault(bucket: int, device_name: str) -> str | None:
        obstacles = (
            problem.obstacle(each, devices.named(device_name)) for each in (configs[bucket], *kinds[bucket].values())
        )
        return next(filter(None, obstacles), None) if devices.is_known(device_name) else None

    return Opened(
        "autotune", file.device, configs, partial(operation.shared_bytes, problem), fault, target, kinds=kinds
    )


def _engine_of(path: Path, name: FileName, kernel: TunedKernel[Any, Any, Any], chosen: Engine | None) -> Engine:
    if chosen is not None and name.engine is not None and chosen is not name.engine:
        spelling = name.engine.name
        raise InputError(f"{path.name} is spelled as {spelling} spells it, so {chosen.name} would never load it.")
    by_folder = (each for each in kernel.engines if re.search(each.log_signs, f"{path.absolute().parent}/"))
    installed = (each for each in kernel.engines if installed_version(each.name))
    return chosen or name.engine or next(chain(by_folder, installed, kernel.engines))


def _engines(path: Path, kernel: TunedKernel[Any, Any, Any], chosen: Engine | None) -> Opened:
    name = kernel.parse_name(path.name)
    engine = _engine_of(path, name, kernel, chosen)
    kernel.require_asked(name, engine)
    problem = kernel.stand_in(name, engine).problem
    configs = files.read_configs(path, type(problem))
    entries = files.read_entries(path, type(problem))
    files.require_loadable(path, type(problem))

    def target(model: Model | None, typed: Mapping[str, Any]) -> Target:
        flags = record_of(kernel.flags, typed, kernel.name)
        return kernel.target(engine, kernel.named_layer(name, engine, model, flags, Split()), flags)

    def fault(bucket: int, device_name: str) -> str | None:
        faults = (kernel.entry_fault(entry, name, engine, device_name) for entry in entries[bucket])
        return next(filter(None, faults), None)

    return Opened(
        kernel=engine.title,
        device_name=name.device,
        configs=configs,
        shared_bytes=lambda config, device: problem.least_shared_bytes(config),
        fault=fault,
        target=target,
        other_sizes=problem.buckets,
    )


def kernel_answer(path: Path) -> dict[str, Any] | None:
    """Returns what can be said of a `@triton.autotune` kernel's file without a call, or None for any other file."""
    if not path.name.startswith(f"{winners.KernelProblem.op},") or not (
        kernel := winners.problem_in(file := schema.read(path))
    ):
        return None
    stale = stale_winners(file, kernel)
    rows = [
        {
            "key": printable(winners.in_words(each.key), 1000),
            "config": printable(winners.in_words(each.config), 1000),
            **{name: each.measured.get(name) for name in ("time_us", "first_config_us", "tried", "agreeing")},
            "fault": "the kernel's source has changed" if each in (stale or ()) else None,
        }
        for each in winners.winners_in(file)
    ]
    if not rows:
        raise InputError(f"{path} holds no config.")
    source = "its source is not found from here" if stale is None else "held against its source"
    where = f"as stored for {file.device}; {source}. To check and time it again: autotune run --retune -- YOUR COMMAND"
    return {"file": path.name, "kernel": printable(kernel.kernel), "where": where, "buckets": rows}


def files_in(folder: Path) -> list[Path]:
    """Returns the config files under a folder, without the notes, choices and times that may lie beside them."""
    found = [
        path
        for path in sorted(folder.rglob("*.json"))
        if not {"missing", "choices", "runs"} & set(path.relative_to(folder).parts) and ",engine=" not in path.name
    ]
    if not found:
        raise InputError(f"{folder} holds no config file. Give a folder of .json files, or one of them.")
    return found


def open_file(path: Path, engine: Engine | None) -> Opened:
    kernel = kernel_of(path.name, TUNED_KERNELS.values())
    if kernel is None and engine is not None:
        kernel = TUNED_KERNELS["moe"]  # Its error shows what an engine's names look like.
    return _ours(path) if kernel is None else _engines(path, kernel, engine)


def static_faults(opened: Opened, sizes: Sequence[int], device_name: str) -> dict[int, tuple[int, str | None]]:
    """Returns each bucket's estimated shared memory, and its fault. An unknown device's memory is not judged."""
    device = devices.named(device_name)
    found = {}
    for size, config in opened.served(sizes).items():
        needed = max(opened.shared_bytes(each, device) for each in (config, *opened.kinds.get(size, {}).values()))
        fault = opened.fault(nearest(size, opened.configs), device_name)
        if fault is None and devices.is_known(device_name) and needed > device.arch.shared_bytes:
            fault = f"needs more than the {device.arch.shared_bytes} bytes that a block has"
        found[size] = needed, fault
    return found
