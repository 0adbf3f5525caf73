"""How a tile reaches shared memory: by `cp.async`, or from sparse MLA's packed cache through registers."""

from autotune.attention.kernels.hopper.items import Ring
from autotune.attention.kernels.softmax import SCALED
from autotune.compat.channels import await_empty, mark_full, mark_full_once_copied, stage_of
from autotune.compat.gluon import async_load, constexpr_function, gl, hopper, jit, pinned


@constexpr_function
def _copy_layout(bits: int, lanes: int) -> gl.BlockedLayout:
    """So many threads take 16 bytes each of a row."""
    return gl.BlockedLayout([1, 128 // bits], [32 // lanes, lanes], [4, 1], [1, 0])


@constexpr_function
def rows_layout(lanes: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, _copy_layout(16, lanes))


@jit
def _piece(
    rows: gl.tensor, live: gl.tensor, PIECE: gl.constexpr, LAYOUT: gl.constexpr, SKIPPED: gl.constexpr = 0
) -> gl.tuple:
    """Returns a piece's addresses, and which of them are read."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    rows = gl.convert_layout(rows, BY_ROW, assert_trivial=True)[:, None]
    live = gl.convert_layout(live, BY_ROW, assert_trivial=True)[:, None]
    column = gl.arange(0, PIECE.block, gl.SliceLayout(0, LAYOUT))[None, :]
    return rows + (PIECE.first - SKIPPED + column), live & (column < PIECE.width)


@jit
def start_rows(
    tiles: gl.tuple, place: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr, LANES: gl.constexpr
) -> None:
    """Copies by `cp.async`, which writes zeros for a row that is not live. With no `live`, all are."""
    for at in gl.static_range(len(tiles)):
        wanted = gl.full(rows.shape, 1, gl.int1, rows_layout(LANES)) if live is None else live
        addresses, inside = _piece(rows, wanted, PIECES[at], _copy_layout(tiles[at].dtype.primitive_bitwidth, LANES))
        async_load(
            tiles[at].index(place), addresses, None if live is None and PIECES[at].width == PIECES[at].block else inside
        )


@jit
def copy_rows(
    ring: Ring, step: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr, LANES: gl.constexpr
) -> None:
    channel, tiles = ring
    await_empty(channel, step)
    start_rows(tiles, pinned(stage_of(channel, step)), rows, live, PIECES, LANES)
    mark_full_once_copied(channel, step)


@jit
def _read(rows: gl.tensor, live: gl.tensor, AT: gl.constexpr, PIECES: gl.constexpr, HEADS: gl.constexpr) -> gl.tuple:
    """Returns a piece of a packed cache, and its scales if it has any."""
    scales = ()  # type: tuple
    if len(HEADS.value_pieces) <= AT:
        ropes = (rows + (HEADS.value_dim + 4 * len(HEADS.value_pieces))).to(gl.pointer_type(gl.bfloat16))
        addresses, inside = _piece(ropes, live, PIECES[AT], _copy_layout(16, 8), HEADS.value_dim)
    else:
        gl.static_assert(PIECES[AT].width == SCALED)
        addresses, inside = _piece(rows, live, PIECES[AT], _copy_layout(16, 8))
        addresses = addresses.to(gl.pointer_type(gl.float8e4nv))
        scales = (gl.load((rows + (HEADS.value_dim + 4 * AT)).to(gl.pointer_type(gl.float32)), mask=live, other=0.0),)
    return (gl.load(addresses, mask=inside, other=0.0),) + scales


@jit
def unpack_rows(
    ring: Ring, step: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr, HEADS: gl.constexpr
) -> None:
    """Widens and scales a packed cache in registers. All loads are on their way before the buffer is free."""
    channel, tiles = ring
    loaded = ()  # type: tuple
    for at in gl.static_range(len(tiles)):
        loaded = loaded + (_read(rows, live, at, PIECES, HEADS),)
    await_empty(channel, step)
    stage = pinned(stage_of(channel, step))
    for at in gl.static_range(len(tiles)):
        values = loaded[at][0]
        if at < len(HEADS.value_pieces):
            values = values.to(gl.float32) * loaded[at][1][:, None]
        tiles[at].index(stage).store(values.to(tiles[at].dtype))
    hopper.fence_async_shared()
    mark_full(channel, step)
