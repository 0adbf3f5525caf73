"""`autotune.fused_moe`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError, printable
from autotune.moe.activations import Activation
from autotune.moe.arguments import MoEArguments
from autotune.moe.checks import activation_parts, check_step, check_weights
from autotune.moe.formats import FORMATS
from autotune.moe.formats.packed import PACKED
from autotune.moe.kernels.launch import launch
from autotune.moe.problem import MoEProblem
from autotune.problem import Config
from autotune.runtime import serving
from autotune.runtime.calling import Checked, Result, wrap
from autotune.runtime.checks import FP8, HALVES, may_overlap, require
from autotune.runtime.warmup import warmable

LAYOUTS = {"plain": 0, "flashinfer": 32}  # each with the rows of w1 after which up and gate take turns


@warmable(MoEProblem, "x", "topk_weights", "topk_ids", "addend", "out")
def fused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str | Activation = "silu",
    swiglu_limit: float | None = None,
    expert_map: Tensor | None = None,
    layout: str = "plain",
    addend: Tensor | None = None,
    scale: float | None = None,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Tensor:
    """Runs a gated mixture-of-experts layer: for each token, the weighted sum of `w2 @ (act(gate @ x) * (up @ x))`.

    Args:
        x: [tokens, hidden], bf16 or fp16.
        w1: [experts, 2 * intermediate, hidden], gate rows then up rows; of x's dtype, or fp8.
        w2: [experts, hidden, intermediate].
        topk_weights: [tokens, topk].
        topk_ids: [tokens, topk]. An id out of range contributes zero.
        w1_scale, w2_scale: For fp8: [experts, row blocks, column blocks] with `block_shape`; without it
            [experts, rows] or [experts], and for w1 also [experts, 2].
        block_shape: The rows and columns under one scale.
        a1_scale, a2_scale: Static fp8 scales of x and of the activated rows. Without them, scales are computed.
        w1_bias, w2_bias: [experts, rows] of each. `w2_bias` is added before the router's weight.
        activation: A name that `autotune.Activation` takes, or such an object. For "relu2", w1 has no gate rows.
        swiglu_limit: Clamps the gate from above, and up from both sides.
        expert_map: [global experts], from an id to its place in the weights, or to -1 if it is held elsewhere.
        layout: "flashinfer" reads a 16-bit w1 as FlashInfer holds it on Hopper: 32 up rows, 32 gate rows, and so on.
        addend, scale: The result is `scale` times the experts' sum, plus these rows, such as a shared expert's.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the result. It may be x.

    Returns:
        [tokens, hidden], of x's dtype. The same call gives the same bits, but a token's bits may depend on its batch.
    """
    function = activation_parts(activation, swiglu_limit)
    scales = w1_scale, w2_scale, a1_scale, a2_scale
    weights = *scales, expert_map, w1_bias, w2_bias, *function, block_shape, layout
    call = _Call(x, w1, w2, topk_weights, topk_ids, *weights, addend, scale)
    return _run(call, config, out)[0]


def problem_of_call(*, block_shape: Sequence[int] | None = None, **arguments: Any) -> MoEProblem:
    """Returns the problem that `fused_moe` would take a call with these named arguments for.

    It checks them as that does.
    """
    return describe(MoEArguments(**arguments), block_shape)[0]


class _Call(NamedTuple):
    x: Tensor
    w1: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    w1_scale: Tensor | None
    w2_scale: Tensor | None
    a1_scale: Tensor | None
    a2_scale: Tensor | None
    expert_map: Tensor | None
    w1_bias: Tensor | None
    w2_bias: Tensor | None
    activation: str
    limit: float | None
    constants: Sequence[float] | None
    block_shape: Sequence[int] | None
    layout: str
    addend: Tensor | None
    scale: float | None


def _check(call: _Call) -> Checked:
    activation = Activation(call.activation, call.limit, None if call.constants is None else tuple(call.constants))
    tensors = {name: value for name, value in call._asdict().items() if name in MoEArguments._fields}
    args = MoEArguments(**{**tensors, "activation": activation})
    problem, args, device = describe(args, call.block_shape)
    if call.layout not in LAYOUTS:
        raise InputError(f"layout is {printable(call.layout)}. It must be {' or '.join(LAYOUTS)}.")
    turn = LAYOUTS[call.layout]
    if turn and (problem.format.bits != 16 or problem.ungated or problem.intermediate % turn):
        raise InputError(f"layout {call.layout} is for gated 16-bit experts whose width {turn} divides. Drop it.")
    return checked_layer(problem, args, device, turn=turn)


def checked_layer(problem: MoEProblem, args: MoEArguments, device: Device, **options: Any) -> Checked:
    """`options` go to `launch`."""

    def launch_layer(config: Config, out: Tensor) -> None:
        launch(problem, args, config, out, device, **options)

    return Checked(problem, len(args.x), device, launch_layer, lambda out: can_write(out, args))


def like_x(call: Any) -> list[Result]:
    return [(call.x.shape, call.x.dtype)]


def can_write(out: Tensor, args: MoEArguments) -> bool:
    """Tells whether the kernels may write it directly. It may be x itself, which they have read by then."""
    is_x = out.data_ptr() == args.x.data_ptr() and out.stride() == args.x.stride()
    return out.stride(1) == 1 and out.stride(0) >= out.shape[1] and not may_overlap(out, args[is_x:])


def describe(args: MoEArguments, block_shape: Sequence[int] | None) -> tuple[MoEProblem, MoEArguments, Device]:
    x, w1 = args.x, args.w1
    require("x", x, ("tokens", "hidden"), HALVES)
    if getattr(w1, "dtype", None) in PACKED:
        raise InputError(f"w1 is {w1.dtype}. It must be {x.dtype} or fp8; for 4-bit weights, use autotune.Experts.")
    parts = 1 + Activation(*activation_parts(args.activation, args.swiglu_limit)).is_gated
    weight_format = next((each for each in FORMATS.values() if isinstance(w1, Tensor) and each.takes(w1, x)), None)
    dtypes = (w1.dtype,) if weight_format else (x.dtype, *FP8)
    require("w1", w1, ("experts", f"{parts} * intermediate", x.shape[1]), dtypes)
    assert weight_format is not None
    device = serving.device_of("x", x)
    return *check_step(*check_weights(args, weight_format, block_shape, device)), device


_run = wrap("fused_moe", _Call, _check, like_x)
