"""`autotune.activate`."""

from torch import Tensor

from autotune.activation.kernel import ActivateCall, launch, results_of
from autotune.activation.problem import WIDEST_GATE, ActivateProblem
from autotune.errors import InputError
from autotune.moe.activations import Activation
from autotune.runtime import serving
from autotune.runtime.calling import Checked, checked, wrap
from autotune.runtime.checks import FLOATS, HALVES, require, require_together, with_dense_rows
from autotune.runtime.warmup import warmable


@warmable(ActivateProblem, "x", "gate_input", "out")
def activate(
    x: Tensor,
    activation: str | Activation = "silu",
    *,
    gate_input: Tensor | None = None,
    gate_weight: Tensor | None = None,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Tensor:
    """Applies an expert's activation. Between two calls of `linear` it makes a shared expert.

    Args:
        x: [tokens, 2 * width], the gate's columns and then the up columns, bf16 or fp16. For relu2, [tokens, width].
        activation: As for `fused_moe`.
        gate_input, gate_weight: [tokens, hidden] and [hidden]. The sigmoid of their product weights each token.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the result.

    Returns:
        [tokens, width], of x's dtype.
    """
    given = activation if isinstance(activation, Activation) else Activation(activation)
    call = ActivateCall(x, gate_input, gate_weight, given.name, given.limit, given.constants or None)
    return run(call, config, out)[0]


def problem_of(call: ActivateCall) -> ActivateProblem:
    x, gate_input, is_gated = call.x, call.gate_input, call.activation.is_gated
    require("x", x, ("tokens", "columns"), HALVES)
    if x.shape[1] == 0 or (is_gated and x.shape[1] % 2):
        raise InputError(f"x has {x.shape[1]} columns. It needs some, and for {call.name} an even number of them.")
    gate_width = None
    if gate_input is not None or call.gate_weight is not None:
        require("gate_input", gate_input, (len(x), "hidden"), (x.dtype,))
        assert gate_input is not None
        if not 0 < (gate_width := gate_input.shape[1]) <= WIDEST_GATE:
            raise InputError(f"gate_input has {gate_width} columns. They must be from 1 to {WIDEST_GATE}.")
        require("gate_weight", call.gate_weight, (gate_width,), FLOATS)
    return ActivateProblem(x.shape[1] // (1 + is_gated), not is_gated, gate_width, HALVES[x.dtype])


def _check(call: ActivateCall) -> Checked:
    problem = problem_of(call)
    require_together(x=call.x, gate_input=call.gate_input, gate_weight=call.gate_weight)
    if call.gate_input is not None and call.gate_weight is not None:
        call = call._replace(gate_input=with_dense_rows(call.gate_input), gate_weight=call.gate_weight.contiguous())
    return checked(problem, call._replace(x=with_dense_rows(call.x)), launch)


run = wrap("activate", ActivateCall, _check, results_of)
