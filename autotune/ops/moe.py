"""`autotune.fused_moe`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError
from autotune.kernels.moe.launch import launch
from autotune.kernels.moe.layout import MoEArguments
from autotune.kernels.moe.problem import ACTIVATIONS, MoEProblem
from autotune.ops import serving, shortcut
from autotune.ops.checks import FLOATS, FP8, HALVES, INDICES, require, require_fp8, require_together
from autotune.ops.custom import config_text, needs_custom_op
from autotune.problem import cdiv

_ACTIVATIONS = {**{name: name for name in ACTIVATIONS}, "gelu-tanh": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_problem = cache(MoEProblem)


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
    activation: str = "silu",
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
        activation: "silu", "gelu" or "gelu_tanh"; or "relu2", for which w1 has no gate rows: `w2 @ relu(w1 @ x) ** 2`.
        expert_map: [global experts], from an id to its place in the weights, or to -1 if it is held elsewhere.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the result. It may be x.

    Returns:
        [tokens, hidden], of x's dtype. The same call gives the same bits, but a token's bits may depend on its batch.
    """
    args = MoEArguments(
        x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, a1_scale, a2_scale, expert_map, activation
    )
    if not needs_custom_op(x, w1, w2, topk_weights):
        return _run(args, block_shape, config, out)
    if out is not None:
        require("out", out, x.shape, (x.dtype,))
    result = _op(*args, None if block_shape is None else list(block_shape), config_text(config))
    return result if out is None else out.copy_(result)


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
    activation: str,
    block_shape: list[int] | None,
    config: str | None,
) -> Tensor:
    args = MoEArguments(
        x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, a1_scale, a2_scale, expert_map, activation
    )
    return _run(args, block_shape, json.loads(config) if config else None, None)


@_op.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _run(
    given: MoEArguments, block_shape: Sequence[int] | None, config: serving.GivenConfig, out: Tensor | None
) -> Tensor:
    arguments = (*given, block_shape, config, out)
    return shortcut.run(given.x, arguments, lambda: (_check_and_launch(given, block_shape, config, out),))[0]


def _check_and_launch(
    given: MoEArguments, block_shape: Sequence[int] | None, config: serving.GivenConfig, out: Tensor | None
) -> Tensor:
    problem, args, device = _describe(given, block_shape)
    x = args.x
    if out is not None:
        require("out", out, x.shape, (x.dtype,))
        require_together(x=x, out=out)
    result = out if out is not None and out.stride(1) == 1 and out.stride(0) >= x.shape[1] else x.new_empty(x.shape)
    if x.shape[0] > 0:
        serving.run(problem, x.shape[0], device, config, lambda chosen: launch(problem, args, chosen, result))
    return result if out is None or out is result else out.copy_(result)


def _describe(args: MoEArguments, block_shape: Sequence[int] | None) -> tuple[MoEProblem, MoEArguments, Device]:
    """Check a call, and bring its arguments into the one form that the kernels take."""
    x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, a1_scale, a2_scale, expert_map, activation = args
    require("x", x, ("tokens", "hidden"), HALVES)
    tokens, hidden = x.shape
    if activation not in _ACTIVATIONS:
        raise InputError(f"activation is {activation!r}. Use one of: {', '.join(ACTIVATIONS)}.")
    parts = 1 if activation == "relu2" else 2
    require("w1", w1, ("experts", f"{parts} * intermediate", hidden), (x.dtype, *FP8))
    experts, rows, _ = w1.shape
    if rows % parts or w1.numel() == 0:
        raise InputError(f"w1 has shape {list(w1.shape)}. Each expert needs gate rows, then as many up rows.")
    require("w2", w2, (experts, hidden, rows // parts), (w1.dtype,))
    require("topk_ids", topk_ids, (tokens, "topk"), INDICES)
    require("topk_weights", topk_weights, topk_ids.shape, FLOATS)
    if topk_ids.shape[1] == 0:
        raise InputError("topk_ids has no columns. Each token needs at least one choice; -1 stands for none.")
    if expert_map is not None:
        require("expert_map", expert_map, ("global experts",), INDICES)
        expert_map = expert_map.contiguous()
    device = serving.device_of("x", x)

    block, scales = None, None
    if w1.dtype in FP8:
        require_fp8("w1", w1, device)
        block = _block(block_shape)
        w1_scale = _scale_grid("w1", w1, w1_scale, block, parts)
        w2_scale = _scale_grid("w2", w2, w2_scale, block, 1)
        if block is None:
            scales = "channel" if w1_scale.shape[1] > parts or w2_scale.shape[1] > 1 else "tensor"
        _require_static_scales(a1_scale, a2_scale)
    elif any(given is not None for given in (w1_scale, w2_scale, a1_scale, a2_scale, block_shape)):
        raise InputError(f"w1_scale, w2_scale, a1_scale, a2_scale and block_shape are for fp8, but w1 is {w1.dtype}.")
    require_together(
        x=x, w1=w1, w2=w2, topk_weights=topk_weights, topk_ids=topk_ids, expert_map=expert_map,
        w1_scale=w1_scale, w2_scale=w2_scale, a1_scale=a1_scale, a2_scale=a2_scale,
    )  # fmt: skip

    problem = _problem(
        experts, hidden, rows // parts, topk_ids.shape[1], HALVES.get(w1.dtype, "fp8"), block, scales,
        a1_scale is not None, None if expert_map is None else expert_map.shape[0], parts == 1,
    )  # fmt: skip
    args = MoEArguments(
        x if x.stride(1) == 1 else x.contiguous(), w1, w2, topk_weights.contiguous(), topk_ids.contiguous(),
        w1_scale, w2_scale, a1_scale, a2_scale, expert_map, _ACTIVATIONS[activation],
    )  # fmt: skip
    return problem, args, device


def _block(block_shape: Sequence[int] | None) -> tuple[int, int] | None:
    match block_shape:
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 32 == 0:
            return rows, columns
    raise InputError(f"block_shape is {block_shape!r}. It must be two sizes, the second a multiple of 32.")


def _scale_grid(name: str, w: Tensor, scale: Tensor | None, block: tuple[int, int] | None, parts: int) -> Tensor:
    """A view of any kind of weight scale as [experts, row blocks, column blocks]."""
    if scale is None:
        raise InputError(f"{name} is fp8, so {name}_scale is needed.")
    require(f"{name}_scale", scale, None, FLOATS)
    experts, rows, columns = w.shape
    if block is not None:
        if scale.shape != (experts, parts * cdiv(rows // parts, block[0]), cdiv(columns, block[1])):
            require(f"{name}_scale", scale, (experts, cdiv(rows, block[0]), cdiv(columns, block[1])), FLOATS)
        return scale
    if scale.numel() == 1:
        return scale.reshape(1, 1, 1).expand(experts, 1, 1)
    shape = (*scale.shape, 1, 1)[: max(3, scale.ndim)]
    if shape not in ((experts, 1, 1), (experts, parts, 1), (experts, rows, 1)):
        raise InputError(
            f"{name}_scale has shape {list(scale.shape)}. It must be [{experts}] or [{experts}, {rows}]; "
            "for block scales, give block_shape too."
        )
    return scale.view(shape)


def _require_static_scales(a1_scale: Tensor | None, a2_scale: Tensor | None) -> None:
    if (a1_scale is None) != (a2_scale is None):
        raise InputError("Give both a1_scale and a2_scale, or neither.")
    for name, scale in (("a1_scale", a1_scale), ("a2_scale", a2_scale)):
        if scale is not None:
            require(name, scale, None, FLOATS)
            if scale.numel() != 1:
                raise InputError(f"{name} has {scale.numel()} elements. Give one, such as {name}.max().")
