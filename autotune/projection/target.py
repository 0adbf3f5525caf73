"""A projection as a target: its inputs, its reference, and the configs that are worth compiling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.backend import CallTarget, OwnKernels
from autotune.device import Device
from autotune.norm import target as norm
from autotune.norm.problem import WIDEST, NormProblem
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.projection.config import DirectConfig, HopperConfig, StreamedConfig, TiledConfig
from autotune.projection.kernels.launch import launch
from autotune.projection.kernels.matrix import LinearCall, norm_of, results_of
from autotune.projection.problem import LinearProblem
from autotune.runtime.checks import DTYPES
from autotune.target import ROUNDING, Case, Cost, Expected, Site

_FP8_DEVIATION = 32.0
_MOST_COPIES = 32
_ROWS_AT_ONCE = 1 << 13  # of the weights, in float32


def reference(problem: LinearProblem, call: LinearCall) -> list[Tensor]:
    """Returns the call's results in float32."""
    normed = norm.reference(before) if (before := norm_of(call)) else []
    x = normed[0] if normed else call.x.float()
    block_n, block_k = problem.scale_block
    products = []
    for first in range(0, problem.n, _ROWS_AT_ONCE):
        weights = call.weight[..., first : first + _ROWS_AT_ONCE, :].float()
        rows = first + torch.arange(weights.shape[-2], device=x.device)
        if call.weight_scale is not None:
            scales = call.weight_scale.float().reshape(cdiv(problem.n, block_n), -1)[rows // block_n]
            weights *= scales.repeat_interleave(block_k, 1)[:, : problem.k]
        products.append(torch.einsum("t...k,...nk->t...n", x, weights))
    return [torch.cat(products, -1) + (0 if call.bias is None else call.bias), *normed]


class _Kernels(OwnKernels):
    problem: LinearProblem
    results_of = results_of
    start = launch

    def refusal(self, device: Device) -> str | None:
        if self.problem.is_fp8 and device.arch.fp8_dtype is None:
            return (
                f"--dtype fp8 needs a GPU with fp8, which {device.name} ({device.arch.name}) lacks. Use --dtype bf16."
            )
        return None

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        if isinstance(config, DirectConfig):
            return self._direct_feasible(config, bucket, device)
        if isinstance(config, HopperConfig):
            return self._hopper_feasible(config, bucket, device)
        if isinstance(config, StreamedConfig):
            return self._streamed_feasible(config, bucket, device)
        assert isinstance(config, TiledConfig)
        has_better = bucket <= 8 and not self.problem.obstacle(HopperConfig(), device)
        return (
            not has_better
            and config.block_m == ceil_power_of_two(bucket, 16, 128)
            and (config.splits == 1 or config.splits <= 2 * self.problem.usual_splits(config, device))
            and config.block_k <= ceil_power_of_two(self.problem.k, 32)
            and 4 <= config.block_m * config.block_n / (32 * config.warps) <= 96
            and self.problem.shared_bytes(config) <= 0.9 * device.arch.shared_bytes
        )

    def _direct_feasible(self, config: DirectConfig, bucket: int, device: Device) -> bool:
        """It reads the weights once for each token."""
        p, threads = self.problem, 32 * config.warps
        is_small = p.n * p.k * (p.heads or 1) * p.weight_bytes * bucket <= 8 << 20
        if p.transposed or (bucket > 1 and not (is_small and bucket <= 8)):
            return False
        if device.is_interpreter:  # It pays by the program.
            return config.block_n >= 16
        registers = config.block_n * config.block_k * p.weight_bytes / (4 * threads)
        has_a_run_a_thread = config.block_k >= 8 * threads or config.warps == 1
        return has_a_run_a_thread and 4 <= registers <= 128 and p.k / 8 <= config.block_k < max(256, 2 * p.k)

    def _streamed_feasible(self, config: StreamedConfig, bucket: int, device: Device) -> bool:
        """Further groups only help to widen fp8, and splits only to fill the GPU."""
        p = self.problem
        steps, tiles = p.steps(config), cdiv(p.n, config.block_n)
        slots = device.processors * p.residents(config, device)
        return (
            config.block_m == ceil_power_of_two(bucket, 8)
            and config.groups <= (steps if p.is_fp8 else 1)
            and min(steps, max(3, 2 * config.groups)) <= config.stages < steps + 4
            and (config.splits == 1 or (tiles * config.splits <= slots and steps >= 4))
        )

    def _hopper_feasible(self, config: HopperConfig, bucket: int, device: Device) -> bool:
        p = self.problem
        steps = p.steps(config)
        registers = config.block_m * (config.block_n / 32 * (1 + p.is_fp8) + 2 / p.weight_bytes)  # sums and rows
        registers += config.block_n * (1 if config.in_shared else min(config.stages, steps))
        return (
            config.block_m == ceil_power_of_two(bucket, 8, 32)
            and registers <= min(255, 2048 / config.warps) - 32
            and (config.warps >= 4 or steps == 1)
            and (config.warps == 1 or steps < p.steps(replace(config, warps=config.warps // 2)))
            and min(2, steps) <= config.stages < steps + 2
            and (config.block_n == 16 or cdiv(p.n, config.block_n) * (p.heads or 1) >= device.processors)
        )


@dataclass(frozen=True)
class LinearTarget(CallTarget):
    problem: LinearProblem
    own_kernels = _Kernels
    is_steady: ClassVar[bool] = True

    @property
    def timed_kinds(self) -> Sequence[str]:
        return ("plain",) if self.problem.heads or self.problem.k > WIDEST else ("plain", "normed")

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("biased",)

    def usual_trials(self, buckets: int) -> int:
        return 15 + 5 * buckets

    @property
    def _bytes(self) -> int:
        p = self.problem
        return (p.heads or 1) * p.n * p.k * p.weight_bytes

    def _copies(self, cache_bytes: int) -> int:
        """The draws take turns with so many matrices that none of them is still in L2."""
        return max(1, min(_MOST_COPIES, cdiv(6 * cache_bytes, self._bytes)))

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        rows = 256 * size * (p.heads or 1) * (p.n + p.k)
        return self._bytes * self._copies(128 << 20) + 12 * (p.heads or 1) * min(p.n, _ROWS_AT_ONCE) * p.k + rows

    def miniature(self) -> "LinearTarget":
        p = self.problem
        return replace(self, problem=replace(p, n=min(p.n, 160), k=min(p.k, 256), heads=p.heads and min(p.heads, 2)))

    def _weights(self, copy: int, site: Site) -> tuple[Tensor, Tensor | None]:
        p = self.problem
        dtype = getattr(torch, site.device.arch.fp8_dtype or "float8_e4m3fn") if p.is_fp8 else DTYPES[p.dtype]
        shape = *filter(None, [p.heads]), *((p.k, p.n) if p.transposed else (p.n, p.k))
        values = site.randn(*shape, label=copy, dtype=torch.float16).clamp_(-6, 6)
        weight = values.mul_(_FP8_DEVIATION if p.is_fp8 else p.k**-0.5).to(dtype)
        scale = None
        if p.is_fp8:  # The scales differ widely, so that a wrong one shows.
            grid = map(cdiv, (p.n, p.k), p.scale_block)
            scale = site.randn(*grid, label=(copy, "scales")).clamp_(-2, 2).exp2() / (_FP8_DEVIATION * p.k**0.5)
        return weight.mT if p.transposed else weight, scale

    def call(self, case: Case, site: Site) -> LinearCall:
        p = self.problem
        copy = case.draw % self._copies(site.device.cache_bytes)
        if (p, copy) not in site.kept:
            site.kept[p, copy] = self._weights(copy, site)
        dtype = DTYPES[p.row_dtype]
        x = site.randn(case.size, *filter(None, [p.heads]), p.k, label=case, dtype=dtype)
        bias = site.randn(p.n, label="bias", dtype=dtype) if case.kind == "biased" else None
        call = LinearCall(x, *site.kept[p, copy], p.block_shape, bias, p.float32_out)  # type: ignore[call-arg]
        if case.kind != "normed":
            return call
        before = norm.seeded_call(NormProblem(p.k, dtype=p.row_dtype), case, site)
        return call._replace(x=before.x, norm_weight=before.weight, residual=before.residual)

    def updated(self, inputs: Any) -> Sequence[Tensor]:
        return norm.overwritten(self.backend, inputs)

    def expected(self, call: LinearCall) -> Sequence[Expected]:
        """A narrow result may be small by chance, and so it is allowed the error of a usual one too."""
        product, *normed = reference(self.problem, call)
        tolerance = ROUNDING[call.x.dtype]
        slack = product.new_full((1,), 2 * tolerance) if self.problem.n < 16 else None
        return [Expected(product, tolerance, slack), *(Expected(each, tolerance) for each in normed)]

    def cost(self, inputs: Any) -> Cost:
        x = self.backend.plain(inputs).x
        return Cost(self._bytes + x.nbytes, 2 * x.numel() * self.problem.n)
