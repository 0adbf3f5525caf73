"""The engines' Triton matrix product for dense layers with block-fp8 weights."""
