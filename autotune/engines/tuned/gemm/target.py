"""A dense block-fp8 layer as a target: its inputs and its reference."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.device import Device
from autotune.engines.tuned.gemm.config_file import DenseFile
from autotune.engines.tuned.gemm.problem import GemmConfig, GemmProblem, SglangGemmConfig
from autotune.engines.tuned.target import UNCACHED_BYTES, TunedTarget
from autotune.moe.formats.base import staggered_scales
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.runtime.checks import DTYPES
from autotune.target import Case, Cost, Expected, Site

_DEVIATION = 32.0
_MOST_SPLIT_TOKENS = 64  # SGLang compiles the sum of the parts anew for each count of tokens
_PIECE = 64  # outputs that are judged together


class Operands(NamedTuple):
    x: Tensor  # [tokens, k]
    weights: Tensor  # [n, k]
    x_scales: Tensor
    weight_scales: Tensor


def _quantised(shape: tuple[int, int], block: tuple[int, int], site: Site, label: object) -> tuple[Tensor, Tensor]:
    values = site.randn(*shape, label=label, dtype=torch.bfloat16).mul_(_DEVIATION)
    scales = staggered_scales((1, *shape), block, _DEVIATION, site, site.generator(label))[0]
    return values.to(getattr(torch, str(site.device.arch.fp8_dtype))), scales


def _restored(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = values.shape
    return values.float().mul_(scales.repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)[:, :columns])


@dataclass(frozen=True)
class GemmTarget(TunedTarget):
    problem: GemmProblem

    def passed_over(self, device: Device) -> str | None:
        p = self.problem
        return (preferred := p.preferred_kernels(device)) and (
            f"on {device.name}, {p.host.title} would not run this kernel: it prefers {preferred}, for which there is "
            f"no such file. {p.forcing_flag} forces it, but may be slower."
        )

    def refusal(self, device: Device) -> str | None:
        if device.arch.fp8_dtype is None:
            return f"This kernel needs fp8 tensor cores, which {device.name} lacks. No engine runs it there."
        return None

    def unready(self, device: Device) -> str | None:
        if self.problem.host.name == "vllm" and os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0"):
            return "With VLLM_BATCH_INVARIANT, vLLM reads no file for this kernel. Unset it."
        return super().unready(device)

    def shelf(self, device: Device, out: Path | None) -> DenseFile:
        return DenseFile(self.problem, device, out)

    def usual_trials(self, buckets: int) -> int:
        return 30 + 8 * buckets

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        return UNCACHED_BYTES + 11 * p.n * p.k + size * (24 * p.k + 16 * p.n)  # most of it for the reference

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        assert isinstance(config, GemmConfig)
        p = self.problem
        if isinstance(config, SglangGemmConfig):
            if config.split_k > (p.k // config.block_k if bucket <= _MOST_SPLIT_TOKENS else 1):
                return False
            if device.arch.is_amd and config.block_k < p.block_shape[1]:  # its loader would raise it
                return False
        return (
            p.least_shared_bytes(config) <= device.arch.shared_bytes
            and 2 * config.block_m * config.block_n <= 255 * 32 * (config.warps or 4)  # registers
            and config.block_m <= ceil_power_of_two(bucket, low=64)
            and 64 * config.block_m >= min(bucket, 4096)
            and config.block_k >= min(64, p.block_shape[1])
        )

    def inputs(self, case: Case, site: Site) -> Operands:
        """A model reads each layer's weights once in a step, so the draws take turns with copies of them."""
        p = self.problem
        if (name := ("weights", case.draw % cdiv(UNCACHED_BYTES, p.n * p.k))) not in site.kept:
            site.kept[name] = _quantised((p.n, p.k), p.block_shape, site, name)
        (x, x_scales), (weights, scales) = (
            _quantised((case.size, p.k), (1, p.block_shape[1]), site, case),
            site.kept[name],
        )
        return Operands(x, weights, x_scales * p.k**0.5, scales)

    def launch(self, inputs: Operands, config: Any, device: Device) -> Tensor:
        p = self.problem
        return p.adapter().multiply((*inputs, list(p.block_shape), DTYPES[p.dtype]), *config.to_entries())

    def reference(self, inputs: Operands, config: Config) -> Expected:
        p = self.problem
        x = _restored(inputs.x, inputs.x_scales, (1, p.block_shape[1]))
        product = x @ _restored(inputs.weights, inputs.weight_scales, p.block_shape).T
        return Expected(product, 8e-3, pieces=1 if p.n % _PIECE else p.n // _PIECE)

    def cost(self, inputs: Operands) -> Cost:
        p, tokens = self.problem, len(inputs.x)
        return Cost(p.n * p.k + tokens * (p.k + 2 * p.n), 2 * tokens * p.n * p.k, is_fp8=True)
