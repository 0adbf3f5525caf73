"""Lays out shared memory, and gives each warp group its job. The arguments are those of `attend_ragged`."""

from autotune.attention.kernels.hopper.by_columns import take_first_columns, take_last_columns
from autotune.attention.kernels.hopper.by_keys import open_operands, take_keys
from autotune.attention.kernels.hopper.by_rows import take_rows
from autotune.attention.kernels.hopper.items import Cache, Results, Ring, Rings, tile_layout
from autotune.attention.kernels.hopper.loader import load_items
from autotune.attention.kernels.hopper.widener import widen_items
from autotune.attention.kernels.ragged import UNSPECIALISED
from autotune.compat.channels import GROUP_ROWS, PLAIN, THREADS, open_channel, open_items
from autotune.compat.gluon import gl, jit
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait


@jit
def _tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    tiles = ()  # type: tuple
    for at in gl.static_range(len(PIECES)):
        tiles = tiles + (
            gl.allocate_shared_memory(
                dtype, [COUNT, ROWS, PIECES[at].block], tile_layout(ROWS, PIECES[at].block, dtype)
            ),
        )
    return tiles


@jit
def _ring(
    dtype: gl.constexpr,
    STAGES: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
    PIECES: gl.constexpr,
    TILING: gl.constexpr,
) -> Ring:
    return Ring(open_channel(STAGES, WRITERS, READERS), _tiles(dtype, STAGES, TILING.block_n, PIECES))


@jit
def _open_handover(rings: Rings, TILING: gl.constexpr) -> gl.tuple:
    """Returns what the first of MLA's two groups hands to the second."""
    WEIGHTS: gl.constexpr = rings.v.tiles[0].dtype
    LAYOUT: gl.constexpr = tile_layout(GROUP_ROWS, TILING.block_n, WEIGHTS)
    weights = gl.allocate_shared_memory(WEIGHTS, [GROUP_ROWS, TILING.block_n], LAYOUT)
    return open_channel(1, 1, 1), weights, gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], PLAIN)


@jit
def _plain_rings(dtype: gl.constexpr, HEADS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Returns the keys and values that the loader fills, those that are multiplied, and what is widened into what."""
    WRITERS: gl.constexpr = 1 if HEADS.is_packed else THREADS  # each thread's copies arrive by themselves
    keys = _ring(dtype, TILING.stages, WRITERS, TILING.groups, HEADS.key_pieces, TILING)
    if HEADS.values_in_keys:
        values = keys
    else:
        values = _ring(dtype, TILING.stages, WRITERS, TILING.groups, HEADS.value_pieces, TILING)
    return (keys, values), (keys, values), ()


@jit
def _fp8_rings(dtype: gl.constexpr, fp8: gl.constexpr, HEADS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Returns the same for an fp8 cache. Keys that meet fp8 queries are multiplied as they are."""
    KEY_READERS: gl.constexpr = TILING.groups if dtype == fp8 else 1  # with MLA, the first group and the widener
    loaded_keys = _ring(fp8, TILING.stages, THREADS, KEY_READERS, HEADS.key_pieces, TILING)
    if HEADS.values_in_keys:
        loaded_values = loaded_keys
    else:
        loaded_values = _ring(fp8, TILING.stages, THREADS, 1, HEADS.value_pieces, TILING)
    if dtype == fp8:
        keys, widened = loaded_keys, ()  # type: Ring, tuple
    else:
        keys = _ring(dtype, TILING.wide_stages, 1, TILING.groups, HEADS.key_pieces, TILING)
        widened = ((loaded_keys, keys),)
    if TILING.values_apart:
        values = _ring(gl.float16, TILING.wide_stages, 1, TILING.groups, HEADS.value_pieces, TILING)
        widened = widened + ((loaded_values, values),)
    else:
        values = keys
    return (loaded_keys, loaded_values), (keys, values), widened


@jit
def _job(NUMBER: gl.constexpr, given: gl.tuple, HEADS: gl.constexpr, TILING: gl.constexpr) -> None:
    """The groups that multiply come first, and then the loader and the widener."""
    (rings, own, scales, results), (sources, filled, schedule, head_group), widened = given
    if TILING.groups < NUMBER:
        widen_items(rings.items, widened, TILING)
    elif TILING.groups == NUMBER:
        load_items(sources, filled, schedule, head_group, HEADS, TILING)
    elif TILING.groups == 1:
        take_keys(rings, own, sources, scales, results, HEADS, TILING)
    elif not HEADS.values_in_keys:
        take_rows(rings, scales, results, NUMBER, HEADS, TILING)
    elif NUMBER == 0:
        take_first_columns(rings, own, sources[1], scales, results, HEADS, TILING)
    else:
        take_last_columns(rings, own, results, HEADS, TILING)


@jit(do_not_specialize=UNSPECIALISED)
def attend_on_hopper(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    table: gl.tensor,
    schedule: gl.tensor,
    sinks: gl.tensor,
    q_scale: gl.tensor,
    k_scale: gl.tensor,
    v_scale: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    part_out: gl.tensor,
    part_lse: gl.tensor,
    q_strides: gl.tuple,
    k_strides: gl.tuple,
    v_strides: gl.tuple,
    q_scale_stride: gl.tensor,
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
    ROW_GROUPS: gl.constexpr = TILING.block_m // GROUP_ROWS
    items = open_items(1, TILING.groups + (TILING.wide_stages > 0))
    queries = ()  # type: gl.tuple
    if TILING.groups > 1:
        queries = Ring(open_channel(1, THREADS, ROW_GROUPS), _tiles(dtype, ROW_GROUPS, GROUP_ROWS, HEADS.key_pieces))
    if TILING.wide_stages > 0:
        loaded, multiplied, widened = _fp8_rings(dtype, k.dtype.element_ty, HEADS, TILING)
    else:
        loaded, multiplied, widened = _plain_rings(dtype if HEADS.is_packed else k.dtype.element_ty, HEADS, TILING)
    rings = Rings(items, queries, multiplied[0], multiplied[1])
    sources = (
        (q, q_strides),
        Cache(k, k_strides, table, table_stride, pages),
        Cache(v, v_strides, table, table_stride, pages),
    )
    scales = scale, q_scale, q_scale_stride, k_scale, k_scale_stride, cap
    results = Results(out, lse, part_out, part_lse, sinks, sequences, out_scale, v_scale, v_scale_stride)

    own = ()  # type: tuple
    if TILING.groups == 1:
        own = open_operands(dtype, k.dtype.element_ty, HEADS, TILING)
    elif HEADS.values_in_keys:
        own = _open_handover(rings, TILING)
    filled = Rings(items, queries, loaded[0], loaded[1])
    given = (rings, own, scales, results), (sources, filled, schedule, head_group), widened
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # only now, because the merge reads the schedule before it waits
    gl.warp_specialize(
        [
            (_job, (gl.constexpr(0), given, HEADS, TILING)),
            (_job, (gl.constexpr(1), given, HEADS, TILING)),
            (_job, (gl.constexpr(2), given, HEADS, TILING)),
            (_job, (gl.constexpr(3), given, HEADS, TILING)),
            (_job, (gl.constexpr(4), given, HEADS, TILING)),
        ][: 1 + len(TILING.registers)],
        [4, 4, 4, 4][: len(TILING.registers)],
        TILING.registers,
    )
