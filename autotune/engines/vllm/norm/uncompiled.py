"""Enters the norms of a model that vLLM does not compile."""

from functools import partial
from typing import Any

from autotune.engines.layers.norm import Norm, NormSteps, norms_of_rows
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.graphs import rewriting
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps

CUDA, FLASHINFER = "VLLM_C", "CUTE_DSL"
# By class: what it adds to its weight, and whose kernel it runs.
_CLASSES = {
    "vllm.model_executor.layers.layernorm:RMSNorm": (0.0, CUDA),
    "vllm.model_executor.layers.layernorm:GemmaRMSNorm": (1.0, CUDA),
    "vllm.models.qwen3_5.nvidia.model:Qwen3_5RMSNorm": (1.0, FLASHINFER),
}


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    if rewriting.is_compiled(config, model):
        return
    require_plain_steps(config, plugin, "norm")
    for layer, kind in norms_of_rows(model, config.model_config.hf_text_config, _CLASSES):
        offset, default = _CLASSES[kind]
        steps = NormSteps(plugin, default, config.scheduler_config.max_num_batched_tokens)
        layer.forward = Norm(layer, offset, steps, layer.forward).forward


def install(plugin: Plugin) -> None:
    after_loading("Each norm of an uncompiled model", partial(_enter, plugin))
