"""Tunes a Triton kernel of your own: python examples/rms_norm.py. docs/own-kernels.md explains it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

import autotune


@triton.jit
def kernel(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + at, mask=at < WIDTH, other=0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + 1e-6)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
        at = start + tl.arange(0, BLOCK)
        tl.store(out + row + at, tl.load(x + row + at, mask=at < WIDTH) * scale, mask=at < WIDTH)


@dataclass(frozen=True)
class Tiling(autotune.Config):
    block: int = autotune.one_of(256, 512, 1024, 2048, 4096, 8192, default=1024)
    warps: int = autotune.one_of(1, 2, 4, 8, 16, default=4)
    stages: int = autotune.one_of(1, 2, 3, 4, default=1)


@dataclass(frozen=True)
class RmsNorm(autotune.Problem):
    op, structures, buckets = "rms_norm", (Tiling,), (1, 64, 4096)
    width: int


def rms_norm(x: torch.Tensor, config: Tiling | None = None) -> torch.Tensor:
    config, out = config or autotune.lookup(RmsNorm(x.shape[1]), len(x)), torch.empty_like(x)
    kernel[(len(x),)](x, out, x.shape[1], config.block, config.stages, num_warps=config.warps)
    return out


@dataclass(frozen=True)
class RmsNormTarget(autotune.Target):
    problem: RmsNorm

    def inputs(self, case: autotune.Case, site: autotune.Site) -> torch.Tensor:
        return site.randn(case.size, self.problem.width, label=case, dtype=torch.float16) * 3

    def launch(self, inputs: torch.Tensor, config: Tiling, device: autotune.Device) -> torch.Tensor:
        return rms_norm(inputs, config)

    def reference(self, inputs: torch.Tensor, config: Tiling) -> autotune.Expected:
        return autotune.Expected(torch.rms_norm(inputs.float(), [self.problem.width], eps=1e-6), tolerance=0.002)


if __name__ == "__main__":  # the workers import this file
    result = autotune.tune(RmsNormTarget(RmsNorm(width=7168)))
    for winner in result.winners:
        print(f"{winner.bucket} rows: {winner.timing.time_us:.1f} us with {winner.config}")
    print(f"rms_norm(x) now runs with {result.path}")
