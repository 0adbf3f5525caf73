"""How a tile reaches shared memory: by `cp.async`, or from fp8 through registers."""

from autotune.attention.kernels.softmax import SCALED
from autotune.compat.gluon import async_load, gl, hopper, jit, pinned
from autotune.runtime.channels import await_empty, mark_full, mark_full_once_copied, stage_of

_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
ROWS, _COLUMNS = gl.constexpr(gl.SliceLayout(1, _COPY.value)), gl.constexpr(gl.SliceLayout(0, _COPY.value))


@jit
def _piece(rows: gl.tensor, live: gl.tensor, PIECE: gl.constexpr, SKIPPED: gl.constexpr = 0) -> gl.tuple:
    """Its addresses, and which of them are read."""
    column = gl.arange(0, PIECE[2], _COLUMNS)[None, :]
    return rows[:, None] + (PIECE[0] - SKIPPED + column), live[:, None] & (column < PIECE[1])


@jit
def start_rows(tiles: gl.tuple, place: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr) -> None:
    """By `cp.async`, which writes zeros for a row that is not live. With no `live`, all are."""
    for at in gl.static_range(len(tiles)):
        addresses, inside = _piece(rows, gl.full(rows.shape, 1, gl.int1, ROWS) if live is None else live, PIECES[at])
        async_load(
            tiles[at].index(place), addresses, None if live is None and PIECES[at][1] == PIECES[at][2] else inside
        )


@jit
def copy_rows(ring: gl.tuple, step: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr) -> None:
    channel, tiles = ring
    await_empty(channel, step)
    start_rows(tiles, pinned(stage_of(channel, step)), rows, live, PIECES)
    mark_full_once_copied(channel, step)


@jit
def _read(rows: gl.tensor, live: gl.tensor, AT: gl.constexpr, PIECES: gl.constexpr, H: gl.constexpr) -> gl.tuple:
    """A piece of an fp8 cache, and its scales if it has any."""
    scales = ()  # type: tuple
    if H.is_packed and len(H.value_pieces) <= AT:
        ropes = (rows + (H.value_dim + 4 * len(H.value_pieces))).to(gl.pointer_type(gl.bfloat16))
        addresses, inside = _piece(ropes, live, PIECES[AT], H.value_dim)
    else:
        addresses, inside = _piece(rows, live, PIECES[AT])
        if H.is_packed:
            gl.static_assert(PIECES[AT][1] == SCALED)
            addresses = addresses.to(gl.pointer_type(gl.float8e4nv))
            scales = (gl.load((rows + (H.value_dim + 4 * AT)).to(gl.pointer_type(gl.float32)), mask=live, other=0.0),)
    return (gl.load(addresses, mask=inside, other=0.0),) + scales


@jit
def widen_rows(
    ring: gl.tuple, step: gl.tensor, rows: gl.tensor, live: gl.tensor, PIECES: gl.constexpr, H: gl.constexpr
) -> None:
    """From fp8, through registers. All loads are on their way before the buffer is free."""
    channel, tiles = ring
    loaded = ()  # type: tuple
    for at in gl.static_range(len(tiles)):
        loaded = loaded + (_read(rows, live, at, PIECES, H),)
    await_empty(channel, step)
    stage = pinned(stage_of(channel, step))
    for at in gl.static_range(len(tiles)):
        values = loaded[at][0]
        if H.is_packed and at < len(H.value_pieces):
            values = values.to(gl.float32) * loaded[at][1][:, None]
        tiles[at].index(stage).store(values.to(tiles[at].dtype))
    hopper.fence_async_shared()
    mark_full(channel, step)
