"""A projection of a few rows, in Gluon. Its portable twin is `tiled`.

A program has few outputs, so that even a narrow matrix reaches every SM. Its warps take the inputs in turns, in chunks
of 128 bytes, and so a tile is [warps, outputs, chunk]. Their products are added up once, at the end.

Each thread loads 16 bytes of either operand, and gives them to the tensor cores as they come. That reorders a
chunk's inputs, but alike for the weights and for the rows.
"""

from dataclasses import dataclass

from autotune.compat.constants import Constants
from autotune.compat.gluon import async_copy, async_load, constexpr_function, gl, jit, mma_v2
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.projection.kernels.matrix import load_scales, place_of

# Four e4m3 values to bf16. Their bits are moved into place, which leaves the values 2^120 too small.
_TO_BF16 = gl.constexpr(
    "{ .reg .b32 low, high, factor; mov.b32 factor, 0x7B807B80;"
    " prmt.b32 low, $2, 0, 0x9180; shl.b32 low, low, 4; and.b32 low, low, 0x87F087F0;"
    " prmt.b32 high, $2, 0, 0xB3A2; shl.b32 high, high, 4; and.b32 high, high, 0x87F087F0;"
    " mul.rn.bf16x2 $0, low, factor; mul.rn.bf16x2 $1, high, factor; }"
)


@dataclass(frozen=True)
class Tiling(Constants):
    block_m: int
    block_n: int
    chunk: int  # the inputs of a warp in one step
    warps: int
    steps: int
    stages: int  # the steps whose weights are on their way
    in_shared: bool  # Those weights wait in shared memory, and not in registers.
    rows_ahead: int  # the steps whose rows are asked for at once


@constexpr_function
def _of_sums(tiling: Tiling) -> object:
    return gl.NVMMADistributedLayout([2, 0], [tiling.warps, 1, 1], [1, 16, 8])


@constexpr_function
def _of_operand(tiling: Tiling, index: int) -> object:
    return gl.DotOperandLayout(index, _of_sums(tiling), tiling.chunk // 8)


@constexpr_function
def _of_totals(tiling: Tiling) -> object:
    """A thread has all warps' parts of its results."""
    threads = min(tiling.block_m, 32)
    m_warps = min(tiling.warps, tiling.block_m // threads)
    spread = [1, 32 // threads, threads], [1, tiling.warps // m_warps, m_warps]
    return gl.BlockedLayout([tiling.warps, 1, 1], *spread, [2, 1, 0])


@jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Counts along one axis of a tile."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@jit
def _first_inputs(STEP: gl.constexpr, TILING: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return (STEP * TILING.warps + _along(0, TILING.warps, LAYOUT)) * TILING.chunk


@jit
def _fetch_weights(
    w: gl.tensor,
    scale: gl.tensor,
    ring: gl.tensor,
    first_n: gl.tensor,
    STEP: gl.constexpr,
    MATRIX: gl.constexpr,
    TILING: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the weights and their scales. With a ring, the weights are copied there instead."""
    LEFT: gl.constexpr = _of_operand(TILING, 0)
    SUMS: gl.constexpr = _of_sums(TILING)
    n = gl.minimum(first_n + _along(1, TILING.block_n, LEFT), MATRIX.n - 1).to(gl.int64)
    k = _first_inputs(STEP, TILING, LEFT) + _along(2, TILING.chunk, LEFT)
    if ring is None:
        weights = gl.load(w + n * MATRIX.stride_n + k, mask=k < MATRIX.k, other=0.0)
    else:
        weights = 0
        async_load(ring.index(STEP % TILING.stages), w + n * MATRIX.stride_n + k, mask=k < MATRIX.k)
        async_copy.commit_group()
    outputs = first_n + _along(1, TILING.block_n, SUMS)
    return weights, load_scales(scale, first_n, outputs, _first_inputs(STEP, TILING, SUMS), TILING.block_n, MATRIX)


@jit
def _load_rows(
    x: gl.tensor, tokens: gl.tensor, x_stride: gl.tensor, STEP: gl.constexpr, MATRIX: gl.constexpr, TILING: gl.constexpr
) -> gl.tensor:
    RIGHT: gl.constexpr = _of_operand(TILING, 1)
    token = _along(2, TILING.block_m, RIGHT)
    k = _first_inputs(STEP, TILING, RIGHT) + _along(1, TILING.chunk, RIGHT)
    return gl.load(x + token.to(gl.int64) * x_stride + k, mask=(token < tokens) & (k < MATRIX.k), other=0.0)


@jit
def _widened(weights: gl.tensor, rows: gl.tensor) -> gl.tensor:
    if rows.dtype == gl.bfloat16:  # The GPU converts fp8 quickly only to fp16.
        words = weights.to(gl.uint8, bitcast=True)
        return gl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [words], dtype=gl.bfloat16, is_pure=True, pack=4)
    else:
        return weights.to(gl.float16)


@jit
def _keep_loads_above() -> None:
    """Without this the assembler saves registers by moving each load down to its product, which then waits for it."""
    gl.inline_asm_elementwise(
        "bar.warp.sync 0xffffffff; mov.b32 $0, 0;", "=r", [], dtype=gl.int32, is_pure=False, pack=1
    )


@jit(do_not_specialize=["tokens"])
def project_on_hopper(
    x: gl.tensor,
    w: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    x_stride: gl.tensor,
    x_head_stride: gl.tensor,
    MATRIX: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    pdl_launch_dependents(True)
    SUMS: gl.constexpr = _of_sums(TILING)
    SHAPE: gl.constexpr = (TILING.warps, TILING.block_n, TILING.block_m)
    STEPS: gl.constexpr = TILING.steps
    STAGES: gl.constexpr = TILING.stages
    AHEAD: gl.constexpr = TILING.rows_ahead
    block, head, first_n = place_of(TILING.block_n, MATRIX, gl.program_id(0))
    first_token = block * TILING.block_m
    tokens -= first_token.to(gl.int32)
    x += first_token * x_stride + head * x_head_stride
    w += head * MATRIX.stride_head
    ring = None
    if TILING.in_shared:  # Two rows are read at once, so they are swizzled into different banks.
        SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(TILING.chunk // 2, 1, 2, [2, 1, 0])
        ring = gl.allocate_shared_memory(w.dtype.element_ty, (STAGES, SHAPE[0], SHAPE[1], TILING.chunk), SWIZZLED)

    blocks, rows = (), ()  # type: tuple, tuple
    for step in gl.static_range(STAGES):
        blocks = blocks + (_fetch_weights(w, scale, ring, first_n, step, MATRIX, TILING),)
    pdl_wait(True)

    sums = gl.zeros(SHAPE, gl.float32, SUMS)
    for step in gl.static_range(STEPS):
        if step % AHEAD == 0:
            for later in gl.static_range(step, min(step + AHEAD, STEPS)):
                rows = rows + (_load_rows(x, tokens, x_stride, later, MATRIX, TILING),)
            _keep_loads_above()
        weights, scales = blocks[step]
        if ring is not None:
            async_copy.wait_group(min(STAGES, STEPS - step) - 1)
            weights = ring.index(step % STAGES).load(_of_operand(TILING, 0))
        if step + STAGES < STEPS:
            blocks = blocks + (_fetch_weights(w, scale, ring, first_n, step + STAGES, MATRIX, TILING),)
        if scale is None:
            sums = mma_v2(weights, rows[step], sums)
        else:
            sums += mma_v2(_widened(weights, rows[step]), rows[step], gl.zeros(SHAPE, gl.float32, SUMS)) * scales

    # Triton's own sum over warps would take many barriers.
    TOTALS: gl.constexpr = _of_totals(TILING)
    by_warp = gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), sums)
    totals = gl.sum(by_warp.load(TOTALS), 0)
    n = first_n + gl.arange(0, TILING.block_n, gl.SliceLayout(1, gl.SliceLayout(0, TOTALS)))[:, None]
    token = gl.arange(0, TILING.block_m, gl.SliceLayout(0, gl.SliceLayout(0, TOTALS)))[None, :]
    if bias is not None:
        totals += gl.load(bias + n, mask=n < MATRIX.n).to(gl.float32)
    out += ((first_token + token) * MATRIX.heads + head) * MATRIX.n + n
    gl.store(out, totals, mask=(token < tokens) & (n < MATRIX.n))
