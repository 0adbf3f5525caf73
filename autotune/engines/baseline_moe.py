"""What the MoE baselines of both engines share: our weights, put where a checkpoint's would go."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotune.engines.baseline import BaselineLayer
from autotune.moe.arguments import MoEArguments
from autotune.moe.backend import TritonMoE
from autotune.moe.checks import named_tensors
from autotune.moe.problem import MoEProblem
from autotune.problem import Config

_FP4_ROW_SCALE = 0.1  # with it, e2m1 and e4m3 reach 269
# The engines' names for our arguments.
_PARAMETERS = {
    "w1": ("w13_weight", "w13_weight_packed"),
    "w2": ("w2_weight", "w2_weight_packed"),
    "w1_scale": ("w13_weight_scale_inv", "w13_weight_scale"),
    "w2_scale": ("w2_weight_scale_inv", "w2_weight_scale"),
    "w1_global_scale": ("w13_weight_scale_2",),
    "w2_global_scale": ("w2_weight_scale_2",),
    "w1_zero": ("w13_weight_zero_point",),
    "w2_zero": ("w2_weight_zero_point",),
    "a1_scale": ("w13_input_scale",),
    "a2_scale": ("w2_input_scale",),
    "w1_bias": ("w13_bias", "w13_weight_bias"),
    "w2_bias": ("w2_bias", "w2_weight_bias"),
}


@dataclass(frozen=True)
class BaselineMoE(BaselineLayer):
    problem: MoEProblem

    def numerics(self, config: Config) -> Hashable:
        """Where ours rounds is known, so the reference can follow it."""
        return TritonMoE(self.problem).numerics(config) if self.is_ours else None


def _fill(parameter: Tensor, values: Tensor, parts: int) -> None:
    """A back end may have padded the layer, with each of gate and up in a half of its own."""
    if parameter.ndim < values.ndim or values.numel() == 1:  # one scale, for the layer or for each expert
        parameter.copy_(values.view(-1, *[1] * (parameter.ndim - 1)))
        return
    parameter.view(torch.uint8).zero_()
    for into, part in zip(parameter.chunk(parts, 1), values.chunk(parts, 1), strict=True):
        into[tuple(map(slice, part.shape))].copy_(part)


def _as_loaded(name: str, values: Tensor, is_interleaved: bool) -> Tensor:
    if name.endswith("_zero"):  # those of eight rows share an int32
        return (values[:, ::2] | values[:, 1::2] << 4).mT.contiguous().view(torch.int32).mT
    return values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if is_interleaved else values


def load_experts(layer: Any, args: MoEArguments, problem: MoEProblem, is_interleaved: bool = False) -> None:
    """Puts our weights where a checkpoint's would go, and lets the layer's back end repack them."""
    tensors = named_tensors(args)
    if problem.dtype == "nvfp4":  # for back ends that round the rows to it too
        tensors |= dict.fromkeys(("a1_scale", "a2_scale"), args.x.new_tensor([_FP4_ROW_SCALE], dtype=torch.float32))
    for ours in tensors.keys() & _PARAMETERS.keys():
        parameter = next(found for name in _PARAMETERS[ours] if (found := getattr(layer, name, None)) is not None)
        values, is_first = tensors[ours], ours.startswith("w1")
        into = (
            parameter.data.view(values.dtype) if ours in ("w1", "w2") and problem.format.is_packed else parameter.data
        )
        parts = problem.parts if is_first and not is_interleaved else 1
        _fill(into, _as_loaded(ours, values, is_first and is_interleaved), parts)
    layer.quant_method.process_weights_after_loading(layer)
