"""Keeps gpt-oss's MXFP4 experts as the checkpoint has them, for `experts_implementation="autotune"`.

transformers would dequantise them, or rearrange them for a kernel from the Hub that takes no other implementation.
"""

from functools import partial
from typing import Any

import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from autotune.engines.transformers import NAME, experts


class PackedExperts(torch.nn.Module):
    """Its parameters have the checkpoint's names, so it loads and saves with no conversion."""

    has_gate, has_bias = True, True
    _apply_gate, forward = GptOssExperts._apply_gate, experts.forward

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.alpha, self.limit = plain.alpha, plain.limit
        for name in ("gate_up_proj", "down_proj"):
            count, columns, rows = getattr(plain, name).shape
            for suffix, last in (("blocks", (16,)), ("scales", ())):
                values = torch.empty((count, rows, columns // 32, *last), dtype=torch.uint8, device="meta")
                setattr(self, f"{name}_{suffix}", torch.nn.Parameter(values, requires_grad=False))
            setattr(self, f"{name}_bias", getattr(plain, f"{name}_bias"))


class Quantizer(Mxfp4HfQuantizer):
    """For any other implementation of the experts, it is transformers' own."""

    _is_ours = False

    def validate_environment(self, *args: Any, **named: Any) -> None:
        """That may decide to dequantise, so it waits for a step that sees the model's config."""
        self._validate = partial(super().validate_environment, *args, **named)

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **named: Any) -> None:
        is_asked = model.config.model_type == "gpt_oss" and model.config._experts_implementation == NAME
        self._is_ours = is_asked and self.pre_quantized and not self.quantization_config.dequantize
        if not self._is_ours:
            self._validate()
            return super()._process_model_before_weight_loading(model, *args, **named)
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(
                name, self.quantization_config.modules_to_not_convert
            ):
                model.set_submodule(name, PackedExperts(module))

    def get_weight_conversions(self) -> list[Any]:
        return [] if self._is_ours else super().get_weight_conversions()
