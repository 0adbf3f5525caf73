"""What else is on this machine: packages, the driver, and other users of a GPU."""

import os
import re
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


def series(version: object) -> str | None:
    """Triton's releases of one series, such as 3.8, compile a kernel alike. None if the version is not known."""
    return ".".join(version.split(".")[:2]) if isinstance(version, str) else None


def triton_series() -> str:
    import triton

    return series(triton.__version__) or ""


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


def _handle(nvml: Any, device: Device) -> Any:
    if device.uuid is None:
        return nvml.nvmlDeviceGetHandleByIndex(device.index)
    return nvml.nvmlDeviceGetHandleByUUID(device.uuid.replace("GPU-", "MIG-") if "MIG" in device.name else device.uuid)


def free_bytes(device: Device) -> int | None:
    """Without making a context on the GPU, which would take some of them."""
    if device.index is None:
        return None
    if re.search(r"\b(GB10|Thor|Orin)\b", device.name):  # These share the host's memory, of which NVML knows nothing.
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _ask_nvml(lambda nvml: nvml.nvmlDeviceGetMemoryInfo(_handle(nvml, device)).free)


def why_busy(device: Device) -> str | None:
    """A warning, if the GPU is at work or holds other processes. A container sees only its own processes."""
    if device.index is None or device.arch.is_amd:
        return None

    def describe(pid: int) -> str:
        name = _ask_nvml(lambda nvml: nvml.nvmlSystemGetProcessName(pid))
        return f"{os.path.basename(name or 'a process')} (pid {pid})"

    percent = _ask_nvml(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(_handle(nvml, device)).gpu) or 0
    processes = _ask_nvml(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(_handle(nvml, device))) or ()
    others = [describe(process.pid) for process in processes if process.pid != os.getpid()]
    if percent < _BUSY_PERCENT and not others:
        return None
    signs = [*([f"{percent}% busy"] if percent else []), *others]
    return f"{device.torch_name} is in use ({', '.join(signs)}). Work there spoils the times; use an idle GPU."


def hopper_obstacle(device: Device) -> str | None:
    """Why our Gluon kernels cannot run."""
    if device.arch.name != "sm_90":
        return f"the structure hopper needs a Hopper GPU, which {device.name} is not"
    if tuple(map(int, triton_series().split("."))) < (3, 8):  # which cannot hand tuples of buffers to a warp group
        return "the structure hopper needs Triton 3.8 or later"
    return None
