"""Enters the norms of a loaded model."""

from functools import partial
from typing import Any

from autotune.engines.fallback import falling_back, require_none
from autotune.engines.layers.norm import Norm, NormSteps, norms_of_rows
from autotune.engines.plugin import Plugin
from autotune.engines.sglang import settings
from autotune.engines.sglang.loaded import after_loading

DEFAULT = "SGLANG"
_OFFSETS = {"sglang.srt.layers.layernorm:RMSNorm": 0.0, "sglang.srt.layers.layernorm:GemmaRMSNorm": 1.0}
_OPTIONS = ("cast_x_before_out_mul", "fp32_residual", "override_orig_dtype", "_quant_linear")


def enter(plugin: Plugin, described: Any, model: Any) -> None:
    settings.require_plain_steps(plugin, "norm")
    for layer, kind in norms_of_rows(model, described.hf_text_config, _OFFSETS):
        with falling_back(NormSteps.title, "SGLang"):
            require_none({f"it sets {name}": getattr(layer, name, None) for name in _OPTIONS})
            steps = NormSteps(plugin, DEFAULT, settings.most_tokens())
            layer.forward = Norm(layer, _OFFSETS[kind], steps, layer.forward).forward


def install(plugin: Plugin) -> None:
    after_loading("Each norm", partial(enter, plugin))
