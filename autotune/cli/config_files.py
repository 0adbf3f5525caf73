"""Opens any config file, ours or an engine's, for `autotune verify`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from autotune import device as devices
from autotune.device import Device
from autotune.engines import files
from autotune.engines.engine import Engine
from autotune.engines.kernel import EngineKernel
from autotune.engines.kernel_target import EngineKernelTarget
from autotune.engines.names import Name, parse_name
from autotune.engines.planning import engine_target, named_layer
from autotune.errors import InputError, printable
from autotune.machine import installed_version
from autotune.models.files import Model
from autotune.models.split import Sizes, Split
from autotune.moe.formats import FORMATS
from autotune.problem import Config, flag
from autotune.registry import ENGINE_KERNELS, ENGINES, OPERATIONS
from autotune.store import folders, schema, winners
from autotune.store.listing import problem_of, stale_winners
from autotune.store.loader import nearest
from autotune.target import Target

# For an estimate of shared memory, a format that we cannot tune counts as one with elements of the same sizes.
_ALIKE = {"int8_w8a8": "fp8", "fp8_w8a8": "fp8", "fp8_w8a16": "int8_w8a16"}


@dataclass(frozen=True)
class Opened:
    kernel: str  # whose
    device_name: str
    configs: Mapping[int, Config]
    shared_bytes: Callable[[Config, Device], int]  # an estimate
    fault: Callable[[int, str], str | None]  # what would stop a bucket on the named GPU, besides shared memory
    target: Callable[[Model | None, Sizes], Target]
    other_sizes: Sequence[int] = ()  # an engine takes the nearest bucket, however far that is
    kinds: Mapping[int, Mapping[str, Config]] = field(default_factory=dict)  # of batch, that have their own config

    def served(self, sizes: Sequence[int] | None) -> dict[int, Config]:
        """At these sizes, or else at the file's buckets and at each standard one that it serves."""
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
    configs, kinds = dict[int, Config](), dict[int, Mapping[str, Config]]()
    if path.name != (name := folders.file_name(problem, file.device)):
        raise InputError(f"{path} would never be served: by its contents, its name must be {name}")
    file.require_made_for(problem, file.device)
    for bucket, entry in file.entries.items():
        try:
            configs[bucket], kinds[bucket] = entry.configs(problem)
        except InputError as error:
            raise InputError(f"{path}, bucket {bucket}: {error}") from None
    if not configs:
        raise InputError(f"{path} holds no config. If it is a choice of back end, `autotune compare` times it again.")

    def target(model: Model | None, given: Sizes) -> Target:
        """The file gives the shape. Flags may say what else it would be served to."""
        changes: Sizes = {name: given[name] for name in ("activation", "routing") if name in given}
        if unknown := changes.keys() - operation.flags.__annotations__.keys():
            raise InputError(f"{operation.name} has no {flag(min(unknown))}. Drop it.")
        return operation.target({**problem.shape(), **changes})

    def fault(bucket: int, device_name: str) -> str | None:
        obstacles = (
            problem.obstacle(each, devices.named(device_name)) for each in (configs[bucket], *kinds[bucket].values())
        )
        return next(filter(None, obstacles), None) if devices.is_known(device_name) else None

    return Opened(
        "autotune", file.device, configs, partial(operation.shared_bytes, problem), fault, target, kinds=kinds
    )


def _require_spelled_by(chosen: Engine, spelling: str | None, path: Path) -> None:
    if spelling not in (None, chosen.name):
        raise InputError(f"{path.name} is spelled as {spelling} spells it, so {chosen.name} would never load it.")


def _engine_of(path: Path, name: Name, chosen: Engine | None) -> Engine:
    if chosen is not None:
        _require_spelled_by(chosen, name.engine, path)
        return chosen
    by_folder = (each for each in ENGINES.values() if re.search(each.log_signs, f"{path.absolute().parent}/"))
    installed = (each for each in ENGINES.values() if installed_version(each.name))
    return ENGINES[name.engine] if name.engine else next(chain(by_folder, installed, ENGINES.values()))


def _engines(path: Path, chosen: Engine | None) -> Opened:
    name = parse_name(path.name)
    engine = _engine_of(path, name, chosen)
    name.require_asked_by(engine)
    configs, entries = files.read(path, engine), files.read_entries(path, engine)
    files.require_loadable(path, engine)
    weights = FORMATS.get(_ALIKE.get(name.dtype or "", name.dtype or ""), FORMATS["bf16"])
    scales = {"block_shape": name.block_shape} if name.block_shape else {"scales": "tensor"}
    problem = engine.problem(dtype=weights.name, **(scales if weights.quantises_rows else {}))  # type: ignore[arg-type]

    def target(model: Model | None, given: Sizes) -> Target:
        if name.is_down and len(engine.file_paths(problem, name.device)) == 1:
            raise InputError(f"{engine.title} reads a _down file only on a path that we cannot time. Use --static.")
        return engine_target(engine, named_layer(name, engine, model, given))

    def fault(bucket: int, device_name: str) -> str | None:
        return next(
            filter(None, (files.launch_fault(each, name, engine, device_name) for each in entries[bucket])), None
        )

    return Opened(
        kernel=engine.title,
        device_name=name.device,
        configs=configs,
        shared_bytes=lambda config, device: problem.least_shared_bytes(config),
        fault=fault,
        target=target,
        other_sizes=problem.buckets,
    )


def _further_kernels(path: Path, kernel: EngineKernel, chosen: Engine | None) -> Opened:
    named, configs = kernel.named(path.name), {}
    engine = named.engine
    _require_spelled_by(chosen or engine, engine.name, path)
    if (slug := engine.device_slug(named.device)) != named.device:
        raise InputError(f"{engine.title} calls this GPU {slug}, not {named.device}, so it would never load this file.")

    def target(model: Model | None, given: Sizes) -> EngineKernelTarget:
        if given:
            raise InputError(f"{kernel.name} has no {flag(min(given))}. Drop it.")
        return kernel.target(engine, kernel.named_layer(named, model, {}, Split()))

    problem = target(None, {}).problem
    entries = files.read_table(path, problem.other_keys)
    for bucket, entry in entries.items():
        try:
            configs[bucket] = problem.structures[0].from_entry(entry)
        except InputError as error:
            raise InputError(f"{path}, bucket {bucket}: {error}") from None
    files.require_loadable(path, engine)
    return Opened(
        kernel=engine.title,
        device_name=named.device,
        configs=configs,
        shared_bytes=lambda config, device: problem.least_shared_bytes(config),
        fault=lambda bucket, device_name: problem.entry_fault(entries[bucket], device_name),
        target=target,
        other_sizes=problem.buckets,
    )


def kernel_answer(path: Path) -> dict[str, Any] | None:
    """What can be said of a `@triton.autotune` kernel's file without a call. None for any other file."""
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
    """The config files under a folder, without the notes, choices and times that may lie beside them."""
    found = [
        path
        for path in sorted(folder.rglob("*.json"))
        if not {"missing", "choices", "runs"} & set(path.relative_to(folder).parts) and ",engine=" not in path.name
    ]
    if not found:
        raise InputError(f"{folder} holds no config file. Give a folder of .json files, or one of them.")
    return found


def open_file(path: Path, engine: Engine | None) -> Opened:
    for kernel in ENGINE_KERNELS.values():
        if path.name.startswith(kernel.prefix):
            return _further_kernels(path, kernel, engine)
    return _engines(path, engine) if engine or path.name.startswith("E=") else _ours(path)


def static_faults(opened: Opened, sizes: Sequence[int], device_name: str) -> dict[int, tuple[int, str | None]]:
    """Each bucket's estimate of shared memory, and what would stop it. An unknown device's memory is not judged."""
    device, found = devices.named(device_name), {}
    for size, config in opened.served(sizes).items():
        needed = max(opened.shared_bytes(each, device) for each in (config, *opened.kinds.get(size, {}).values()))
        fault = opened.fault(nearest(size, opened.configs), device_name)
        if fault is None and devices.is_known(device_name) and needed > device.arch.shared_bytes:
            fault = f"needs more than the {device.arch.shared_bytes} bytes that a block has"
        found[size] = needed, fault
    return found
