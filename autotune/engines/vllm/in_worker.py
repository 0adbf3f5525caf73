"""What `autotune bench` and `autotune profile` need inside vLLM's workers, which import this before the model."""

import logging
import zlib
from dataclasses import astuple
from logging.handlers import BufferingHandler
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from autotune import device as devices
from autotune.engines.vllm.step_costs import step_costs
from autotune.measure.roofline import measure_peak_rates
from autotune.runtime.checks import FP8

LOAD_FORMAT = "autotune_random"
_FP8_DEVIATION = 32.0
_INPUT_SCALE = 0.05
_ROUTER_GAIN = 3.0
_said = BufferingHandler(1 << 20)
logging.getLogger("autotune").addHandler(_said)


def _normal(weight: Tensor, deviation: float, name: str) -> None:
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    for part in weight if weight.ndim > 2 else [weight]:  # an expert at a time, to need little memory
        part.copy_(torch.randn(part.shape, device=part.device, generator=generator).mul_(deviation))


def _neutral_norms(model: Any) -> dict[str, float]:
    """Returns the weight with which each norm scales by 1.

    Those of Gemma and Qwen3-Next add 1 to it, and are built with 0.
    """
    return {
        f"{name}.weight": float(not getattr(norm, "zero_centered_gamma", not norm.weight.any()))
        for name, norm in model.named_modules()
        if "norm" in name.rpartition(".")[2] and isinstance(getattr(norm, "weight", None), Tensor)
    }


def _sharpen_routers(model: Any) -> None:
    """They choose the same experts, but give the last ones, which rounding often changes, a small share.

    That is for a softmax only. A sigmoid's best scores would all round to 1.
    """
    if all(getattr(each, "scoring_func", "softmax") == "softmax" for each in model.modules()):
        for each in model.modules():
            if isinstance(each, GateLinear) and each.weight.dtype not in FP8:
                each.weight.data.mul_(_ROUTER_GAIN)


@register_model_loader(LOAD_FORMAT)
class RandomWeights(DummyModelLoader):
    """Weights that keep a row's size. vLLM's dummy ones are so small that no layer would show in the result."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        norms = _neutral_norms(model)
        super().load_weights(model, model_config)
        parameters = {name: each.data for name, each in model.named_parameters() if each.is_floating_point()}
        for name, weight in parameters.items():
            if name.endswith("input_scale"):
                weight.fill_(_INPUT_SCALE)
            elif name in norms:
                weight.fill_(norms[name])
            elif name.endswith("weight") and weight.ndim > 1:
                deviation = 1.0 if "embed" in name else weight.shape[-1] ** -0.5
                _normal(weight, _FP8_DEVIATION if weight.dtype in FP8 else deviation, name)
                for scale in (f"{name}_scale", f"{name}_scale_inv") if weight.dtype in FP8 else ():
                    if scale in parameters:
                        parameters[scale].fill_(deviation / _FP8_DEVIATION)
        if model_config.is_hybrid:  # recurrent layers amplify a changed expert until right kernels disagree
            _sharpen_routers(model)


class Extension:
    """Its methods become the worker's."""

    def autotune_room_tokens(self: Any) -> int:
        return self.cache_config.num_gpu_blocks * self.cache_config.block_size

    def autotune_said(self) -> list[str]:
        return [record.getMessage() for record in _said.buffer]

    def autotune_start_trace(self) -> None:
        self._autotune_trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._autotune_trace.start()

    def autotune_end_trace(self) -> list[tuple[str, float, float]]:
        torch.cuda.synchronize()
        self._autotune_trace.stop()
        on_gpu = (each for each in self._autotune_trace.events() or () if each.device_type.name == "CUDA")
        return [(each.name, each.time_range.start, each.time_range.end) for each in on_gpu]

    def autotune_costs(self: Any, requests: int, queries: int, keys: int) -> list[tuple[Any, ...]]:
        return [(part, *astuple(cost)) for part, cost in step_costs(self.get_model(), requests, queries, keys)]

    def autotune_peak_rates(self) -> tuple[float, ...]:
        return astuple(measure_peak_rates(devices.select()))
