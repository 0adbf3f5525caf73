"""A small target that doubles rows, and breaks in whichever way its config says."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
import triton
import triton.language as tl

from autotune.problem import Config, Problem, one_of
from autotune.target import Cost, Expected, Target

FAULTS = (
    "none",
    "wrong",
    "unwritten",
    "wrong_when_odd",
    "refused",
    "abort",
    "compile_hang",
    "shared",
    "hang",
    "illegal",
)


@dataclass(frozen=True)
class Choice(Config):
    fault: str = one_of(*FAULTS, default="none")
    variant: int = one_of(*range(12), default=0)


@dataclass(frozen=True)
class Doubling(Problem):
    op: ClassVar[str] = "doubling"
    structures: ClassVar = (Choice,)
    buckets: ClassVar = (4, 16)
    width: int = 64
    default_fault: str | None = None

    def default_config(self, size, device):
        return Choice(self.default_fault or "none")


@triton.jit
def double(x, out, far, FAULT: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.static_assert(FAULT != "refused", "this one does not compile")
    values = 2 * tl.load(x + at)
    if FAULT == "wrong":
        values *= 1.05
    if FAULT == "wrong_when_odd":
        values += tl.num_programs(0) % 2
    if FAULT == "hang":
        while tl.load(x, volatile=True) != 12345.0:
            pass
    if FAULT == "illegal":
        tl.store(out + at + far, values)
    if FAULT == "shared":
        tile = tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 256)[None, :]
        total = tl.zeros((128, 128), tl.float32)
        for k in tl.range(0, far, 32768, num_stages=4):
            left, right = x.to(tl.pointer_type(tl.float16)) + tile + k, out.to(tl.pointer_type(tl.float16)) + tile + k
            total = tl.dot(tl.load(left), tl.trans(tl.load(right)), total)
        values += tl.sum(total)
    tl.store(out + at, values, mask=(at > 0) | (FAULT != "unwritten"))


@dataclass(frozen=True)
class Broken(Target):
    problem: Doubling
    space: Path
    rehearsal_buckets: ClassVar = Doubling.buckets
    pause_s: float = 0.0  # for each compile, so that a run can be interrupted half way

    @property
    def space_file(self):
        return self.space

    def inputs(self, case, site):
        return torch.randn((case.size, 64), device=site.tensors, generator=site.generator(case))

    def launch(self, inputs, config, device):
        if inputs.is_meta:
            if config.fault == "abort":
                print("LLVM ERROR: deliberately", flush=True)
                os.abort()
            time.sleep(1000 if config.fault == "compile_hang" else self.pause_s)
        elif not inputs.is_cuda and config.fault == "none" and config.variant == 0:
            time.sleep(0.2)  # on the interpreter, the default is the slowest
        out = torch.empty_like(inputs)
        double[(len(inputs),)](inputs, out, 1 << 42, config.fault, num_warps=8 if config.fault == "shared" else 2)
        return out

    def reference(self, inputs, config):
        return Expected(2 * inputs, 0.01)

    def cost(self, inputs):
        return Cost(2 * inputs.nbytes, inputs.numel())


def broken(folder, faults, variants=(1,), pause_s=0.0, **problem):
    space = Path(folder, "space.toml")
    space.write_text(f"[kernel]\nfault = {list(faults)}\nvariant = {list(variants)}\n")
    return Broken(Doubling(**problem), space, pause_s)


def command():
    """Tunes as a command would, for tests that need a process to signal."""
    from autotune import cli
    from autotune.cli.options import Shared
    from autotune.cli.tuning import run_jobs

    target = broken(sys.argv[1], ["none"], range(1, 11), 0.3)
    cli.app = lambda: run_jobs({target: None}, Shared(trials=10, jobs=1, as_json=True))
    cli.main()
