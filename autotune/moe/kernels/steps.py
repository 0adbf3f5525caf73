"""Device code that both structures share."""

import triton
import triton.language as tl


@triton.jit
def local_expert(
    ids: tl.tensor, expert_map: tl.tensor, pair: tl.tensor, live: tl.tensor, ROUTING: tl.constexpr
) -> tl.tensor:
    """Returns the index in this GPU's weights of each pair's expert, or -1 for a pair that contributes nothing."""
    expert = tl.load(ids + pair, mask=live, other=-1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, mask=(expert >= 0) & (expert < ROUTING.ids), other=-1)
    return tl.where((expert >= 0) & (expert < ROUTING.experts), expert, -1).to(tl.int32)


@triton.jit
def row_and_block(BLOCKS: tl.constexpr, TOGETHER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the pair or token of one of `direct`'s programs, and its block of outputs.

    With TOGETHER, all rows' programs for a block run at the same time. An expert that several tokens chose then comes
    from memory once, and from L2 for the others.
    """
    if TOGETHER:
        rows = tl.num_programs(0) // BLOCKS
        return tl.program_id(0) % rows, tl.program_id(0) // rows
    else:
        return tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS


@triton.jit
def store_result(
    out: tl.tensor,
    out_stride: tl.tensor,
    addend: tl.tensor,
    total: tl.tensor,
    token: tl.tensor,
    n: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    if addend is not None:
        total += tl.load(addend + token * HIDDEN + n, mask=n < HIDDEN).to(tl.float32)
    tl.store(out + token * out_stride + n, total.to(out.dtype.element_ty), mask=n < HIDDEN)


@triton.jit
def token_choices(
    ids: tl.tensor, expert_map: tl.tensor, topk_weights: tl.tensor, token: tl.tensor, ROUTING: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Returns a token's experts, and their shares of its output.

    With no expert the share is 0, even if NaN was given.
    """
    experts = ()  # type: tuple
    shares = ()  # type: tuple
    for slot in tl.static_range(tl.constexpr(ROUTING.topk)):
        expert = local_expert(ids, expert_map, token * ROUTING.topk + slot, True, ROUTING)
        share = tl.load(topk_weights + token * ROUTING.topk + slot).to(tl.float32)
        experts = experts + (expert,)
        shares = shares + (tl.where(expert >= 0, share, 0.0),)
    return experts, shares


@triton.jit
def weight_row(n: tl.tensor, UP: tl.constexpr, MATRIX: tl.constexpr) -> tl.tensor:
    """Returns the row of the weights that makes each of these outputs."""
    if MATRIX.turn > 0:
        return (n // MATRIX.turn * 2 + (1 - UP)) * MATRIX.turn + n % MATRIX.turn
    else:
        return UP * MATRIX.up_row + n * MATRIX.row_step


@triton.jit
def gate_and_up(sums: tl.tensor, TURN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Splits [rows, outputs], whose outputs are TURN of up's, TURN of gate's, and so on."""
    ROWS: tl.constexpr = sums.shape[0]
    HALF: tl.constexpr = sums.shape[1] // 2
    up, gate = tl.split(sums.reshape(ROWS, HALF // TURN, 2, TURN).permute(0, 1, 3, 2).reshape(ROWS, HALF, 2))
    return gate, up


@triton.jit
def _at_most(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(values > LIMIT, LIMIT, values) if LIMIT > 0 else values  # keeps NaN, as a minimum would not


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    """Takes under half of the instructions of `tl.sigmoid`, whose power and quotient both guard against subnormals."""
    root = tl.rsqrt(1 + tl.exp2(values * -1.4426950408889634))
    return root * root


@triton.jit
def _bounded(values: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """BOUND * tanh(values / BOUND)."""
    return (2 * _sigmoid(values * (2 / BOUND)) - 1) * BOUND if BOUND > 0 else values


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """This is the kernels' step for each entry of `activations.KINDS`.

    Without a gate, the one set of rows is called `gate`.
    """
    if ACT.limit > 0:
        up = -_at_most(-_at_most(up, ACT.limit), ACT.limit)
    if ACT.name != "swiglustep":
        gate = _at_most(gate, ACT.limit)
    if ACT.name == "silu":
        result = gate * _sigmoid(gate) * up
    elif ACT.name == "gelu":
        result = gate * (0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)) * up
    elif ACT.name == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2 z)
        result = gate * _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACT.name == "relu2":
        result = gate * tl.where(gate < 0, 0.0, 1.0) * gate
    elif ACT.name == "swigluoai":
        result = gate * _sigmoid(gate * ACT.first) * (up + 1)
    elif ACT.name == "swiglustep":
        result = _at_most(gate * _sigmoid(gate), ACT.limit) * up
    else:
        tl.static_assert(ACT.name == "situ", "this activation has no step in the kernels")
        result = _bounded(gate, ACT.first) * _sigmoid(gate) * _bounded(up, ACT.second)
    return result


@triton.jit
def gate_share(row: tl.tensor, weight: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns what a shared expert's gate lets through of this token's result."""
    at = tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(row + at, mask=at < WIDTH, other=0.0).to(tl.float32)
    return tl.sigmoid(tl.sum(values * tl.load(weight + at, mask=at < WIDTH, other=0.0).to(tl.float32)))


@triton.jit
def load_bias(
    bias: tl.tensor, expert: tl.tensor, n: tl.tensor, part: tl.tensor, PARTS: tl.constexpr, MATRIX: tl.constexpr
) -> tl.tensor:
    """Loads the bias for the outputs `n` of one part (gate or up) of an expert; zeros without an expert."""
    bias += (expert.to(tl.int64) * PARTS + part) * MATRIX.n
    return tl.load(bias + n, mask=(expert >= 0) & (n < MATRIX.n), other=0.0).to(tl.float32)


@triton.jit
def scale_to_range(values: tl.tensor, QUANT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Stretch each row of [rows, group] over the fp8 range. Returns the rows and their scales."""
    peak = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-20)
    # An exact division: 16-bit inputs often land on a tie, where the last bit decides the rounding.
    stretch = tl.div_rn(tl.full(peak.shape, QUANT.largest, tl.float32), peak)
    return values * stretch[:, None], peak * (1.0 / QUANT.largest)


@triton.jit
def scale_statically(values: tl.tensor, scale: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    values *= tl.div_rn(1.0, tl.load(scale).to(tl.float32))
    # Unlike minimum and maximum, this clamp keeps a NaN.
    return tl.where(values > QUANT.largest, QUANT.largest, tl.where(values < -QUANT.largest, -QUANT.largest, values))
