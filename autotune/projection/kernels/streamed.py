"""A projection of some dozens of rows, in Gluon. It has the tiles and the splits of its portable twin, `tiled`.

One warp group only loads. It fills every stage with weights while the launch before this one runs, and then adds the
rows. The others take the steps in turns, so that one widens fp8 weights while another multiplies.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from autotune.compat.channels import (
    THREADS,
    await_empty,
    await_full,
    copy_block,
    expect_bytes,
    mark_empty,
    mark_full,
    mark_full_once_copied,
    open_channel,
    open_channel_for_one_step,
    stage_of,
)
from autotune.compat.constants import Constants
from autotune.compat.gluon import TensorDescriptor, async_load, buffer_layout, gl, hopper, jit, sums_layout
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.projection.kernels.matrix import load_scales, place_of

_HANDED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # of the sums that one group hands to another


@dataclass(frozen=True)
class Stream(Constants):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    groups: int  # that multiply
    splits: int  # With several, `out` is float32 [splits, tokens, n].
    steps: int  # of a program
    registers: tuple[int, ...]  # of each warp group but the first, which gets what is left


class Ring(NamedTuple):
    channel: gl.tuple
    weights: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor


def describe(w: Tensor, stream: Stream) -> TensorDescriptor:
    block = [stream.block_n, stream.block_k]
    return TensorDescriptor(w, list(w.shape), list(w.stride()), block, buffer_layout(8 * w.itemsize))


@jit
def _load_weights(w: gl.tensor, ring: Ring, corner: gl.tuple, step: gl.tensor, STREAM: gl.constexpr) -> None:
    BYTES: gl.constexpr = STREAM.block_n * STREAM.block_k * ring.weights.dtype.primitive_bitwidth // 8
    expect_bytes(ring.channel, step, BYTES)
    into = ring.weights.index(stage_of(ring.channel, step))
    copy_block(ring.channel, step, w, (corner[0], corner[1] + step * STREAM.block_k), into)


@jit
def _load(sources: gl.tuple, ring: Ring, corner: gl.tuple, MATRIX: gl.constexpr, STREAM: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])  # Eight threads take 128 bytes of a row.
    w, x, x_stride, tokens = sources
    for step in range(STREAM.stages):
        _load_weights(w, ring, corner, gl.to_tensor(0) + step, STREAM)
    token = gl.arange(0, STREAM.block_m, gl.SliceLayout(1, LAYOUT))[:, None]
    x += token.to(gl.int64) * x_stride
    pdl_wait(True)
    for nth in range(STREAM.steps):
        step = gl.to_tensor(0) + nth
        if step >= STREAM.stages:
            await_empty(ring.channel, step)
            _load_weights(w, ring, corner, step, STREAM)
        k = corner[1] + step * STREAM.block_k + gl.arange(0, STREAM.block_k, gl.SliceLayout(0, LAYOUT))[None, :]
        async_load(ring.rows.index(stage_of(ring.channel, step)), x + k, (token < tokens) & (k < MATRIX.k))
        mark_full_once_copied(ring.channel, step)


@jit
def _sum(
    scale: gl.tensor, ring: Ring, corner: gl.tuple, GROUP: gl.constexpr, MATRIX: gl.constexpr, STREAM: gl.constexpr
) -> gl.tensor:
    """Returns the sums of this group's steps. The weights are the product's left side."""
    SUMS: gl.constexpr = sums_layout(STREAM.block_m)
    first_n, first_k = corner
    n = first_n + gl.arange(0, STREAM.block_n, gl.SliceLayout(1, SUMS))[:, None]
    sums = gl.zeros([STREAM.block_n, STREAM.block_m], gl.float32, SUMS)
    for nth in range(GROUP, STREAM.steps, STREAM.groups):
        step = gl.to_tensor(0) + nth
        scales = load_scales(scale, first_n, n, first_k + step * STREAM.block_k, STREAM.block_n, MATRIX)
        await_full(ring.channel, step)
        weights = ring.weights.index(stage_of(ring.channel, step))
        rows = ring.rows.index(stage_of(ring.channel, step)).permute((1, 0))
        if scale is None:
            sums = hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(weights, rows, sums, is_async=True)])
            mark_empty(ring.channel, step)
        else:
            wide = weights.load(gl.DotOperandLayout(0, SUMS, 2)).to(gl.float32).to(ring.rows.dtype)
            running = hopper.warpgroup_mma(wide, rows, sums, use_acc=False, is_async=True)
            products = hopper.warpgroup_mma_wait(0, deps=[running, wide])[0]
            mark_empty(ring.channel, step)
            sums += products * scales
    return sums


@jit
def _store(sums: gl.tensor, results: gl.tuple, first_n: gl.tensor, MATRIX: gl.constexpr, STREAM: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [1, 4], [0, 1])  # Half a warp writes a token's outputs.
    out, bias, has_bias, tokens = results
    n = first_n + gl.arange(0, STREAM.block_n, gl.SliceLayout(1, LAYOUT))[:, None]
    token = gl.arange(0, STREAM.block_m, gl.SliceLayout(0, LAYOUT))[None, :]
    sums = gl.convert_layout(sums, LAYOUT)
    if bias is not None:
        sums += gl.load(bias + n, mask=(n < MATRIX.n) & has_bias, other=0.0).to(gl.float32)
    gl.store(out + token.to(gl.int64) * MATRIX.n + n, sums, mask=(token < tokens) & (n < MATRIX.n))


@jit
def _job(NUMBER: gl.constexpr, given: gl.tuple, MATRIX: gl.constexpr, STREAM: gl.constexpr) -> None:
    """The groups that multiply come first, and then the loader. The first group adds up the others' sums."""
    sources, scale, ring, corner, (handed, others), results = given
    if STREAM.groups == NUMBER:
        _load(sources, ring, corner, MATRIX, STREAM)
    elif NUMBER > 0:
        others[NUMBER - 1].store(_sum(scale, ring, corner, NUMBER, MATRIX, STREAM))
        mark_full(handed, gl.to_tensor(0))
    else:
        sums = _sum(scale, ring, corner, 0, MATRIX, STREAM)
        for other in gl.static_range(STREAM.groups - 1):
            await_full(handed, gl.to_tensor(0))
            sums += others[other].load(sums_layout(STREAM.block_m))
        _store(sums, results, corner[0], MATRIX, STREAM)


@jit(do_not_specialize=["tokens"])
def project_streamed(
    x: gl.tensor,
    w: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    x_stride: gl.tensor,
    MATRIX: gl.constexpr,
    STREAM: gl.constexpr,
) -> None:
    pdl_launch_dependents(True)
    block, _head, first_n = place_of(STREAM.block_n, MATRIX, gl.program_id(0) // STREAM.splits)
    split, first_token = gl.program_id(0) % STREAM.splits, block * STREAM.block_m
    ring = Ring(
        open_channel(STREAM.stages, THREADS + 1, 1),
        gl.allocate_shared_memory(
            w.dtype, [STREAM.stages, STREAM.block_n, STREAM.block_k], buffer_layout(w.dtype.primitive_bitwidth)
        ),
        gl.allocate_shared_memory(
            x.dtype.element_ty, [STREAM.stages, STREAM.block_m, STREAM.block_k], buffer_layout(16)
        ),
    )
    others = ()  # type: tuple
    for _ in gl.static_range(STREAM.groups - 1):
        others = others + (gl.allocate_shared_memory(gl.float32, [STREAM.block_n, STREAM.block_m], _HANDED),)
    handed = ()  # type: gl.tuple
    if STREAM.groups > 1:
        handed = open_channel_for_one_step(STREAM.groups - 1)
    hopper.fence_async_shared()  # so that TMA finds the barriers set up
    left = tokens - first_token.to(gl.int32)
    sources = w, x + first_token * x_stride, x_stride, left
    results = out + (split * tokens + first_token) * MATRIX.n, bias, split == 0, left
    given = sources, scale, ring, (first_n, split * STREAM.steps * STREAM.block_k), (handed, others), results
    gl.warp_specialize(
        [
            (_job, (gl.constexpr(0), given, MATRIX, STREAM)),
            (_job, (gl.constexpr(1), given, MATRIX, STREAM)),
            (_job, (gl.constexpr(2), given, MATRIX, STREAM)),
            (_job, (gl.constexpr(3), given, MATRIX, STREAM)),
        ][: 1 + STREAM.groups],
        [4, 4, 4][: STREAM.groups],
        STREAM.registers,
    )
