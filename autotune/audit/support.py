"""What runs where: the kernels that are compiled for every architecture, and the table of docs/support.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune import device as devices
from autotune.device import Device
from autotune.problem import Problem
from autotune.registry import OPERATIONS
from autotune.target import Target
from autotune.workers.compiler import Compiler
from autotune.workers.supervisor import Call, Death, Supervised, wait_for_any

COMPILED_FOR = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "sm_121", "gfx942")  # by the tests
_TIMEOUT_S = 600


def _samples() -> Iterator[tuple[Problem, Sequence[int]]]:
    for operation in OPERATIONS.values():
        yield from operation.samples().items()


def _target(problem: Problem) -> Target:
    return OPERATIONS[problem.op].target(problem)


@dataclass(frozen=True)
class Built:
    kernel: str
    shared_bytes: int
    fault: str | None


class Builder:
    """This works in a child, since compiling for an absent GPU replaces Triton's driver."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def is_spent(self) -> bool:
        return False

    def build(self, problem: Problem, size: int) -> tuple[int, str | None]:
        config = problem.default_config(size, self._device)
        outcome = Compiler(_target(problem), self._device).compile(config, [size])
        fault = problem.obstacle(config, self._device) or (outcome.failure.cause if outcome.failure else None)
        return outcome.shared_bytes or 0, fault


def compile_defaults(device: Device) -> Iterator[Built]:
    """Compiles each sample that the device does not refuse."""
    child = Supervised(Builder, (device,), {"TRITON_INTERPRET": "0"})
    try:
        for problem, sizes in _samples():
            for size in () if _target(problem).refusal(device) else sizes:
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
    for problem, _ in _samples():
        dtype = (
            "fp8" if "fp8" in problem.shape() else vars(problem).get("kv_dtype") or vars(problem).get("dtype", "any")
        )
        if "activation_dtype" in problem.shape():
            dtype = "4 bits by fp8"
        row = [f"`{problem.op}`", dtype]
        for arch in COMPILED_FOR:
            has_run = dtype in OPERATIONS[problem.op].has_run.get(arch, ())
            row.append("no" if _target(problem).refusal(devices.named(arch)) else "run" if has_run else "compiled only")
        if row not in rows:
            rows.append(row)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
