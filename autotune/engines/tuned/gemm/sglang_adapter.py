"""Where SGLang has its Triton kernel for dense block-fp8 layers."""

from sglang.kernels.ops.gemm import fp8_kernel

module, multiply = fp8_kernel, fp8_kernel.w8a8_block_fp8_matmul_triton
