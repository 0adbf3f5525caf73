"""`autotune.linear` and `autotune.norm_linear`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autotune.errors import InputError, printable
from autotune.norm import op as norm
from autotune.problem import cdiv
from autotune.projection.kernels.launch import launch
from autotune.projection.kernels.matrix import LinearCall, norm_of, results_of
from autotune.projection.problem import LinearProblem, is_block
from autotune.projection.settling import settle
from autotune.runtime import serving
from autotune.runtime.calling import Checked, checked, wrap
from autotune.runtime.checks import FLOATS, FP8, HALVES, require, require_fp8, require_together, with_dense_rows
from autotune.runtime.warmup import warmable


@warmable(LinearProblem, "x", "out")
def linear(
    x: Tensor,
    weight: Tensor,
    *,
    weight_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    bias: Tensor | None = None,
    float32_out: bool = False,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `x @ weight.T + bias`. It is made for up to 64 tokens, and is right at any number.

    Args:
        x: [tokens, k], bf16 or fp16. It is never rounded to fp8.
        weight: [n, k], of x's dtype or fp8. For a matrix for each head, x is [tokens, heads, k] and this [heads, n, k].
        weight_scale: For fp8: [row blocks, column blocks] with `block_shape`; without it [n, 1], or one for all.
        block_shape: The rows and columns under one scale.
        bias: [n].
        float32_out: The result is float32, as a router's logits may be.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the result.

    Returns:
        [tokens, n] or [tokens, heads, n], of x's dtype. The same call gives the same bits.
    """
    return run(LinearCall(x, weight, weight_scale, block_shape, bias, float32_out), config, out)[0]


@warmable(LinearProblem, "x", "residual", "addend", "out")
def norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    addend: Tensor | None = None,
    scale: float = 1.0,
    weight_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    bias: Tensor | None = None,
    float32_out: bool = False,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Runs `rms_norm` and then `linear`, in one launch where that is faster. The arguments are theirs.

    Returns:
        The product and the normed rows. With a residual, the sum follows them.
    """
    require("norm_weight", norm_weight, None, FLOATS)
    product = x, weight, weight_scale, block_shape, bias, float32_out
    return tuple(run(LinearCall(*product, norm_weight, residual, addend, eps, offset, scale), config, out))


def _scale_fields(call: LinearCall) -> dict[str, Any]:
    """Returns what the problem says of the scales."""
    scale, block = call.weight_scale, call.block_shape
    if call.weight.dtype not in FP8:
        if scale is not None or block is not None:
            raise InputError(f"weight is {call.weight.dtype}, which has no scales. Drop weight_scale and block_shape.")
        return {}
    if scale is None:
        raise InputError("weight is fp8, and weight_scale is missing. Give its scales.")
    n, k = call.weight.shape
    require("weight_scale", scale, None, FLOATS)
    if block is not None:
        if not is_block(block):
            raise InputError(f"block_shape is {printable(block)}. It must be two sizes, the second a multiple of 32.")
        require("weight_scale", scale, (cdiv(n, block[0]), cdiv(k, block[1])), FLOATS)
        return {"block_shape": tuple(block)}
    if scale.numel() != 1 and scale.shape not in ((n, 1), (n,)):
        raise InputError(
            f"weight_scale has shape {list(scale.shape)}. It must be [{n}, 1] or one value; or else give block_shape."
        )
    return {"scales": "tensor" if scale.numel() == 1 else "channel"}


def problem_of(call: LinearCall) -> LinearProblem:
    """Checks the product's arguments by their shapes and types alone, and returns its problem."""
    x, weight = call.x, call.weight
    has_heads = getattr(weight, "ndim", 2) == 3 and call.norm_weight is None
    require("x", x, ("tokens", "heads", "k") if has_heads else ("tokens", "k"), HALVES)
    require("weight", weight, (*x.shape[1:-1], "n", x.shape[-1]), (x.dtype,) if has_heads else (x.dtype, *FP8))
    if weight.numel() == 0:
        raise InputError(f"weight has shape {list(weight.shape)}. None of its sizes may be 0.")
    n, k = weight.shape[-2:]
    if call.bias is not None:
        require("bias", call.bias, (n,), FLOATS)
    return LinearProblem(
        n=int(n),
        k=int(k),
        dtype=HALVES.get(weight.dtype, "fp8"),
        **_scale_fields(call),
        input_dtype=HALVES[x.dtype],
        heads=len(weight) if has_heads else None,
        transposed=bool(weight.stride(-2) == 1 and weight.stride(-1) != 1 and min(n, k) > 1),
        float32_out=call.float32_out,
    )


def _check(call: LinearCall) -> Checked:
    problem = problem_of(call)
    require_together(x=call.x, weight=call.weight, weight_scale=call.weight_scale, bias=call.bias)
    if problem.is_fp8:
        require_fp8("weight", call.weight, serving.device_of("x", call.x))
    call = call._replace(x=with_dense_rows(call.x), bias=call.bias if call.bias is None else call.bias.contiguous())
    if (before := norm_of(call)) is None:
        return checked(problem, call, launch)
    _, before = norm.describe(before, "norm_weight")
    call = call._replace(norm_weight=before.weight, residual=before.residual, addend=before.addend)
    return checked(problem, call, launch, kind="normed")


def _settle(call: LinearCall) -> None:
    settle(call.weight, call.weight_scale)


run = wrap("linear", LinearCall, _check, results_of, before=_settle)


@warmable(LinearProblem, "x", "residual", "addend")
def any_linear(out: Tensor | None = None, **fields: Any) -> Sequence[Tensor]:
    """Runs a call that may have a norm or not, by its fields."""
    return run(LinearCall(**fields), None, out)
