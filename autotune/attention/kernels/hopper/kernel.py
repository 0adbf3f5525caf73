"""Lays out shared memory, and gives each warp group its job. The arguments are those of `attend_ragged`."""

from autotune.attention.kernels.hopper.by_columns import take_first_columns, take_last_columns
from autotune.attention.kernels.hopper.by_rows import take_rows
from autotune.attention.kernels.hopper.items import tile_layout
from autotune.attention.kernels.hopper.loader import load_items
from autotune.attention.kernels.ragged import UNSPECIALISED
from autotune.compat.gluon import gl, jit
from autotune.compat.kernel_steps import admit_next, await_previous
from autotune.runtime.channels import GROUP_ROWS, PLAIN, THREADS, open_channel, open_items


@jit
def _tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    tiles = ()  # type: tuple
    for at in gl.static_range(len(PIECES)):
        tiles = tiles + (
            gl.allocate_shared_memory(dtype, [COUNT, ROWS, PIECES[at][2]], tile_layout(ROWS, PIECES[at][2])),
        )
    return tiles


@jit(do_not_specialize=UNSPECIALISED)
def attend_on_hopper(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    table: gl.tensor,
    schedule: gl.tensor,
    sinks: gl.tensor,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    part_out: gl.tensor,
    part_lse: gl.tensor,
    q_strides: gl.tuple,
    k_strides: gl.tuple,
    v_strides: gl.tuple,
    k_scale_stride: gl.tensor,
    v_scale_stride: gl.tensor,
    scale: gl.tensor,
    out_scale: gl.tensor,
    cap: gl.tensor,
    table_stride: gl.tensor,
    pages: gl.tensor,
    sequences: gl.tensor,
    head_group: gl.tensor,
    H: gl.constexpr,
    T: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q.dtype.element_ty
    WRITERS: gl.constexpr = 1 if T.widens else THREADS  # each thread's copies arrive by themselves
    ROW_GROUPS: gl.constexpr = T.block_m // GROUP_ROWS
    items = open_items(1, T.groups)
    queries = open_channel(1, THREADS, ROW_GROUPS), _tiles(dtype, ROW_GROUPS, GROUP_ROWS, H.key_pieces)
    keys = open_channel(T.stages, WRITERS, T.groups), _tiles(dtype, T.stages, T.block_n, H.key_pieces)
    if H.values_in_keys:
        values = keys
        weights = gl.allocate_shared_memory(dtype, [GROUP_ROWS, T.block_n], tile_layout(GROUP_ROWS, T.block_n))
        handed = open_channel(1, 1, 1), weights, gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], PLAIN)
    else:
        values = open_channel(T.stages, WRITERS, T.groups), _tiles(dtype, T.stages, T.block_n, H.value_pieces)
    rings = items, queries, keys, values
    sources = (q, q_strides), (k, k_strides, table, table_stride, pages), (v, v_strides, table, table_stride, pages)
    scales = scale, k_scale, k_scale_stride, cap
    results = out, lse, part_out, part_lse, sinks, sequences, out_scale, v_scale, v_scale_stride
    await_previous(OVERLAP)
    admit_next(OVERLAP)  # only now, because the merge reads the schedule before it waits
    if H.values_in_keys:
        gl.warp_specialize(
            [
                (take_first_columns, (rings, handed, sources[1], scales, results, H, T)),
                (take_last_columns, (rings, handed, results, H, T)),
                (load_items, (sources, rings, schedule, head_group, H, T)),
            ],
            [4, 4],
            [T.registers, T.loader_registers],
        )
    elif T.groups == 2:
        gl.warp_specialize(
            [
                (take_rows, (rings, scales, results, gl.constexpr(0), H, T)),
                (take_rows, (rings, scales, results, gl.constexpr(1), H, T)),
                (load_items, (sources, rings, schedule, head_group, H, T)),
            ],
            [4, 4],
            [T.registers, T.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (take_rows, (rings, scales, results, gl.constexpr(0), H, T)),
                (take_rows, (rings, scales, results, gl.constexpr(1), H, T)),
                (take_rows, (rings, scales, results, gl.constexpr(2), H, T)),
                (load_items, (sources, rings, schedule, head_group, H, T)),
            ],
            [4, 4, 4],
            [T.registers, T.registers, T.loader_registers],
        )
