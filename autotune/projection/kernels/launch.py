"""Starts a projection's kernel, and before it the norm's where the two are not one."""

from typing import Any

import torch
from torch import Tensor

from autotune.compat.kernel_steps import suits_tma
from autotune.device import Device
from autotune.norm import kernel as norm
from autotune.norm.problem import NormProblem
from autotune.problem import Config, cdiv
from autotune.projection.config import DirectConfig, HopperConfig, StreamedConfig, TiledConfig
from autotune.projection.kernels.direct import project_directly
from autotune.projection.kernels.matrix import LinearCall, Matrix, norm_of
from autotune.projection.kernels.tiled import ADDED, add_splits, project_in_tiles
from autotune.projection.problem import CHUNK_BYTES, LinearProblem
from autotune.runtime.launching import cacheable, scratch, start, token_and_head_strides
from autotune.runtime.registers import share_out

_HELD_REGISTERS = 128  # of a thread, for the weights that `direct` loads before its wait
_MOST_HELD = 8  # blocks


def _suits_hopper(call: LinearCall) -> bool:
    """Its loads take 16 bytes each, and Triton knows that of a stride only if it is a multiple of 16."""
    strides = *token_and_head_strides(call.x), *call.weight.stride()[:-1]
    return suits_tma(call.weight) and all(
        number % 16 == 0 for number in (call.x.data_ptr(), call.weight.data_ptr(), *strides)
    )


def _common(problem: LinearProblem, call: LinearCall, out: Tensor) -> dict[str, Any]:
    x_stride, x_head_stride = token_and_head_strides(call.x)
    tensors = {"x": call.x, "w": call.weight, "scale": call.weight_scale, "bias": call.bias, "out": out}
    sizes = {"tokens": len(call.x), "x_stride": x_stride, "x_head_stride": x_head_stride}
    return {**tensors, **sizes, "MATRIX": Matrix.of(problem, call)}


def _programs(problem: LinearProblem, tokens: int, block_m: int, block_n: int) -> int:
    return cdiv(tokens, block_m) * (problem.heads or 1) * cdiv(problem.n, block_n)


def _start_direct(
    problem: LinearProblem,
    call: LinearCall,
    config: DirectConfig,
    overlap: bool,
    out: Tensor,
    normed: Tensor | None = None,
    summed: Tensor | None = None,
) -> None:
    tokens, before = len(call.x), norm_of(call)
    registers = config.block_n * config.block_k * problem.weight_bytes / (4 * 32 * config.warps)  # of one block
    start(
        project_directly,
        _programs(problem, tokens, 1, config.block_n) + (tokens if before else 0),
        **_common(problem, call, out),
        norm_weight=call.norm_weight,
        residual=call.residual,
        addend=call.addend,
        normed=normed,
        summed=summed,
        NORM=before and norm.Norm.of(before),
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        HELD=max(1, min(cdiv(problem.k, config.block_k), int(_HELD_REGISTERS / registers), _MOST_HELD)),
        PDL=overlap,
        warps=config.warps,
        overlap=overlap,
    )


def _start_streamed(
    problem: LinearProblem, config: StreamedConfig, device: Device, programs: int, named: dict[str, Any]
) -> None:
    """Where two programs fit an SM, one of them can be the next launch's."""
    from autotune.projection.kernels import streamed  # Importing Gluon takes a while.

    steps = problem.steps(config)
    registers = share_out(config.groups, [config.loader_registers], problem.residents(config, device))
    stream = streamed.Stream(
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        stages=min(config.stages, steps),
        groups=config.groups,
        splits=config.splits,
        steps=steps,
        registers=registers.further,
    )
    named = {**named, "w": streamed.describe(named["w"], stream)}
    del named["x_head_stride"]
    start(streamed.project_streamed, programs, **named, STREAM=stream, warps=4, registers=registers.at_launch)


def _start_tiles(
    problem: LinearProblem, call: LinearCall, config: TiledConfig | StreamedConfig, device: Device, out: Tensor
) -> None:
    overlap = device.arch.has_dependent_launch
    parts = scratch(out, (config.splits, *out.shape), torch.float32) if config.splits > 1 else out
    common = {**_common(problem, call, parts), "overlap": overlap}
    shared = {**common, "SPLITS": config.splits, "PDL": overlap}
    programs = _programs(problem, len(call.x), config.block_m, config.block_n) * config.splits
    if isinstance(config, StreamedConfig):
        _start_streamed(problem, config, device, programs, common)
    else:
        tiled = {**shared, "BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k}
        start(project_in_tiles, programs, **tiled, warps=config.warps, stages=config.stages)
    if config.splits > 1:
        start(add_splits, cdiv(out.numel(), ADDED.value), **{**shared, "parts": parts, "out": out}, warps=4)


def _start_hopper(problem: LinearProblem, call: LinearCall, config: HopperConfig, out: Tensor) -> None:
    from autotune.projection.kernels.hopper import Tiling, project_on_hopper  # Importing Gluon takes a while.

    chunk, steps = CHUNK_BYTES // problem.weight_bytes, problem.steps(config)
    row_registers = chunk * config.block_m // 64  # of a thread, in one step
    tiling = Tiling(
        block_m=config.block_m,
        block_n=config.block_n,
        chunk=chunk,
        warps=config.warps,
        steps=steps,
        stages=min(config.stages, steps),
        in_shared=config.in_shared,
        rows_ahead=max(1, (64 if config.warps < 16 else 32) // row_registers),
    )
    programs = _programs(problem, len(call.x), config.block_m, config.block_n)
    start(project_on_hopper, programs, **_common(problem, call, out), TILING=tiling, warps=config.warps, overlap=True)


@cacheable
def _start(problem: LinearProblem, call: LinearCall, config: Config, device: Device, *results: Tensor) -> None:
    overlap = device.arch.has_dependent_launch
    if isinstance(config, HopperConfig):
        _start_hopper(problem, call, config, *results)
    elif isinstance(config, TiledConfig | StreamedConfig):
        _start_tiles(problem, call, config, device, *results)
    else:
        assert isinstance(config, DirectConfig)
        _start_direct(problem, call, config, overlap, *results)


def launch(problem: LinearProblem, call: LinearCall, config: Config, device: Device, *results: Tensor) -> None:
    if (before := norm_of(call)) and not isinstance(config, DirectConfig):
        rows = NormProblem(problem.k, dtype=problem.row_dtype)
        norm.launch(rows, before, rows.default_config(len(call.x), device), device, *results[1:])
        call, results = call._replace(x=results[1], norm_weight=None, residual=None, addend=None), results[:1]
    if isinstance(config, HopperConfig | StreamedConfig) and not _suits_hopper(call):
        config = problem.portable_config(len(call.x), device)
    _start(problem, call, config, device, *results)
