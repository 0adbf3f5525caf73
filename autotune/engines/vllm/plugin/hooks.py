"""Wraps the places where vLLM builds a layer. It chooses its own back end first, and ours is then set beside that."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.config import kernel
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

from autotune.engines.choosing import Switch
from autotune.engines.vllm.plugin import attention, mla, moe, router, sparse
from autotune.store.comparisons import OURS


def _wrap(owner: Any, name: str, around: Callable[..., Any], *given: Any) -> None:
    """`around` gets the original, then what is given here, then the call's arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **named: Any) -> Any:
        return around(original, *given, *args, **named)

    setattr(owner, name, wrapper)


@cache
def install(switch: Switch) -> None:
    _wrap(kernel, "validate_moe_backend", lambda check, moe_backend: moe_backend == OURS or check(moe_backend))
    _wrap(MoEKernelOracle, "__init__", moe.note_formats)
    _wrap(RoutedExperts, "_get_quant_method", moe.choose_method, switch)
    if switch.is_measured:
        _wrap(MoERunner, "__init__", router.build_runner)
    if switch.covers("decode") or switch.covers("varlen"):
        _wrap(Attention, "__init__", attention.build_layer, switch)
        _wrap(FlashAttentionMetadataBuilder, "build", attention.build_metadata)
    if switch.covers("mla"):
        _wrap(MLAAttention, "__init__", mla.build_layer, switch)
    if switch.covers("sparse-mla"):
        _wrap(MLAAttention, "__init__", sparse.build_layer, switch)
