"""One of an engine's layers, on one of its back ends or on ours, as a back end that can be checked and timed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.backend import Backend
from autotune.device import Device
from autotune.engines.declining import last_reason
from autotune.errors import AutotuneError
from autotune.moe.backend import TritonMoE
from autotune.moe.checks import named_tensors
from autotune.moe.kernels.layout import MoEArguments
from autotune.moe.problem import MoEProblem
from autotune.problem import Config
from autotune.runtime import serving
from autotune.store.comparisons import OURS, ROUTED
from autotune.target import Expected

# Back ends round to fp8 in places and groups of their own, and each such rounding moves a row by about 3%. A wrong
# scale, expert or page moves it by over 30%, since the inputs are made so.
_FP8_TOLERANCE = 0.15
_MORE_ROUNDINGS = 2.5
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


class Step(NamedTuple):
    plain: Any  # the operation's own arguments
    run: Callable[[], Tensor]


@dataclass(frozen=True)
class EngineLayer(Backend):
    """`load` gives a `Step`. Ours runs through the plugin, so its time holds all that a server would pay."""

    name: str = OURS
    flag: str = ""  # selects it in a server, as the lineup says; ours has none

    @property
    def is_ours(self) -> bool:
        return self.name in (OURS, ROUTED)

    def plain(self, loaded: Step) -> Any:
        return loaded.plain

    def launch(self, loaded: Step, config: Config, device: Device) -> Tensor:
        result = loaded.run()
        if self.is_ours and not serving.has_served(self.problem):
            raise AutotuneError(f"the plugin leaves it to the engine, because {last_reason() or 'it is not asked'}")
        return result

    def numerics(self, config: Config) -> Hashable:
        is_known = self.is_ours and isinstance(self.problem, MoEProblem)
        return TritonMoE(self.problem).numerics(config) if is_known else None  # type: ignore[arg-type]

    def allowed(self, expected: Expected) -> Expected:
        if self.is_ours:
            return expected
        if "fp8" in self.problem.shape().values():
            return Expected(expected.value, _FP8_TOLERANCE)
        return replace(expected, tolerance=_MORE_ROUNDINGS * expected.tolerance)


@contextmanager
def building(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """As the engines' loaders build a model."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(before)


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
