"""Takes a whole attention layer from a back end whose metadata we cannot read, such as FlashInfer.

The layer is built again on vLLM's Triton back end, with ours for all steps. No registry of vLLM's can choose a back end
layer by layer, so this hook wraps the layer's constructor.
"""

from collections.abc import Callable
from dataclasses import replace
from inspect import signature
from typing import Any

import wrapt
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from autotune.engines.choosing import takes_layer
from autotune.engines.fallback import falling_back, require_none
from autotune.engines.plugin import Plugin, Switch
from autotune.engines.vllm import registries
from autotune.engines.vllm.agreement import all_agree
from autotune.engines.vllm.attention.hook import AttentionSteps, parts_of
from autotune.engines.vllm.obstacles import require_free_layout
from autotune.runtime.checks import HALVES

_BOTH = frozenset(("decode", "varlen"))


def _rounds_queries(layer: Any) -> bool:
    return layer.query_quant is not None and layer.impl.supports_quant_query_input


def _wins_whole(plugin: Plugin, layer: Any, config: Any, default: str) -> bool:
    require_free_layout(config)
    is_forced = plugin.switch.forced >= _BOTH
    apart = f"{default} cannot share a layer with us"
    require_none(
        {
            f"{apart}, and only a part of it was asked for": not (is_forced or plugin.switch.is_measured),
            f"{apart}, and a hybrid model's pages are sized only later": not is_forced
            and config.model_config.is_hybrid,
            f"{apart}, and its cache is shared with other servers": config.kv_transfer_config is not None,
        }
    )
    deciding = plugin if is_forced else replace(plugin, switch=Switch(is_measured=True))
    dtype = "fp8" if _rounds_queries(layer) else HALVES.get(layer.act_dtype, "")
    parts = parts_of(deciding, layer, config, config.cache_config.block_size, dtype, default)
    return is_forced or takes_layer(list(parts.values()))


def _take(plugin: Plugin, build: Callable[..., None], layer: Any, args: Any, named: dict[str, Any]) -> None:
    triton = AttentionBackendEnum.TRITON_ATTN.get_class()
    if hasattr(layer.impl, "autotune_steps") or not hasattr(triton.get_impl_cls(), "autotune_plugin"):
        return  # Either the layer takes turns with ours already, or the hook that runs our kernel is off.
    given_backend = signature(build).bind(*args, **named).arguments.get("attn_backend")
    require_none({f"the model gives it {type(layer.impl).__name__}": given_backend})
    config = get_current_vllm_config()
    default = layer.attn_backend.get_name()
    if not _wins_whole(plugin, layer, config, default):
        return
    require_none({"another rank does not take ours for it": not all_agree(layer.layer_name, True)})
    del config.compilation_config.static_forward_context[layer.layer_name]
    rounded_before = _rounds_queries(layer)
    build(*args, **{**named, "attn_backend": triton})
    if not rounded_before:  # Ours never rounds more coarsely than the back end that it replaces.
        layer.query_quant = None
    layer.impl.autotune_steps = AttentionSteps(replace(plugin, switch=Switch(forced=_BOTH)), config, default)
    registries.compile_apart(plugin, layer.layer_name, default)


def install(plugin: Plugin) -> None:
    def build_layer(build: Callable[..., None], layer: Any, args: Any, named: dict[str, Any]) -> None:
        build(*args, **named)
        layer.autotune_is_met = True  # The census need not name it.
        with falling_back(AttentionSteps.title, "vLLM"):
            try:
                _take(plugin, build, layer, args, named)
            finally:
                all_agree(layer.layer_name, False)  # If this rank has not voted, the others need not wait for it.

    wrapt.wrap_function_wrapper(Attention, "__init__", build_layer)
