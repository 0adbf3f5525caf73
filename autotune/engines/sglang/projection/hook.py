"""Enters each linear layer of a loaded model whose weights are 16-bit, or fp8 in blocks."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor

from autotune.engines.fallback import require_none
from autotune.engines.layers.projection import CUBLAS, Projection, winning_projections
from autotune.engines.plugin import Plugin
from autotune.engines.sglang.loaded import after_loading
from autotune.engines.sglang.settings import require_plain_steps
from autotune.projection.kernels.matrix import LinearCall


class _Layer(Projection):
    def call(self, x: Any, bias: Tensor | None) -> LinearCall:
        layer = self.layer
        if self.default == CUBLAS:
            return LinearCall(x, layer.weight, bias=bias)
        return LinearCall(x, layer.weight, layer.weight_scale_inv, list(layer.quant_method.weight_block_size), bias)

    def in_their_place(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if layer is not self.layer:
            return self.theirs(layer, x, bias)
        return self.project(x, bias, lambda: self.theirs(layer, x, bias))


def projection_of(layer: Any) -> Any:
    """Returns None for a module that is no linear layer. Raises `InputError` if we may not read its weights."""
    if not isinstance(layer, LinearBase):
        return None
    method = layer.quant_method
    if type(method) is UnquantizedLinearMethod:
        return _Layer(layer, method, "apply", CUBLAS)
    require_none({f"we cannot read the weights of {type(method).__name__}": type(method) is not Fp8LinearMethod})
    require_none({"its fp8 weights have no scales by block": not method.block_quant})
    is_rearranged = method.use_marlin or method.use_mxfp8 or method.block_fp8_as_mxfp8
    require_none({"SGLang has rearranged its weights": is_rearranged or layer.weight_scale_inv.dtype != torch.float32})
    kernel = getattr(method.w8a8_block_fp8_linear, "func", method.w8a8_block_fp8_linear)
    return _Layer(layer, method, "apply", kernel.__name__.partition("_w8a8")[0].upper())


def enter(plugin: Plugin, described: Any, model: Any) -> None:
    require_plain_steps(plugin, "linear")
    for projection in winning_projections(plugin, model, described.dtype, projection_of).values():
        projection.enter()


def install(plugin: Plugin) -> None:
    after_loading("Each projection", partial(enter, plugin))
