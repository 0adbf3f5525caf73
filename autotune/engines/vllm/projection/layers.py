"""The kinds of vLLM's linear layers whose weights our kernels read."""

import json
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from autotune.engines.fallback import require_none
from autotune.engines.interfaces import Need, first_changed
from autotune.engines.layers.projection import CUBLAS, Projection
from autotune.engines.vllm.graphs.offers import offer
from autotune.errors import InputError
from autotune.projection.kernels.matrix import LinearCall

_FP8 = "vllm.model_executor.kernels.linear.fp8."
# These keep the weights and their scales as a checkpoint has them.
_FP8_KERNELS = (
    "ChannelWiseTorchFp8LinearKernel",
    "CutlassFp8BlockLinearKernel",
    "CutlassFp8LinearKernel",
    "DeepGemmFp8BlockLinearKernel",
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
    "PerTensorTorchFp8LinearKernel",
    "TritonFp8BlockLinearKernel",
)


class Offering(Projection):
    """While the model is traced, it offers our kernel to the pass. In a plain call it decides by itself."""

    settings: str | None = None  # of its offers, once it is to make them

    def make_offers(self) -> None:
        call = self.call(None, None)
        self.settings = json.dumps(
            {"default": self.default, "block_shape": call.block_shape, "float32_out": call.float32_out}
        )

    def traced(self, theirs: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.settings is None:
            return theirs
        call = self.call(x, bias)
        return offer([theirs], "linear", [x, call.weight, call.weight_scale, bias], self.settings)[0]


class _Plain(Offering):
    def call(self, x: Any, bias: Tensor | None) -> LinearCall:
        return LinearCall(x, self.layer.weight, bias=bias)

    def in_their_place(self, layer: Any, x: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer is not self.layer:
            return self.theirs(layer, x, weight, bias)
        return self.project(x, bias, lambda: self.theirs(layer, x, weight, bias))


class _Gate(Offering):
    """A router whose logits are float32 chooses among kernels of its own."""

    def call(self, x: Any, bias: Tensor | None) -> LinearCall:
        return LinearCall(x, self.layer.weight, float32_out=True)

    def in_their_place(self, x: Tensor) -> Any:
        logits = self.project(x, None, lambda: self.theirs(x)[0] if self.layer.return_bias else self.theirs(x))
        return (logits, None) if self.layer.return_bias else logits


class _Fp8(Offering):
    def call(self, x: Any, bias: Tensor | None) -> LinearCall:
        given = self._owner._get_layer_params(self.layer)
        if "Block" in self.default:
            return LinearCall(x, given.weight, given.block_scale, list(self.layer.weight_block_size), bias)
        return LinearCall(x, given[0].t(), given[1], bias=bias)

    def in_their_place(self, layer: Any, x: Any, bias: Tensor | None = None, **others: Any) -> Tensor:
        if layer is not self.layer or others:
            return self.theirs(layer, x, bias, **others)
        return self.project(x, bias, lambda: self.theirs(layer, x, bias))


def _unquantised(layer: Any) -> Projection:
    method = layer.quant_method
    if type(layer) is GateLinear and layer.out_dtype == torch.float32 and layer.bias is None:
        return _Gate(layer, layer, "forward", "GATE")
    is_cublas = method._gemm_impl in (utils.cuda_unquantized_gemm, utils.default_unquantized_gemm)
    require_none(
        {"vLLM has a kernel of its own for its shape": not is_cublas or getattr(layer, "use_skinny_gemm", False)}
    )
    return _Plain(layer, method, "_gemm_impl", CUBLAS)


def projection_of(layer: Any) -> Any:
    """Returns None for a module that is no linear layer. Raises `InputError` if we may not read its weights."""
    if not isinstance(layer, LinearBase):
        return None
    method = layer.quant_method
    if type(method) is UnquantizedLinearMethod:
        return _unquantised(layer)
    parts = (*vars(method).values(), *vars(getattr(layer, "scheme", method)).values())
    kernel = next((each for each in parts if type(each).__name__.endswith("Kernel")), method)
    if (name := type(kernel).__name__) not in _FP8_KERNELS or not type(kernel).__module__.startswith(_FP8):
        raise InputError(f"we cannot read the weights of {name}")
    parameters = "layer x bias kwargs" if "Block" in name else "layer x bias"
    if changed := first_changed([Need(f"{type(kernel).__module__}:{name}.apply_weights", parameters)]):
        raise InputError(changed)
    found = _Fp8(layer, kernel, "apply_weights", name.removesuffix("LinearKernel"))
    sizes = (
        getattr(layer, "output_size_per_partition", layer.output_size),
        getattr(layer, "input_size_per_partition", layer.input_size),
    )
    require_none({"vLLM has padded or stacked its weights": found.call(None, None).weight.shape != sizes})
    return found
