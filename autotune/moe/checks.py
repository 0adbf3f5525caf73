"""Checks an MoE layer's weights and a step's rows, and brings them into the one form that the kernels take."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError
from autotune.moe.activations import Activation
from autotune.moe.arguments import SCALE_SUFFIXES, MoEArguments, Scales
from autotune.moe.formats import WeightFormat
from autotune.moe.problem import MoEProblem
from autotune.runtime.checks import FLOATS, HALVES, INDICES, require, require_number, require_together

_problem = cache(MoEProblem)


def activation_parts(given: str | Activation, limit: float | None) -> tuple[str, float | None, Any]:
    """Returns the arguments of `Activation`."""
    if isinstance(given, Activation):
        return given.name, given.limit if limit is None else limit, given.constants
    if not isinstance(given, str):
        raise InputError(f"activation is a {type(given).__name__}. Give a name, such as 'silu', or an Activation.")
    return given, limit, None


def named_tensors(args: MoEArguments) -> dict[str, Tensor]:
    named = args._asdict()
    for matrix in ("w1", "w2"):
        if isinstance(scales := named[f"{matrix}_scale"], Scales):
            named |= {f"{matrix}_{part}": each for part, each in zip(SCALE_SUFFIXES, scales, strict=True)}
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def check_weights(
    args: MoEArguments, weight_format: WeightFormat, block_shape: Sequence[int] | None, device: Device
) -> tuple[MoEArguments, dict[str, Any]]:
    """Checks a three-dimensional w1 of this format. Also returns the fields of the problem that the weights settle."""
    activation = Activation(*activation_parts(args.activation, args.swiglu_limit))
    parts, per_byte, (experts, rows, columns) = 1 + activation.is_gated, weight_format.per_byte, args.w1.shape
    if rows % parts or args.w1.numel() == 0:
        raise InputError(f"w1 has shape {list(args.w1.shape)}. Each expert needs gate rows, then as many up rows.")
    hidden, intermediate = columns * per_byte, rows // parts
    require("w2", args.w2, (experts, hidden, intermediate // per_byte), (args.w1.dtype,))
    biases: dict[str, Any] = {}
    for name, bias, width in (("w1_bias", args.w1_bias, rows), ("w2_bias", args.w2_bias, hidden)):
        if bias is not None:
            require(name, bias, (experts, width), FLOATS)
            biases[name] = bias.contiguous()
    args, options = weight_format.check_call(args._replace(**biases), block_shape, parts, device)
    sizes = {"experts": experts, "hidden": hidden, "intermediate": intermediate}
    return args, {**sizes, "dtype": weight_format.name, "bias": bool(biases), **options, **activation.fields()}


def check_step(args: MoEArguments, fields: Mapping[str, Any]) -> tuple[MoEProblem, MoEArguments]:
    """Checks a step, given an x that has been checked and the fields from `check_weights`."""
    x, topk_ids, expert_map = args.x, args.topk_ids, args.expert_map
    require("topk_ids", topk_ids, (len(x), "topk"), INDICES)
    require("topk_weights", args.topk_weights, topk_ids.shape, FLOATS)
    if topk_ids.shape[1] == 0:
        raise InputError("topk_ids has no columns. Each token needs at least one choice; -1 stands for none.")
    if expert_map is not None:
        require("expert_map", expert_map, ("global experts",), INDICES)
    if args.addend is not None:
        require("addend", args.addend, x.shape, (x.dtype,))
    if args.scale is not None:
        require_number("scale", args.scale)
    require_together(**(tensors := named_tensors(args)))
    everywhere = None if expert_map is None else expert_map.shape[0]
    problem = _problem(topk=topk_ids.shape[1], global_experts=everywhere, input_dtype=HALVES[x.dtype], **fields)
    dense = ("topk_weights", "topk_ids", "expert_map", "addend")
    copies: dict[str, Any] = {name: tensors[name].contiguous() for name in dense if name in tensors}
    return problem, args._replace(x=x if x.stride(1) == 1 else x.contiguous(), **copies)
