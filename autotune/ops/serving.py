"""Serves configs to the operations. Files are read once; serving never tunes, and never fails on a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from autotune import device as devices
from autotune.device import Device
from autotune.errors import InputError, summary
from autotune.kernels.recording import LOG
from autotune.machine import settle_assembler
from autotune.ops import shortcut
from autotune.problem import Config, Problem, ceil_power_of_two
from autotune.store import missing
from autotune.store.catalogue import Catalogue, Served, log

GivenConfig = Config | Mapping[str, Any] | None

_INTERPRETING = devices.interpreting()  # Triton, too, reads this once, when kernels are defined
_catalogues: dict[tuple[Problem, int | str], Catalogue] = {}
_served: dict[tuple[Problem, int, int | str], Served] = {}
_announced: set[Problem] = set()
_noted: set[tuple[Problem, str, int | None]] = set()
# By the problem's id, since hashing and comparing its fields is most of a lookup. Holding it keeps the id its own.
_looked_up: dict[tuple[int, int, int], tuple[Config, Problem]] = {}
_MOST_LOOKUPS = 1 << 16


def reload() -> None:
    """Read the config folders afresh at the next call. Graphs that are already captured keep their kernels."""
    _catalogues.clear()
    _served.clear()
    _looked_up.clear()
    _announced.clear()
    _noted.clear()
    shortcut.forget()


def _key(device: Device) -> int | str:
    return device.name if device.index is None else device.index


def _serve(problem: Problem, size: int, device: Device) -> Served:
    place = _key(device)
    if served := _served.get((problem, size, place)):
        return served
    if (problem, place) not in _catalogues:
        _catalogues[problem, place] = Catalogue(problem, device)
    catalogue = _catalogues[problem, place]
    served = _served[problem, size, place] = catalogue.serve(size)
    gap = problem, device.name, problem.reach_needed(size)
    if served.path is None and problem.is_ours and gap not in _noted:
        _noted.add(gap)
        missing.note(problem, device.name, size)
    if served.path is None and not catalogue.faults and problem not in _announced:
        _announced.add(problem)
        log.warning(
            "autotune: no tuned config for %d %s of this shape on %s; using the default. To tune: %s",
            size, problem.bucket_unit, device.name, problem.command(size),
        )  # fmt: skip
    return served


def sizes_that_differ(kind: type[Problem], largest: int | None) -> list[int]:
    """Sizes that between them reach each config served up to `largest`, for all such problems served so far."""
    tuned = [each.tuned for (problem, _), each in _catalogues.items() if type(problem) is kind and each.tuned]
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


def lookup(problem: Problem, bucket: int, *, device: Device | torch.device | str | None = None) -> Config:
    """The config that would be served for this many tokens (or requests), by default on the current GPU."""
    if not isinstance(bucket, int) or bucket < 0:
        raise InputError(f"bucket is {bucket!r}. Give a whole number of tokens or requests.")
    current = torch.cuda.current_device() if _has_many_gpus() else 0
    key = id(problem), bucket, current
    if device is None and (known := _looked_up.get(key)):
        return known[0]
    if not isinstance(problem, Problem):
        raise InputError(f"problem is a {type(problem).__name__}. Give a problem, such as autotune.MoEProblem(...).")
    if device is not None:
        return _serve(problem, bucket, device if isinstance(device, Device) else devices.select(str(device))).config
    config = _serve(problem, bucket, _default_device(current)).config
    if len(_looked_up) >= _MOST_LOOKUPS:
        _looked_up.clear()
    _looked_up[key] = config, problem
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


def run(problem: Problem, size: int, device: Device, given: GivenConfig, launch: Callable[[Config], None]) -> None:
    """Launch on `device`, with the given config or else the first stored one that launches."""
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return run(problem, size, device, given, launch)
    settle_assembler(device.arch)
    if given is not None:
        return launch(_checked(problem, given, device))
    while (served := _serve(problem, size, device)).path is not None:
        try:
            return launch(served.config)
        except torch.OutOfMemoryError:
            raise  # no fault of the config
        except Exception as error:
            _catalogues[problem, _key(device)].withdraw(served, summary(error))
            _served.clear()
            _looked_up.clear()
            if noted := LOG.get():
                noted.launches.clear()
    return launch(served.config)
