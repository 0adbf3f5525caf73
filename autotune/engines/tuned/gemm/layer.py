"""One GPU's share of a dense layer with block-fp8 weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DenseLayer:
    n: int  # outputs
    k: int  # inputs
    block_shape: tuple[int, ...] = (128, 128)
    dtype: str = "bf16"  # of the result
