"""What a GPU is and can do. Importing this module does not import torch."""

from __future__ import annotations

import ctypes
import os
import re
from dataclasses import dataclass, replace
from functools import cache

from autotune.errors import InputError


@dataclass(frozen=True)
class Architecture:
    """Capabilities are listed facts, not "version at least": sm_120 is newer than sm_100 and can do less."""

    name: str
    shared_bytes: int  # for one block
    fp8_dtype: str | None = None  # the torch dtype that its matrix units take
    has_tma: bool = False
    has_dependent_launch: bool = False
    has_warpgroup_mma: bool = False  # matrix instructions of 64 rows that read shared memory
    has_tensor_memory: bool = False  # those keep their sums in a memory of their own

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def has_tails(self) -> bool:
        """Whether its matrix instructions round alike at any tile size, and with the operands swapped."""
        return self.has_warpgroup_mma and not self.has_tensor_memory


_E4M3 = "float8_e4m3fn"
_HOPPER = Architecture("sm_90", 232_448, _E4M3, has_tma=True, has_dependent_launch=True, has_warpgroup_mma=True)
ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture("sm_80", 166_912),
        Architecture("sm_86", 101_376),
        Architecture("sm_89", 101_376, _E4M3),
        _HOPPER,
        replace(_HOPPER, name="sm_100", has_tensor_memory=True),
        replace(_HOPPER, name="sm_103", has_tensor_memory=True),
        Architecture("sm_120", 101_376, _E4M3, has_tma=True, has_dependent_launch=True),
        Architecture("sm_121", 101_376, _E4M3, has_tma=True, has_dependent_launch=True),
        Architecture("gfx942", 65_536, "float8_e4m3fnuz"),
        Architecture("gfx950", 163_840, _E4M3),
    )
}


@dataclass(frozen=True)
class Device:
    name: str
    arch: Architecture
    processors: int
    cache_bytes: int = 50 << 20  # L2
    index: int | None = None  # None: not a GPU of this machine
    uuid: str | None = None  # as nvidia-smi takes it, which counts GPUs otherwise

    @property
    def is_interpreter(self) -> bool:
        return self.arch.name == "interpreter"

    @property
    def torch_name(self) -> str:
        return "cpu" if self.is_interpreter else f"cuda:{self.index}"


# It claims every capability, so that tests on a CPU walk the same code as the GPUs do.
INTERPRETER = Device("Triton interpreter", replace(ARCHITECTURES["sm_90"], name="interpreter"), 4, cache_bytes=0)

# A word of the product's name -> its architecture and processor count.
_PRODUCTS = {
    "A100": ("sm_80", 108), "A800": ("sm_80", 108), "A10G": ("sm_86", 80), "A40": ("sm_86", 84), "3090": ("sm_86", 82),
    "L4": ("sm_89", 58), "L20": ("sm_89", 92), "L40": ("sm_89", 142), "L40S": ("sm_89", 142), "4090": ("sm_89", 128),
    "H20": ("sm_90", 78), "H100": ("sm_90", 132), "H800": ("sm_90", 132), "H200": ("sm_90", 132),
    "GH200": ("sm_90", 132), "B200": ("sm_100", 148), "GB200": ("sm_100", 152), "B300": ("sm_103", 148),
    "GB300": ("sm_103", 152), "5090": ("sm_120", 170), "BLACKWELL": ("sm_120", 188), "GB10": ("sm_121", 48),
    "MI300X": ("gfx942", 304), "MI325X": ("gfx942", 304), "MI350X": ("gfx950", 256), "MI355X": ("gfx950", 256),
}  # fmt: skip


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _product(name: str) -> tuple[str, int] | None:
    return next((_PRODUCTS[word] for word in re.split(r"[\s_-]+", name.upper()) if word in _PRODUCTS), None)


def is_known(name: str) -> bool:
    return name in (*ARCHITECTURES, INTERPRETER.name) or _product(name) is not None


def named(name: str) -> Device:
    """A device that need not be here, from its product name or architecture.

    An unknown name is taken for a modest GPU with fp8, so that a plan can still be made for it.
    """
    if not name.strip():
        raise InputError('--device-name is empty. Give the name that nvidia-smi prints, such as "NVIDIA GB10".')
    if name == INTERPRETER.name:
        return INTERPRETER
    if name in ARCHITECTURES:
        return Device(name, ARCHITECTURES[name], 128)
    arch, processors = _product(name) or ("sm_89", 128)
    return Device(name, ARCHITECTURES[arch], processors)


@cache
def gpu(index: int) -> Device:
    import torch

    found = torch.cuda.get_device_properties(index)
    name = found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    unlisted = Architecture(
        name,
        getattr(found, "shared_memory_per_block_optin", 65_536),
        _E4M3 if not torch.version.hip and (found.major, found.minor) >= (8, 9) else None,
    )
    arch, uuid = ARCHITECTURES.get(name, unlisted), f"GPU-{found.uuid}" if hasattr(found, "uuid") else None
    return Device(found.name, arch, found.multi_processor_count, found.L2_cache_size, index, uuid)


def select(choice: str = "auto") -> Device:
    """The device for `--device`: auto, cpu, cuda or cuda:N. Only auto falls back to the interpreter."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", choice)
    if not match:
        raise InputError(f"--device {choice} is not a device. Use auto, cuda, cuda:N, or cpu for the interpreter.")
    if choice == "cpu" or (choice == "auto" and interpreting()):
        return INTERPRETER

    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        if choice == "auto":
            return INTERPRETER
        built = torch.version.cuda or torch.version.hip
        cause = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if built else "this torch is a CPU build"
        raise InputError(f"--device {choice}: no GPU was found ({cause}). Drop --device to rehearse on the CPU.")
    if interpreting():
        raise InputError(f"--device {choice} cannot be used while TRITON_INTERPRET is set. Unset it.")
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= count:
        raise InputError(f"--device {choice}: this machine has {count} GPU(s). Use cuda:0 to cuda:{count - 1}.")
    return gpu(index)


def select_kinds(choice: str) -> list[list[Device]]:
    """The same for `all`, or a list such as cuda:0,cuda:1. GPUs of one name stand together."""
    choices = [part.strip() for part in choice.split(",")]
    if choice == "all":
        import torch

        choices = [f"cuda:{index}" for index in range(0 if interpreting() else torch.cuda.device_count())] or ["auto"]
    found = list(dict.fromkeys(map(select, choices)))
    if len(choices) > 1 and (len(found) < len(choices) or INTERPRETER in found):
        raise InputError(f"--device {choice} must name each GPU once, and only GPUs. Use, for example, cuda:0,cuda:1.")
    return [[each for each in found if each.name == name] for name in dict.fromkeys(each.name for each in found)]


def driver_version(device: Device) -> str | None:
    if device.is_interpreter:
        return None
    if device.arch.is_amd:
        import torch

        return f"ROCm {torch.version.hip}"
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(version, len(version))
        nvml.nvmlShutdown()
    return version.value.decode() or None
