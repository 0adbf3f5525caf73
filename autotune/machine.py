"""What else is on this machine: packages, other users of a GPU, and an assembler that knows it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from autotune.device import Architecture, Device

_BUSY_PERCENT = 10


def installed_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    return ""


@dataclass(frozen=True)
class Load:
    percent: int | None  # None where the driver does not say
    processes: list[str]  # but this one. A container sees only its own


def load(device: Device) -> Load:
    if device.index is None or device.arch.is_amd:
        return Load(None, [])
    query = "nvidia-smi", f"--id={device.uuid or device.index}", "--format=csv,noheader,nounits"
    percent = _output(*query, "--query-gpu=utilization.gpu").strip()
    rows = (line.split(", ", 1) for line in _output(*query, "--query-compute-apps=pid,name").splitlines())
    others = [f"{Path(row[1]).name} (pid {row[0]})" for row in rows if len(row) == 2 and row[0] != str(os.getpid())]
    return Load(int(percent) if percent.isdigit() else None, others)


def why_busy(device: Device) -> str | None:
    found = load(device)
    if (found.percent or 0) < _BUSY_PERCENT and not found.processes:
        return None
    signs = [*([f"{found.percent}% busy"] if found.percent else []), *found.processes]
    return f"{device.torch_name} is in use ({', '.join(signs)}). Work there spoils the times; tune on an idle GPU."


@dataclass(frozen=True)
class Assembler:
    path: str
    origin: str  # "Triton's own", "the system toolkit's", or the variable that names it
    knows: bool  # the architecture
    variable: str


def _knows(path: str, arch: Architecture) -> bool:
    return bool(re.search(rf"\b{arch.name}a?\b", _output(path, "--help")))


@cache
def settle_assembler(arch: Architecture) -> Assembler | None:
    """Where Triton's ptxas is too old for this GPU, and the user chose none, has Triton use the system toolkit's."""
    if not arch.name.startswith("sm_"):
        return None
    try:
        from triton.backends.nvidia import compiler

        path = compiler.get_ptxas(int(arch.name.removeprefix("sm_"))).path
    except (ImportError, AttributeError, RuntimeError):  # serving calls this; Triton will say what it lacks
        return None
    variables = "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_PTXAS_PATH"  # Triton reads one of them for each architecture
    named = next((name for name in variables if os.environ.get(name) == path), None)
    variable = named or variables["blackwell" not in Path(path).name]
    own = Assembler(path, f"from {named}" if named else "Triton's own", _knows(path, arch), variable)
    if own.knows or any(map(os.environ.get, variables)):
        return own
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    for other in (shutil.which("ptxas"), *(f"{home}/bin/ptxas" for home in homes if home)):
        if other and _knows(other, arch):
            os.environ[variable] = other
            return Assembler(other, "the system toolkit's", True, variable)
    return own
