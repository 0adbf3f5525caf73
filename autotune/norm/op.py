"""`autotune.rms_norm`."""

from typing import Any

from torch import Tensor

from autotune.errors import InputError, printable
from autotune.norm.kernel import NormCall, launch, results_of
from autotune.norm.problem import FP8_GROUP, WIDEST, NormProblem, fp8_refusal
from autotune.runtime import serving
from autotune.runtime.calling import Checked, checked, wrap
from autotune.runtime.checks import FLOATS, HALVES, require, require_number, require_together, with_dense_rows
from autotune.runtime.warmup import warmable


@warmable(NormProblem, "x", "residual", "addend", "gate", "out")
def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    addend: Tensor | None = None,
    scale: float = 1.0,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    fp8_scales: str | None = None,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Any:
    """Divides each row of `scale * x + addend + residual` by its root mean square, and multiplies it by the weight.

    Args:
        x: [tokens, width] or [tokens, heads, width], bf16 or fp16.
        weight: [width].
        offset: It is added to the weight. Gemma's norms have 1.
        residual, addend: Like x. An addend is such as a shared expert's result.
        gate: Like x. The normed rows are multiplied by its `gate_activation`, which is "silu" or "sigmoid".
        fp8_scales: Quantises the normed rows, with a scale for every 128 values: "exact", or "powers" of two.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the normed rows.

    Returns:
        The normed rows. With a residual the sum follows them, which is the next residual. With `fp8_scales` the scales
        come last. They are float32 [tokens, width / 128], with the tokens side by side in memory.
    """
    call = NormCall(x, weight, residual, addend, gate, eps, offset, scale, gate_activation, fp8_scales)
    results = run(call, config, out)
    if fp8_scales is not None:
        return *results[:-1], results[-1].T
    return results[0] if residual is None else tuple(results)


def problem_of(call: NormCall) -> NormProblem:
    x = call.x
    heads = x.shape[1] if x.ndim == 3 else None
    return NormProblem(x.shape[-1], heads, call.gate is not None, HALVES[x.dtype], call.fp8_scales is not None)


def _require_quantisable(call: NormCall) -> None:
    if call.fp8_scales not in ("exact", "powers"):
        raise InputError(f'fp8_scales is {printable(call.fp8_scales)}. It must be "exact", "powers" or None.')
    if call.x.ndim != 2 or call.x.shape[1] % FP8_GROUP:
        raise InputError(f"x has shape {list(call.x.shape)}. For fp8 it must be [tokens, a multiple of {FP8_GROUP}].")
    if why := fp8_refusal(serving.device_of("x", call.x)):
        raise InputError(f"fp8_scales {why}")


def describe(call: NormCall, weight_name: str = "weight") -> tuple[NormProblem, NormCall]:
    """Checks a call. Returns its problem, and the call as the kernel takes it."""
    x = call.x
    has_heads = getattr(x, "ndim", 2) == 3
    require("x", x, ("tokens", "heads", "width") if has_heads else ("tokens", "width"), HALVES)
    if not all(0 < size <= WIDEST for size in x.shape[1:]):
        raise InputError(f"x has shape {list(x.shape)}. A norm's rows and heads must be from 1 to {WIDEST}.")
    require(weight_name, call.weight, x.shape[-1:], FLOATS)
    others = {name: each for name in ("residual", "addend", "gate") if (each := getattr(call, name)) is not None}
    for name, each in others.items():
        require(name, each, x.shape, (x.dtype,))
    require_together(x=x, **{weight_name: call.weight}, **others)
    for name in ("eps", "offset", "scale"):
        require_number(name, getattr(call, name))
    if call.gate_activation not in ("silu", "sigmoid"):
        raise InputError(f'gate_activation is {printable(call.gate_activation)}. It must be "silu" or "sigmoid".')
    if call.fp8_scales is not None:
        _require_quantisable(call)
    dense: dict[str, Any] = {name: each.contiguous() for name, each in others.items() if name != "gate"}
    if call.gate is not None:
        dense["gate"] = with_dense_rows(call.gate)
    return problem_of(call), call._replace(x=with_dense_rows(x), weight=call.weight.contiguous(), **dense)


def _check(call: NormCall) -> Checked:
    return checked(*describe(call), launch)


run = wrap("rms_norm", NormCall, _check, results_of)
