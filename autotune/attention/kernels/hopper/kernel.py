"""Lays out shared memory, and gives each warp group its job. The arguments are those of `attend_ragged`."""

from autotune.attention.kernels.hopper.by_columns import take_first_columns, take_last_columns
from autotune.attention.kernels.hopper.by_rows import take_rows
from autotune.attention.kernels.hopper.items import Cache, Results, Ring, Rings, tile_layout
from autotune.attention.kernels.hopper.loader import load_items
from autotune.attention.kernels.ragged import UNSPECIALISED
from autotune.compat.channels import GROUP_ROWS, PLAIN, THREADS, open_channel, open_items
from autotune.compat.gluon import gl, jit
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait


@jit
def _tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    tiles = ()  # type: tuple
    for at in gl.static_range(len(PIECES)):
        tiles = tiles + (
            gl.allocate_shared_memory(dtype, [COUNT, ROWS, PIECES[at].block], tile_layout(ROWS, PIECES[at].block)),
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
    HEADS: gl.constexpr,
    TILING: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    dtype: gl.constexpr = q.dtype.element_ty
    WRITERS: gl.constexpr = 1 if TILING.widens else THREADS  # each thread's copies arrive by themselves
    ROW_GROUPS: gl.constexpr = TILING.block_m // GROUP_ROWS
    items = open_items(1, TILING.groups)
    queries = Ring(open_channel(1, THREADS, ROW_GROUPS), _tiles(dtype, ROW_GROUPS, GROUP_ROWS, HEADS.key_pieces))
    keys = Ring(
        open_channel(TILING.stages, WRITERS, TILING.groups),
        _tiles(dtype, TILING.stages, TILING.block_n, HEADS.key_pieces),
    )
    if HEADS.values_in_keys:
        values = keys
        weights = gl.allocate_shared_memory(
            dtype, [GROUP_ROWS, TILING.block_n], tile_layout(GROUP_ROWS, TILING.block_n)
        )
        handed = open_channel(1, 1, 1), weights, gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], PLAIN)
    else:
        values = Ring(
            open_channel(TILING.stages, WRITERS, TILING.groups),
            _tiles(dtype, TILING.stages, TILING.block_n, HEADS.value_pieces),
        )
    rings = Rings(items, queries, keys, values)
    k_cache = Cache(k, k_strides, table, table_stride, pages)
    sources = (q, q_strides), k_cache, Cache(v, v_strides, table, table_stride, pages)
    scales = scale, k_scale, k_scale_stride, cap
    results = Results(out, lse, part_out, part_lse, sinks, sequences, out_scale, v_scale, v_scale_stride)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # only now, because the merge reads the schedule before it waits
    if HEADS.values_in_keys:
        gl.warp_specialize(
            [
                (take_first_columns, (rings, handed, k_cache, scales, results, HEADS, TILING)),
                (take_last_columns, (rings, handed, results, HEADS, TILING)),
                (load_items, (sources, rings, schedule, head_group, HEADS, TILING)),
            ],
            [4, 4],
            [TILING.registers, TILING.loader_registers],
        )
    elif TILING.groups == 2:
        gl.warp_specialize(
            [
                (take_rows, (rings, scales, results, gl.constexpr(0), HEADS, TILING)),
                (take_rows, (rings, scales, results, gl.constexpr(1), HEADS, TILING)),
                (load_items, (sources, rings, schedule, head_group, HEADS, TILING)),
            ],
            [4, 4],
            [TILING.registers, TILING.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (take_rows, (rings, scales, results, gl.constexpr(0), HEADS, TILING)),
                (take_rows, (rings, scales, results, gl.constexpr(1), HEADS, TILING)),
                (take_rows, (rings, scales, results, gl.constexpr(2), HEADS, TILING)),
                (load_items, (sources, rings, schedule, head_group, HEADS, TILING)),
            ],
            [4, 4, 4],
            [TILING.registers, TILING.registers, TILING.loader_registers],
        )
