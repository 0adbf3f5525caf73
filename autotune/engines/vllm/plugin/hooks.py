"""Has vLLM choose our classes wherever it would choose by itself. A back end that the user named is kept."""

from __future__ import annotations

from functools import cache
from typing import Any

from vllm import envs
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from autotune import __version__
from autotune.engines.declining import say_once
from autotune.engines.vllm.plugin import SWITCH, attention, moe

_METHOD = "UnquantizedFusedMoEMethod"


@cache
def install() -> str | None:
    """Returns why not."""
    if not current_platform.is_cuda():
        return "this is no NVIDIA GPU"
    if _METHOD in op_registry_oot:
        return "another plugin has replaced its MoE method"
    # Compiled graphs are cached by these variables, and loaded unchecked. Ours differ: they quantise no queries.
    envs.environment_variables[SWITCH] = lambda: __version__
    CustomOp.register_oot(moe.UnquantizedMethod, name=_METHOD)
    for name, backend in (("AUTOTUNE_ATTN", attention.Backend), ("AUTOTUNE_MLA", attention.MLABackend)):
        register_backend(name, f"{backend.__module__}.{backend.__name__}")

    # Only the platform class can offer an fp8 back end, or prefer an attention one. A platform plugin would replace
    # all of CUDA's, so these two of its methods are wrapped.
    platform = type(current_platform)
    moe_backends, choose = platform.get_moe_backends, platform.get_attn_backend_cls

    def choose_ours(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
        if selected_backend is None:
            ours = AttentionBackendEnum["AUTOTUNE_MLA" if attn_selector_config.use_mla else "AUTOTUNE_ATTN"]
            try:
                return choose(ours, attn_selector_config, num_heads)
            except ValueError as error:
                say_once("An attention layer", "vLLM", f"of {str(error).rpartition('Reason: ')[2]}")
        return choose(selected_backend, attn_selector_config, num_heads)

    platform.get_moe_backends = staticmethod(lambda: {"autotune": moe.Experts, **moe_backends()})
    platform.get_attn_backend_cls = staticmethod(choose_ours)
    return None
