"""How a tile reaches shared memory: by `cp.async`, or from fp8 through registers."""

from autotune.attention.kernels.hopper.items import Ring
from autotune.attention.kernels.softmax import SCALED
from autotune.compat.channels import await_empty, mark_full, mark_full_once_copied, stage_of
from autotune.compat.gluon import async_load, gl, hopper, jit, pinned

_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
ROWS, _COLUMNS = gl.constexpr(gl.SliceLayout(1, _COPY.value)), gl.constexpr(gl.SliceLayout(0, _COPY.value))


@jit
def _piece(rows: gl.tensor, live: gl.tensor, PIECE: gl.constexpr, SKIPPED: gl.constexpr = 0) -> gl.tuple:
    """Returns a piece's addresses, and which of them are read."""
    column = gl.arange(0, PIECE.block, _COLUMNS)[None, :]
    return rows[:, None] + (PIECE.first - SKIPPED + column), live[:, None] & (column < PIECE.width)


@jit
def start_rows(tiles: gl.tuple, place: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr) -> None:
    """Copies by `cp.async`, which writes zeros for a row that is not live. With no `live`, all are."""
    for at in gl.static_range(len(tiles)):
        addresses, inside = _piece(rows, gl.full(rows.shape, 1, gl.int1, ROWS) if live is None else live, PIECES[at])
        async_load(
            tiles[at].index(place), addresses, None if live is None and PIECES[at].width == PIECES[at].block else inside
        )


@jit
def copy_rows(ring: Ring, step: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr) -> None:
    channel, tiles = ring
    await_empty(channel, step)
    start_rows(tiles, pinned(stage_of(channel, step)), rows, live, PIECES)
    mark_full_once_copied(channel, step)


@jit
def _read(rows: gl.tensor, live: gl.tensor, AT: gl.constexpr, PIECES: gl.constexpr, HEADS: gl.constexpr) -> gl.tuple:
    """Returns a piece of an fp8 cache, and its scales if it has any."""
    scales = ()  # type: tuple
    if HEADS.is_packed and len(HEADS.value_pieces) <= AT:
        ropes = (rows + (HEADS.value_dim + 4 * len(HEADS.value_pieces))).to(gl.pointer_type(gl.bfloat16))
        addresses, inside = _piece(ropes, live, PIECES[AT], HEADS.value_dim)
    else:
        addresses, inside = _piece(rows, live, PIECES[AT])
        if HEADS.is_packed:
            gl.static_assert(PIECES[AT].width == SCALED)
            addresses = addresses.to(gl.pointer_type(gl.float8e4nv))
            scales = (
                gl.load((rows + (HEADS.value_dim + 4 * AT)).to(gl.pointer_type(gl.float32)), mask=live, other=0.0),
            )
    return (gl.load(addresses, mask=inside, other=0.0),) + scales


@jit
def widen_rows(
    ring: Ring, step: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr, HEADS: gl.constexpr
) -> None:
    """Widens fp8 in registers. All loads are on their way before the buffer is free."""
    channel, tiles = ring
    loaded = ()  # type: tuple
    for at in gl.static_range(len(tiles)):
        loaded = loaded + (_read(rows, live, at, PIECES, HEADS),)
    await_empty(channel, step)
    stage = pinned(stage_of(channel, step))
    for at in gl.static_range(len(tiles)):
        values = loaded[at][0]
        if HEADS.is_packed and at < len(HEADS.value_pieces):
            values = values.to(gl.float32) * loaded[at][1][:, None]
        tiles[at].index(stage).store(values.to(tiles[at].dtype))
    hopper.fence_async_shared()
    mark_full(channel, step)
