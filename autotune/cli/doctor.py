"""`autotune doctor`."""

import json
import platform
import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from autotune import device as devices
from autotune import machine
from autotune.compat.ptxas import settle_assembler
from autotune.device import ARCHITECTURES, Device
from autotune.engines.interfaces import first_changed
from autotune.errors import AutotuneError, InputError
from autotune.problem import suggest
from autotune.registry import ENGINES
from autotune.store import folders
from autotune.version import __version__

_IMPORT_TIMEOUT_S = 180.0


def _gpu(device: Device) -> dict[str, Any]:
    arch, assembler, faults = device.arch, settle_assembler(device.arch), []
    if assembler and not assembler.knows:
        faults.append(
            f"Nothing can be compiled: no ptxas here knows {arch.name}. Upgrade Triton, or set {assembler.variable} "
            "to the ptxas of a newer CUDA toolkit."
        )
    if arch.fp8_dtype is None:
        faults.append("fp8 weights and caches cannot run: it has no fp8 tensor cores.")
    if arch.name not in ARCHITECTURES:
        faults.append(f"{arch.name} is new to us, so only the portable paths are used.")
    here = {} if device.index is None else {"driver": machine.driver_version(device), "busy": machine.why_busy(device)}
    return {
        "name": device.name,
        "index": device.index,
        "capability": arch.name,
        "processors": device.processors,
        "shared_bytes": arch.shared_bytes,
        "fp8": arch.fp8_dtype,
        "tma": arch.has_tma,
        "dependent_launch": arch.has_dependent_launch,
        "ptxas": assembler and asdict(assembler),
        **here,
        "limits": faults,
    }


def _print_gpu(gpu: dict[str, Any]) -> None:
    def have(value: object) -> str:
        return "yes" if value is True else str(value or "no")

    is_here, ptxas = gpu["index"] is not None, gpu["ptxas"]
    print(f"\ncuda:{gpu['index']}: {gpu['name']}, {gpu['processors']} SMs" if is_here else f"\n{gpu['name']}")
    print(f"  capability {gpu['capability']}; {gpu['shared_bytes']} bytes of shared memory a block")
    print(f"  fp8: {have(gpu['fp8'])}; TMA: {have(gpu['tma'])}; dependent launch: {have(gpu['dependent_launch'])}")
    if ptxas:
        print(f"  ptxas: {ptxas['origin']}, which {'knows' if ptxas['knows'] else 'does not know'} {gpu['capability']}")
    if is_here:
        print(f"  driver {gpu['driver'] or 'unknown'}; {gpu['busy'] or 'no other process is seen on it'}")
    for limit in gpu["limits"]:
        print(f"  {limit}")


class _Inspector:
    """This works in a child, since an engine may print, or crash, while it is imported."""

    def is_spent(self) -> bool:
        return False

    def obstacle(self, name: str) -> str | None:
        from autotune.engines.plugin import Plugin, Switch, obstacle_of

        engine = ENGINES[name]
        hooks = Plugin(engine, Switch(is_measured=True)).hooks()
        changes = (
            f"{engine.title} keeps {hook.what}, because {why}" for hook in hooks if (why := first_changed(hook.needs))
        )
        return obstacle_of(engine) or "; ".join(changes) or None


def _plugins() -> dict[str, str | None]:
    """Returns, for each installed engine, why our plugin or one of its hooks would stay out, or None."""
    from autotune.workers.supervisor import Call, Death, Supervised, call_all

    children = {name: Supervised(_Inspector, (), {}) for name in ENGINES if machine.installed_version(name)}
    try:
        found = call_all({child: Call("obstacle", (name,), _IMPORT_TIMEOUT_S) for name, child in children.items()})
    finally:
        for child in children.values():
            child.stop()
    return {name: why.cause if isinstance(why := found[child], Death) else why for name, child in children.items()}


def _examine(absent: Device | None) -> dict[str, Any]:
    import torch

    gpus, no_gpu = [absent] if absent else [], None
    try:
        if absent is None and devices.select("cuda"):
            gpus = [devices.gpu(index) for index in range(torch.cuda.device_count())]
    except InputError as error:
        no_gpu = str(error).removeprefix("--device cuda").strip(": ").partition(". ")[0]
    others = {name: machine.installed_version(name) for name in ("triton", "optuna", "transformers", "ray")}
    return {
        "versions": {
            "autotune": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            **others,
        },
        "engines": {name: machine.installed_version(name) for name in ENGINES},
        "plugins": {} if absent else _plugins(),
        "folders": {str(folder): len(list(folder.glob("*.json"))) for folder in folders.search_path()},
        "gpus": [_gpu(gpu) for gpu in gpus],
        "no_gpu": no_gpu,
    }


def _print_machine(found: dict[str, Any]) -> None:
    for title in ("versions", "engines"):
        listed = (f"{name} {version or 'not installed'}" for name, version in found[title].items())
        print(f"{title.capitalize()}: {', '.join(listed)}")
    for name, why in found["plugins"].items():
        engine = ENGINES[name]
        print(
            f"The plugin for {engine.title} "
            + (f"would step aside: {why}." if why else f"works: set {engine.switch}=1.")
        )
    print("Config folders, first to last:")
    for folder, count in found["folders"].items():
        print(f"  {folder}: {count} file(s)")
    if found["no_gpu"]:
        print(f"\nTuning commands run a small shape on Triton's interpreter: {found['no_gpu']}.")
    for gpu in found["gpus"]:
        _print_gpu(gpu)
    sys.stdout.flush()


def doctor(
    arch: Annotated[
        str | None, Option(metavar="sm_121", help="Compile every kernel for a GPU that is not here.")
    ] = None,
    support_table: Annotated[bool, Option("--support-table", help="Print what runs where, as Markdown.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what this machine can run, and why not."""
    if arch is not None and arch not in ARCHITECTURES:
        raise InputError(f"--arch {arch} is not an architecture that we know. {suggest(arch, ARCHITECTURES)}")
    from autotune.audit import support

    if support_table:
        return print(support.table(), end="")
    absent = None if arch is None else devices.named(arch)
    found = _examine(absent)
    if not as_json:
        _print_machine(found)
    kernels = found["kernels"] = []
    for built in support.compile_defaults(absent) if absent else ():
        kernels.append(asdict(built))
        if not as_json:
            print(f"  {built.kernel}: {built.fault or f'compiles, with {built.shared_bytes} bytes shared'}", flush=True)
    if as_json:
        print(json.dumps(found, indent=2))
    if failed := sum(kernel["fault"] is not None for kernel in kernels):
        raise AutotuneError(f"{failed} of {len(kernels)} kernels do not compile for {arch}.")
