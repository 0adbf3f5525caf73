"""Once a model is loaded, names each class of layer that no hook of ours has met."""

from collections.abc import Callable
from typing import Any

import wrapt
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from autotune.engines.fallback import falling_back, say_once
from autotune.engines.plugin import Plugin

_ATTENTION_OPS = ("decode", "varlen", "mla", "sparse-mla")


def name_the_unknown(plugin: Plugin, model: Any) -> None:
    for layer in model.modules():
        experts = getattr(layer, "routed_experts", None)
        name = type(layer if experts is None else experts).__name__
        if experts is not None and plugin.switch.covers("moe") and not hasattr(experts, "autotune_plugin"):
            say_once("An MoE layer", "vLLM", f"no hook of ours takes a {name}")
        # Mamba layers, the gated delta rule and the caches of indexers have this base class too.
        is_attention = isinstance(layer, AttentionLayerBase) and name.endswith(("Attention", "MLA"))
        is_attention = is_attention and not layer.get_attn_backend().is_ssm()
        is_met = hasattr(getattr(layer, "impl", None), "autotune_steps") or hasattr(layer, "autotune_is_met")
        if is_attention and not is_met and any(map(plugin.switch.covers, _ATTENTION_OPS)):
            backend = layer.get_attn_backend().get_name()
            say_once("An attention layer", "vLLM", f"no hook of ours takes a {name} on {backend}")


def install(plugin: Plugin) -> None:
    def load_model(load: Callable[..., Any], loader: Any, args: Any, named: dict[str, Any]) -> Any:
        model = load(*args, **named)
        with falling_back("A layer that we could not name", "vLLM"):
            name_the_unknown(plugin, model)
        return model

    wrapt.wrap_function_wrapper(BaseModelLoader, "load_model", load_model)
