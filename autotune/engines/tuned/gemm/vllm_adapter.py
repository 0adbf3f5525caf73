"""Where vLLM has its Triton kernel for dense block-fp8 layers."""

from vllm.model_executor.layers.quantization.utils import fp8_utils

module, multiply = fp8_utils, fp8_utils.w8a8_triton_block_scaled_mm
