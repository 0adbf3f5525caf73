"""Enters the norms of a model that vLLM does not compile."""

from functools import partial
from typing import Any

from autotune.engines.layers.norm import Norm, NormSteps
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.graphs import rewriting
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps

CUDA, FLASHINFER = "VLLM_C", "FLASHINFER"
# By class: what it adds to its weight, and whose kernel it runs.
_CLASSES = {"RMSNorm": (0.0, CUDA), "GemmaRMSNorm": (1.0, CUDA), "Qwen3_5RMSNorm": (1.0, FLASHINFER)}


def _is_plain(layer: Any) -> bool:
    is_whole = getattr(layer, "variance_size_override", None) is None and getattr(layer, "has_weight", True)
    return type(layer).__module__.startswith("vllm.") and type(layer).__name__ in _CLASSES and is_whole


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    if rewriting.is_compiled(config, model):
        return
    require_plain_steps(config, plugin, "norm")
    text = config.model_config.hf_text_config
    widths = text.hidden_size, getattr(text, "q_lora_rank", None)
    for layer in model.modules():
        if _is_plain(layer) and len(layer.weight) in widths:
            offset, default = _CLASSES[type(layer).__name__]
            steps = NormSteps(plugin, default, config.scheduler_config.max_num_batched_tokens)
            layer.forward = Norm(layer, offset, steps, layer.forward).forward


def install(plugin: Plugin) -> None:
    after_loading("Each norm of an uncompiled model", partial(_enter, plugin))
