"""Finds an assembler that knows the GPU. Triton ships its own ptxas, which may be older than the GPU."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autotune.device import Architecture


@dataclass(frozen=True)
class Assembler:
    path: str
    origin: str  # "Triton's own", "the system toolkit's", or the variable that names it
    knows: bool  # the architecture
    variable: str


def _knows(path: str, arch: Architecture) -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        manual = subprocess.run([path, "--help"], capture_output=True, text=True, timeout=20, check=True).stdout
        return bool(re.search(rf"\b{arch.name}a?\b", manual))
    return False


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
