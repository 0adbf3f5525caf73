"""How a checkpoint would describe fp8 weights to vLLM."""

from collections.abc import Sequence
from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config


def compressed(layout: str, group: dict[str, Any]) -> Any:
    described = {"format": layout, "config_groups": {"all": {"targets": ["Linear"], **group}}, "ignore": []}
    return get_quantization_config("compressed-tensors").from_config(described)


def fp8_checkpoint(
    block: Sequence[int] | None, scales: str | None, is_static: bool, is_compressed: bool = False
) -> Any:
    if scales == "channel" or is_compressed:
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        rows = {**fp8, "strategy": "tensor" if is_static else "token", "dynamic": not is_static}
        return compressed("float-quantized", {"weights": {**fp8, "strategy": scales}, "input_activations": rows})
    block = list(block) if block else None
    return get_quantization_config("fp8")(True, "static" if is_static else "dynamic", weight_block_size=block)
