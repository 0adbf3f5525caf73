"""One GPU's share of a dense layer with block-fp8 weights."""

from dataclasses import dataclass

from autotune.models.files import Model
from autotune.models.quantisation import half_dtype, linear_block
from autotune.models.split import Split, distinct
from autotune.projection.model import dense_layers


@dataclass(frozen=True)
class DenseLayer:
    n: int  # outputs
    k: int  # inputs
    block_shape: tuple[int, ...] = (128, 128)
    dtype: str = "bf16"  # of the result


def block_fp8_layers(model: Model, split: Split, with_shared_experts: bool) -> list[DenseLayer]:
    return distinct(
        DenseLayer(n, k, block, half_dtype(model))
        for name, n, k in dense_layers(model, split, with_shared_experts)
        if (block := linear_block(model, name))
    )
