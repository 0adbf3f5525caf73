"""`autotune.fused_moe`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError
from autotune.moe.activations import Activation
from autotune.moe.checks import activation_parts, check_step, check_weights
from autotune.moe.formats import FORMATS
from autotune.moe.formats.packed import PACKED
from autotune.moe.kernels.launch import launch
from autotune.moe.kernels.layout import MoEArguments
from autotune.moe.problem import MoEProblem
from autotune.runtime import launch_cache, serving
from autotune.runtime.checks import FP8, HALVES, may_overlap, require, require_output
from autotune.runtime.custom_ops import config_text, needs_custom_op
from autotune.runtime.warmup import warmable


@warmable(MoEProblem, "x", "topk_weights", "topk_ids", "out")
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
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Tensor:
    """A gated mixture-of-experts layer: for each token, the weighted sum of `w2 @ (act(gate @ x) * (up @ x))`.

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
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the result. It may be x.

    Returns:
        [tokens, hidden], of x's dtype. The same call gives the same bits, but a token's bits may depend on its batch.
    """
    args = MoEArguments(
        x,
        w1,
        w2,
        topk_weights,
        topk_ids,
        w1_scale,
        w2_scale,
        a1_scale,
        a2_scale,
        expert_map,
        activation,
        w1_bias,
        w2_bias,
        swiglu_limit,
    )
    if not needs_custom_op(x, w1, w2, topk_weights, w1_scale, w2_scale, w1_bias, w2_bias, out):
        return _run(args, block_shape, config, out)
    if out is not None:
        require_output(out, x.shape, x)
    name, limit, constants = activation_parts(activation, swiglu_limit)
    result = _op(
        *args[:10],
        w1_bias,
        w2_bias,
        name,
        limit,
        None if constants is None else list(constants),
        None if block_shape is None else list(block_shape),
        config_text(config),
    )
    return result if out is None else out.copy_(result)


def problem_of_call(*, block_shape: Sequence[int] | None = None, **arguments: Any) -> MoEProblem:
    """The problem that `fused_moe` would take a call with these named arguments for. It checks them as that does."""
    return _describe(MoEArguments(**arguments), block_shape)[0]


# Opaque to torch.compile, so the config is chosen at each call, from the real token count.
@torch.library.custom_op("autotune::fused_moe", mutates_args=())
def _op(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    a1_scale: Tensor | None,
    a2_scale: Tensor | None,
    expert_map: Tensor | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    activation: str,
    limit: float | None,
    constants: list[float] | None,
    block_shape: list[int] | None,
    config: str | None,
) -> Tensor:
    args = MoEArguments(x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, a1_scale, a2_scale, expert_map)
    function = Activation(activation, limit, None if constants is None else tuple(constants))
    args = args._replace(activation=function, w1_bias=w1_bias, w2_bias=w2_bias)
    return _run(args, block_shape, json.loads(config) if config else None, None)


@_op.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _run(
    given: MoEArguments, block_shape: Sequence[int] | None, config: serving.GivenConfig, out: Tensor | None
) -> Tensor:
    return run_layer((*given, block_shape), lambda: _describe(given, block_shape), config, out)


def run_layer(
    arguments: Sequence[object],
    describe: Callable[[], tuple[MoEProblem, MoEArguments, Device]],
    config: serving.GivenConfig,
    out: Tensor | None,
    **options: bool,
) -> Tensor:
    """`describe` checks the call. It must depend on nothing but `arguments`, of which x is the first.

    `options` go to `launch`.
    """

    def check_and_launch() -> tuple[Tensor]:
        problem, args, device = describe()
        x = args.x
        if out is not None:
            require_output(out, x.shape, x)
        result = out if out is not None and _can_write(out, args) else x.new_empty(x.shape)
        if len(x) > 0:
            serving.run(
                problem, len(x), device, config, lambda use: launch(problem, args, use, result, device, **options)
            )
        return (result if out is None or out is result else out.copy_(result),)

    (result,) = launch_cache.run(arguments[0], (*arguments, config, out), check_and_launch)
    if out is not None:
        torch.autograd.graph.increment_version(out)  # a kernel's write is unseen by autograd, which may have saved it
    return result


def _can_write(out: Tensor, args: MoEArguments) -> bool:
    """Whether the kernels may write it directly. It may be x itself, which they have read by then."""
    is_x = out.data_ptr() == args.x.data_ptr() and out.stride() == args.x.stride()
    return out.stride(1) == 1 and out.stride(0) >= out.shape[1] and not may_overlap(out, args[is_x:])


def _describe(args: MoEArguments, block_shape: Sequence[int] | None) -> tuple[MoEProblem, MoEArguments, Device]:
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
