"""What else is on this machine: packages, the driver, and other users of a GPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, TypeVar

from autotune.device import Device

T = TypeVar("T")
_BUSY_PERCENT = 10


def installed_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _ask_nvml(question: Callable[[Any], T]) -> T | None:
    """None where there is no NVIDIA driver, or it does not answer this: a MIG slice has no utilisation, for one."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    return None


def driver_version(device: Device) -> str | None:
    if device.is_interpreter:
        return None
    if device.arch.is_amd:
        import torch

        return f"ROCm {torch.version.hip}"
    return _ask_nvml(lambda nvml: nvml.nvmlSystemGetDriverVersion())


def why_busy(device: Device) -> str | None:
    """A warning, if the GPU is at work or holds other processes. A container sees only its own processes."""
    if device.index is None or device.arch.is_amd:
        return None

    def handle(nvml: Any) -> Any:
        return (
            nvml.nvmlDeviceGetHandleByUUID(device.uuid)
            if device.uuid
            else nvml.nvmlDeviceGetHandleByIndex(device.index)
        )

    def describe(pid: int) -> str:
        name = _ask_nvml(lambda nvml: nvml.nvmlSystemGetProcessName(pid))
        return f"{os.path.basename(name or 'a process')} (pid {pid})"

    percent = _ask_nvml(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(handle(nvml)).gpu) or 0
    processes = _ask_nvml(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(handle(nvml))) or ()
    others = [describe(process.pid) for process in processes if process.pid != os.getpid()]
    if percent < _BUSY_PERCENT and not others:
        return None
    signs = [*([f"{percent}% busy"] if percent else []), *others]
    return f"{device.torch_name} is in use ({', '.join(signs)}). Work there spoils the times; tune on an idle GPU."
