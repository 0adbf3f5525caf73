"""Once a model is loaded, names each class of layer that no hook of ours has met."""

from typing import Any

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from autotune.engines.fallback import say_once
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.loaded import after_loading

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
    after_loading("A layer that we could not name", lambda config, model: name_the_unknown(plugin, model))
