"""Lays out shared memory, and gives each warp group its job."""

from autotune.compat.channels import open_items
from autotune.compat.gluon import gl, jit
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.moe.kernels.hopper_fp8.buffers import open_notes, open_ring
from autotune.moe.kernels.hopper_fp8.loader import load_items
from autotune.moe.kernels.hopper_fp8.products import take_sets


@jit(do_not_specialize=["group"])
def gemm_in_fp8(
    x: gl.tensor,  # from `rounding.round_rows`
    x_scale: gl.tensor,
    w: gl.tensor,
    w_scale: gl.tensor,
    w_zero: gl.tensor,
    w_overall: gl.tensor,
    bias: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    out: gl.tensor,
    group: gl.tensor,
    MATRIX: gl.constexpr,
    GEMM: gl.constexpr,
    ACT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = 2 if GEMM.is_up and ACT.is_gated else 1
    tables = (w_scale,) if w_zero is None else (w_scale, w_zero)
    buffers = open_items(4, 2), open_ring(tables, MATRIX), open_notes()
    tensors = w_overall, bias, out
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    gl.warp_specialize(
        [
            (take_sets, (buffers, tensors, gl.constexpr(0), PARTS, MATRIX, GEMM, ACT)),
            (take_sets, (buffers, tensors, gl.constexpr(1), PARTS, MATRIX, GEMM, ACT)),
            (load_items, ((x, order, w, tables), x_scale, buffers, tiles, group, PARTS, MATRIX, GEMM)),
        ],
        [4, 4],
        [224, 56],
    )
