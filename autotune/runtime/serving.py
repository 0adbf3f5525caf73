"""Serves configs to the operations. Files are read once; serving never tunes, and never fails on a file."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from autotune import device as devices
from autotune.compat.ptxas import settle_assembler
from autotune.device import Device
from autotune.errors import InputError, machine_fault, printable, summary
from autotune.log import log
from autotune.machine import triton_series
from autotune.problem import Config, Problem, ceil_power_of_two
from autotune.runtime import launch_cache
from autotune.store import missing
from autotune.store.loader import Loader, Served

GivenConfig = Config | Mapping[str, Any] | None

_INTERPRETING = devices.interpreting()  # Triton, too, reads this once, when kernels are defined
_loaders: dict[tuple[Problem, int | str], Loader] = {}
_served: dict[tuple[Problem, int, int | str], Served] = {}
_announced: set[Problem] = set()
_noted: set[tuple[Problem, str, int | None]] = set()
_looked_up: dict[tuple[Problem, int, int], Config] = {}
_MOST_LOOKUPS = 1 << 16


def reload() -> None:
    """Read the config folders afresh at the next call. Graphs that are already captured keep their kernels."""
    _loaders.clear()
    _served.clear()
    _looked_up.clear()
    _announced.clear()
    _noted.clear()
    launch_cache.forget()


def _key(device: Device) -> int | str:
    return device.name if device.index is None else device.index


def _source(served: Served) -> str:
    if served.entry is None:
        return "the default"
    if served.entry.suits(triton_series()):
        return "that of a like shape"
    return f"one that was tuned under Triton {printable(served.entry.provenance.triton, 20)}"


def _serve(problem: Problem, size: int, device: Device) -> Served:
    place = _key(device)
    if served := _served.get((problem, size, place)):
        return served
    if (problem, place) not in _loaders:
        _loaders[problem, place] = Loader(problem, device)
    loader = _loaders[problem, place]
    served = _served[problem, size, place] = loader.serve(size)
    gap = problem, device.name, problem.reach_needed(size)
    if not served.is_tuned and problem.is_ours and gap not in _noted:
        _noted.add(gap)
        missing.note(problem, device.name, size)
    if not served.is_tuned and not loader.faults and problem not in _announced:
        _announced.add(problem)
        log.warning(
            f"autotune: no tuned config for {size} {problem.bucket_unit} of this shape on {device.name}; "
            f"using {_source(served)}. To tune: {problem.command(size)}"
        )
    return served


def has_served(problem: Problem) -> bool:
    return any(served == problem for served, _ in _loaders)


def sizes_that_differ(kind: type[Problem], largest: int | None) -> list[int]:
    """Returns sizes that between them reach each config served up to `largest`, for all such problems served so far."""
    tuned = [each.tuned for (problem, _), each in _loaders.items() if type(problem) is kind and each.tuned]
    sizes = {*kind.buckets, *(bucket for buckets in tuned for bucket in buckets)}
    largest = largest or max(sizes)
    sizes |= {2 * buckets[-1] + extra for buckets in tuned for extra in (0, 1)}  # where a file's reach ends
    sizes |= {1 << bit for bit in range(ceil_power_of_two(largest).bit_length()) if 1 << bit > max(kind.buckets)}
    return sorted({min(size, largest) for size in sizes}, reverse=True)


@cache
def _has_many_gpus() -> bool:
    return not _INTERPRETING and torch.cuda.is_available() and torch.cuda.device_count() > 1


@cache
def _default_device(current: int) -> Device:
    """Chosen once for each current GPU: a launcher may make its problem anew at every call."""
    return devices.select()


def lookup_now(problem: Problem, bucket: int, device: Device | torch.device | str | None) -> Config:
    if not isinstance(bucket, int) or not 0 <= bucket < 1 << 62:
        raise InputError(f"bucket is {printable(bucket)}. Give a whole number of tokens or requests.")
    if device is not None:
        return _serve(problem, bucket, device if isinstance(device, Device) else devices.select(str(device))).config
    current = torch.cuda.current_device() if _has_many_gpus() else 0
    if (config := _looked_up.get((problem, bucket, current))) is None:
        if len(_looked_up) >= _MOST_LOOKUPS:
            _looked_up.clear()
        config = _looked_up[problem, bucket, current] = _serve(problem, bucket, _default_device(current)).config
    return config


def can_run_on(tensor: torch.Tensor) -> bool:
    return _INTERPRETING or tensor.is_cuda


def device_of(name: str, tensor: torch.Tensor) -> Device:
    if _INTERPRETING:
        return devices.INTERPRETER
    if not tensor.is_cuda:
        raise InputError(
            f"{name} is on {tensor.device}. Move it to a GPU, or set TRITON_INTERPRET=1 before Triton is imported."
        )
    return devices.gpu(tensor.get_device())


def _checked(problem: Problem, given: Config | Mapping[str, Any], device: Device) -> Config:
    if not isinstance(given, (Mapping, *problem.structures)):
        raise InputError(f"config is a {type(given).__name__}. Give None, a dict, or what autotune.lookup returns.")
    try:
        config = given if isinstance(given, Config) else problem.parse_config(given)
    except InputError as error:
        raise InputError(f"config: {error}") from None
    if obstacle := problem.obstacle(config, device):
        raise InputError(f"config: {obstacle}.")
    return config


def run(
    problem: Problem,
    size: int,
    device: Device,
    given: GivenConfig,
    launch: Callable[[Config], None],
    kind: str | None = None,
) -> None:
    """Launch with the given config, or else the first that launches: a stored one, the default, the portable one."""
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return run(problem, size, device, given, launch, kind)
    settle_assembler(device.arch)
    if given is not None:
        return launch(_checked(problem, given, device))
    while True:
        served = _serve(problem, size, device)
        try:
            return launch(served.at(kind))
        except Exception as error:
            loader = _loaders[problem, _key(device)]
            if isinstance(error, torch.OutOfMemoryError) or machine_fault(error) or not loader.can_withdraw(served):
                raise  # no fault of the config, or there is no other
            loader.withdraw(served, summary(error))
            _served.clear()
            _looked_up.clear()
