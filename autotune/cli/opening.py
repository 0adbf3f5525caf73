"""Opens any config file, ours or an engine's, for `autotune verify`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune import device as devices
from autotune.cli import layers
from autotune.device import Device
from autotune.engines import files
from autotune.engines.problem import ENGINES, INTEGER_DTYPES
from autotune.errors import InputError
from autotune.kernels.attention.problem import AttentionProblem
from autotune.kernels.moe.config import DirectConfig
from autotune.kernels.moe.problem import MoEProblem
from autotune.kernels.problems import PROBLEMS
from autotune.machine import installed_version
from autotune.models.files import Model
from autotune.models.split import Sizes
from autotune.problem import Config
from autotune.store import places, schema
from autotune.store.catalogue import nearest
from autotune.store.inventory import problem_of
from autotune.targets.attention import AttentionTarget
from autotune.targets.base import Target
from autotune.targets.moe import MoETarget


@dataclass(frozen=True)
class Opened:
    kernel: str  # whose
    device_name: str
    configs: Mapping[int, Config]
    shared_bytes: Callable[[Config, Device], int]  # an estimate
    obstacle: Callable[[Config, Device], str | None]
    target: Callable[[Model | None, Sizes], Target]
    serves_all_sizes: bool = False  # an engine takes the nearest bucket, however far that is

    def served(self, sizes: Sequence[int] | None) -> dict[int, Config]:
        """At these sizes, or else at the file's buckets and at each standard one that it serves."""
        if sizes is None:
            sizes = [*self.configs, *(MoEProblem.buckets if self.serves_all_sizes else ())]
        elif not self.serves_all_sizes and (absent := set(sizes) - set(self.configs)):
            raise InputError(f"The file has no bucket {min(absent)}. It has: {', '.join(map(str, self.configs))}.")
        return {size: self.configs[nearest(size, self.configs)] for size in sorted(set(sizes))}


def _ours(path: Path) -> Opened:
    file = schema.read(path)
    if "engine" in file.shape:
        raise InputError(f"{path} only holds times. Give the file beside it whose name starts with E=.")
    if file.op not in PROBLEMS:
        raise InputError(f"{path} is for the kernel {file.op!r}, which is not one of ours.")
    configs, problem = {}, problem_of(file, PROBLEMS[file.op])
    assert isinstance(problem, MoEProblem | AttentionProblem)
    if path.name != (name := places.file_name(problem, file.device)):
        raise InputError(f"{path} would never be served: by its contents, its name must be {name}")
    for bucket, entry in file.entries.items():
        try:
            configs[bucket] = problem.parse_config(entry.config)
        except InputError as error:
            raise InputError(f"{path}, bucket {bucket}: {error}") from None
    if not configs:
        raise InputError(f"{path} holds no config.")

    def target(model: Model | None, given: Sizes) -> Target:
        if isinstance(problem, MoEProblem):
            return MoETarget(problem, given.get("routing", "uniform"))
        return AttentionTarget(problem)

    def shared_bytes(config: Config, device: Device) -> int:
        return 0 if isinstance(config, DirectConfig) else problem.shared_bytes(config, device)  # type: ignore[arg-type]

    return Opened("autotune", file.device, configs, shared_bytes, problem.obstacle, target)


def _engine_of(path: Path, name: files.Name, chosen: str | None) -> str:
    if chosen in ENGINES:
        if name.engine not in (None, chosen):
            raise InputError(f"{path.name} is spelled as {name.engine} spells it, so {chosen} would never load it.")
        return str(chosen)
    if name.engine or path.absolute().parent.name.startswith("triton_"):
        return name.engine or "sglang"
    return next((engine for engine in ENGINES if installed_version(engine)), "vllm")


def _engines(path: Path, chosen: str | None) -> Opened:
    name = files.parse_name(path.name)
    engine = _engine_of(path, name, chosen)
    name.require_asked_by(engine)
    # For the estimate only the sizes of the elements count.
    like = {"int8_w8a8": "fp8", "fp8_w8a8": "fp8", "fp8_w8a16": "int8_w8a16"}.get(name.dtype or "", name.dtype)
    dtype = like if like in ("fp8", *INTEGER_DTYPES) else "bf16"
    scales = {"block_shape": name.block_shape} if name.block_shape else {"scales": "tensor"}
    problem = ENGINES[engine](dtype=dtype, **(scales if dtype == "fp8" else {}))  # type: ignore[arg-type]

    def target(model: Model | None, given: Sizes) -> Target:
        if name.is_down and engine == "vllm":
            raise InputError("vLLM reads a _down file only on a path that we cannot time. Use --static.")
        return layers.named_layer(name, engine, model, given)

    return Opened(
        problem.title, name.device, files.read(path, engine),
        lambda config, device: problem.least_shared_bytes(config), problem.obstacle, target, serves_all_sizes=True,
    )  # fmt: skip


def open_file(path: Path, engine: str | None) -> Opened:
    is_engines = engine in ENGINES or path.name.startswith("E=")
    return _engines(path, engine) if is_engines else _ours(path)


def static_faults(opened: Opened, sizes: Sequence[int], device_name: str) -> dict[int, tuple[int, str | None]]:
    """Each bucket's estimate of shared memory, and what would stop it. An unknown device is not judged."""
    device, found = devices.named(device_name), {}
    for bucket, config in opened.served(sizes).items():
        needed, fault = opened.shared_bytes(config, device), opened.obstacle(config, device)
        if needed > device.arch.shared_bytes:
            fault = f"needs more than the {device.arch.shared_bytes} bytes that a block has"
        found[bucket] = needed, fault if devices.is_known(device_name) else None
    return found
