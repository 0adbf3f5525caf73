"""What runs where: the kernels that are compiled for every architecture, and the table of docs/support.md."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from autotune import device as devices
from autotune.device import Device
from autotune.kernels.attention.problem import DecodeProblem, MLAProblem, VarlenProblem
from autotune.kernels.moe.problem import MoEProblem
from autotune.measure.compiler import Compiler
from autotune.measure.supervisor import Call, Death, Supervised, wait_for_any
from autotune.problem import Problem
from autotune.targets.ours import target_for

COMPILED_FOR = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "sm_121", "gfx942")  # by the tests
# Each problem, and sizes that between them reach each of its default structures and tiles.
SAMPLES: dict[Problem, tuple[int, ...]] = {
    MoEProblem(8, 4096, 7168, 2, "bf16"): (1, 64, 128, 4096),
    MoEProblem(128, 2048, 768, 8, "fp16"): (1, 64),
    MoEProblem(dtype="fp8"): (1, 8, 64, 1024, 4096),
    DecodeProblem(): (8,),
    DecodeProblem(8, 2, 512, page_size=32, dtype="fp16"): (8,),
    DecodeProblem(kv_dtype="fp8"): (8,),
    MLAProblem(): (8,),
    MLAProblem(latent=256, dtype="fp16"): (8,),
    MLAProblem(heads=128, kv_dtype="fp8"): (8,),
    VarlenProblem(head_dim=72): (1024,),
    VarlenProblem(16, 2, 256, causal=True, page_size=16, dtype="fp16"): (1024,),
    VarlenProblem(16, 2, 128, causal=True, page_size=16, kv_dtype="fp8"): (1024,),
}
# Where results have been checked on a real GPU.
_RUN = {"sm_90": dict.fromkeys(("moe", "decode", "mla", "varlen"), "bf16 fp16 fp8")}
_TIMEOUT_S = 600


@dataclass(frozen=True)
class Built:
    kernel: str
    shared_bytes: int
    fault: str | None


class Builder:
    """In a child, since compiling for an absent GPU replaces Triton's driver."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def is_spent(self) -> bool:
        return False

    def build(self, problem: Problem, size: int) -> tuple[int, str | None]:
        config = problem.default_config(size, self._device)
        outcome = Compiler(target_for(problem), self._device).compile(config, [size])
        fault = problem.obstacle(config, self._device) or (outcome.failure.cause if outcome.failure else None)
        return outcome.shared_bytes or 0, fault


def compile_defaults(device: Device) -> Iterator[Built]:
    """Each sample that the device does not refuse."""
    child = Supervised(Builder, (device,), {"TRITON_INTERPRET": "0"})
    try:
        for problem, sizes in SAMPLES.items():
            for size in () if target_for(problem).refusal(device) else sizes:
                child.submit(Call("build", (problem, size), _TIMEOUT_S))
        while child.calls:
            wait_for_any([child], 1.0)
            for call, result in child.poll():
                problem, size = call.args
                name = f"{problem.command().removeprefix('autotune ')} at {size}"
                yield Built(name, *((0, result.cause) if isinstance(result, Death) else result))
    finally:
        child.stop()


def table() -> str:
    rows = [["operation", "dtype", *COMPILED_FOR], ["---"] * (2 + len(COMPILED_FOR))]
    for problem in SAMPLES:
        dtype = vars(problem).get("kv_dtype") or vars(problem)["dtype"]
        row = [f"`{problem.op}`", dtype]
        for arch in COMPILED_FOR:
            has_run = dtype in _RUN.get(arch, {}).get(problem.op, "").split()
            row.append(
                "no" if target_for(problem).refusal(devices.named(arch)) else "run" if has_run else "compiled only"
            )
        rows.append(row)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
