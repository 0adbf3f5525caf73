"""`autotune.gated_delta_step`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autotune.delta.kernels import DeltaCall, launch, results_of
from autotune.delta.problem import DeltaProblem
from autotune.errors import InputError, printable
from autotune.runtime import serving
from autotune.runtime.calling import Checked, checked, wrap
from autotune.runtime.checks import (
    DTYPES,
    FLOATS,
    HALVES,
    INDICES,
    as_arguments,
    require,
    require_together,
    with_dense_rows,
)
from autotune.runtime.warmup import resized, warmable

_MOST_TAPS = 8


def _without_writes(sample: Mapping[str, Any], size: int) -> list[dict[str, Tensor]]:
    rows = {name: resized(sample[name], size) for name in ("qkv", "a", "b")}
    return [{**rows, "slots": sample["slots"].new_full((size,), -1)}]


@warmable(DeltaProblem, samples=_without_writes)
def gated_delta_step(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    *,
    conv_bias: Tensor | None = None,
    first_slot: int = 0,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Tensor:
    """Runs one token of each request through the convolution with its SiLU, and through the gated delta rule.

    Both states are moved on in place.

    Args:
        qkv: [requests, channels], bf16 or fp16: all queries, then all keys, then all values.
        a, b: [requests, value heads]. A state decays by `exp(-exp(a_log) * softplus(a + dt_bias))`, and is corrected
            with the strength `sigmoid(b)`.
        conv_weight: [channels, taps], for the oldest input first.
        conv_state: [slots, channels, taps - 1], the earlier inputs. It may be wider, and have any strides.
        state: [slots, value heads, value width, key width].
        slots: [requests], all different. One below `first_slot` or beyond the states is padding, and gets zeros.
        a_log, dt_bias: [value heads].
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the result.

    Returns:
        [requests, value heads, value width], of qkv's dtype.
    """
    call = DeltaCall(qkv, a, b, conv_weight, conv_state, state, slots, a_log, dt_bias, conv_bias, first_slot)
    return run(call, config, out)[0]


def problem_of(qkv: Tensor, state: Tensor) -> DeltaProblem:
    require("qkv", qkv, ("requests", "channels"), HALVES)
    require("state", state, ("slots", "value heads", "value width", "key width"), FLOATS)
    value_heads, value_dim, key_dim = state.shape[1:]
    key_heads, rest = divmod(qkv.shape[1] - value_heads * value_dim, max(1, 2 * key_dim))
    if rest or key_heads < 1:
        raise InputError(f"qkv has {qkv.shape[1]} channels, which do not fit a state of {list(state.shape[1:])}.")
    state_dtype = next(name for name, dtype in DTYPES.items() if dtype == state.dtype)
    with as_arguments(key_heads="qkv's key heads", value_heads="state's heads"):
        return DeltaProblem(key_heads, value_heads, key_dim, value_dim, HALVES[qkv.dtype], state_dtype)


def _check(call: DeltaCall) -> Checked:
    problem = problem_of(call.qkv, call.state)
    requests, channels = call.qkv.shape
    if not call.state[:1].is_contiguous():
        raise InputError("state has gaps within a slot. Give one that is contiguous from its second axis on.")
    require("conv_weight", call.conv_weight, (channels, "taps"), FLOATS)
    require("conv_state", call.conv_state, (len(call.state), channels, "taps - 1"), FLOATS)
    if not 1 <= (taps := call.conv_weight.shape[1]) <= min(_MOST_TAPS, call.conv_state.shape[2] + 1):
        raise InputError(f"conv_weight has {taps} taps. It may have {_MOST_TAPS}, and one more than conv_state holds.")
    require("slots", call.slots, (requests,), INDICES)
    for name in ("a", "b"):
        require(name, getattr(call, name), (requests, problem.value_heads), FLOATS)
    for name in ("a_log", "dt_bias"):
        require(name, getattr(call, name), (problem.value_heads,), FLOATS)
    if call.conv_bias is not None:
        require("conv_bias", call.conv_bias, (channels,), FLOATS)
    if type(call.first_slot) is not int or call.first_slot < 0:
        raise InputError(f"first_slot is {printable(call.first_slot)}. It must be a whole number from 0.")
    tensors = {name: each for name, each in call._asdict().items() if isinstance(each, Tensor)}
    require_together(**tensors)
    dense = {name: with_dense_rows(each) for name, each in tensors.items() if "state" not in name}
    return checked(problem, call._replace(**{**dense, "conv_weight": call.conv_weight.contiguous()}), launch)  # type: ignore[arg-type]


run = wrap("gated_delta_step", DeltaCall, _check, results_of, writes=("conv_state", "state"))
