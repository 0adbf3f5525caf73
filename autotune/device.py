"""What a GPU is and can do. Importing this module does not import torch."""

import os
import re
from dataclasses import dataclass, replace
from functools import cache

from autotune.errors import InputError, printable
from autotune.log import log


@dataclass(frozen=True)
class Architecture:
    """Capabilities are listed facts, not "version at least": sm_120 is newer than sm_100 and can do less."""

    name: str
    shared_bytes: int  # for one block
    fp8_dtype: str | None = None  # the torch dtype that its tensor cores take
    has_tma: bool = False
    has_dependent_launch: bool = False
    has_wide_mma: bool = False  # matrix instructions of 64 rows that read shared memory
    has_tensor_memory: bool = False  # those keep their sums in a memory of their own
    unpacks_fp4: bool = False  # it has an instruction that widens e2m1

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def has_warpgroup_mma(self) -> bool:
        """Hopper's wgmma. Blackwell's wide instructions are others."""
        return self.has_wide_mma and not self.has_tensor_memory

    @property
    def has_tails(self) -> bool:
        """Whether its matrix instructions round alike at any tile size, and with the operands swapped."""
        return self.has_warpgroup_mma


_E4M3 = "float8_e4m3fn"
_HOPPER = Architecture("sm_90", 232_448, _E4M3, has_tma=True, has_dependent_launch=True, has_wide_mma=True)
ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture("sm_80", 166_912),
        Architecture("sm_86", 101_376),
        Architecture("sm_89", 101_376, _E4M3),
        _HOPPER,
        replace(_HOPPER, name="sm_100", has_tensor_memory=True, unpacks_fp4=True),
        replace(_HOPPER, name="sm_103", has_tensor_memory=True, unpacks_fp4=True),
        Architecture("sm_120", 101_376, _E4M3, has_tma=True, has_dependent_launch=True, unpacks_fp4=True),
        Architecture("sm_121", 101_376, _E4M3, has_tma=True, has_dependent_launch=True, unpacks_fp4=True),
        Architecture("gfx942", 65_536, "float8_e4m3fnuz"),
        Architecture("gfx950", 163_840, _E4M3, unpacks_fp4=True),
    )
}


@dataclass(frozen=True)
class Device:
    name: str
    arch: Architecture
    processors: int  # its SMs
    cache_bytes: int = 50 << 20  # L2
    index: int | None = None  # None: not a GPU of this machine
    uuid: str | None = None  # as NVML takes it, which counts GPUs otherwise

    @property
    def is_interpreter(self) -> bool:
        return self.arch.name == "interpreter"

    @property
    def torch_name(self) -> str:
        return "cpu" if self.is_interpreter else f"cuda:{self.index}"


# It claims every capability, so that tests on a CPU walk the same code as the GPUs do.
INTERPRETER = Device("Triton interpreter", replace(ARCHITECTURES["sm_90"], name="interpreter"), 4, cache_bytes=0)

# A word of the product's name -> its architecture, its SMs, and the most memory that it comes with, in GiB.
_PRODUCTS = {
    "A100": ("sm_80", 108, 80), "A800": ("sm_80", 108, 80),
    "A10G": ("sm_86", 80, 24), "A40": ("sm_86", 84, 48), "3090": ("sm_86", 82, 24),
    "L4": ("sm_89", 58, 24), "L20": ("sm_89", 92, 48), "L40": ("sm_89", 142, 48), "L40S": ("sm_89", 142, 48),
    "4090": ("sm_89", 128, 48),
    "H20": ("sm_90", 78, 141), "H100": ("sm_90", 132, 96), "H800": ("sm_90", 132, 96), "H200": ("sm_90", 132, 141),
    "GH200": ("sm_90", 132, 144),
    "B200": ("sm_100", 148, 192), "GB200": ("sm_100", 152, 192), "B300": ("sm_103", 148, 288),
    "GB300": ("sm_103", 152, 288),
    "5090": ("sm_120", 170, 32), "BLACKWELL": ("sm_120", 188, 96), "GB10": ("sm_121", 48, 128),
    "MI300X": ("gfx942", 304, 192), "MI325X": ("gfx942", 304, 256),
    "MI350X": ("gfx950", 256, 288), "MI355X": ("gfx950", 256, 288),
}  # fmt: skip
# What the driver calls the usual variant of a product, where that is not "NVIDIA" and the word.
_USUAL_NAMES = {
    "A100": "NVIDIA A100-SXM4-80GB", "A800": "NVIDIA A800-SXM4-80GB", "H100": "NVIDIA H100 80GB HBM3",
    "GH200": "NVIDIA GH200 480GB", "B300": "NVIDIA B300 SXM6 AC",
    "BLACKWELL": "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    **{word: f"NVIDIA GeForce RTX {word}" for word in ("3090", "4090", "5090")},
    **{word: f"AMD Instinct {word}" for word in _PRODUCTS if word.startswith("MI")},
}  # fmt: skip
_LONGEST_NAME = 96  # as NVML allows


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _product(name: str) -> tuple[str, int, int] | None:
    return next((_PRODUCTS[word] for word in re.split(r"[\s_-]+", name.upper()) if word in _PRODUCTS), None)


def most_memory_bytes(name: str) -> int | None:
    """The memory of the largest variant of this product, if we know the product."""
    return product[2] << 30 if (product := _product(name)) else None


def is_known(name: str) -> bool:
    return name in (*ARCHITECTURES, INTERPRETER.name) or _product(name) is not None


def named(name: str) -> Device:
    """A device that need not be here, from its product name or architecture.

    An unknown name is taken for a modest GPU with fp8, so that a plan can still be made for it.
    """
    if not (re.search(r"[A-Za-z0-9]", name) and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise InputError(
            f"{printable(name, _LONGEST_NAME)!r} is not the name of a GPU. Give --device-name the name that "
            'nvidia-smi prints, such as "NVIDIA GB10".'
        )
    if name == INTERPRETER.name:
        return INTERPRETER
    if name in ARCHITECTURES:
        return Device(name, ARCHITECTURES[name], 128)
    arch, processors, _ = _product(name) or ("sm_89", 128, 0)
    return Device(name, ARCHITECTURES[arch], processors)


@cache
def asked_for(name: str) -> Device:
    """The device of --device-name. Files go by the driver's name, so a product's short name stands for that."""
    word = re.sub(r"^((NVIDIA|AMD|GEFORCE|RTX|INSTINCT) +)*", "", name.strip().upper())
    if word in _PRODUCTS and (usual := _USUAL_NAMES.get(word, f"NVIDIA {word}")) != name:
        log.warning(
            'note: "%s" is taken for "%s". For another variant, give the name that nvidia-smi prints.', name, usual
        )
        name = usual
    return named(name)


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
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,9}))?", choice)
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
        raise InputError(
            f"--device {choice}: no GPU was found ({cause}). Drop --device to run on Triton's interpreter."
        )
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
