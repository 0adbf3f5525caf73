"""Our decode and prefill attention in vLLM."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.attention.layers import AttentionLayer, LatentLayer, VisionLayer
from autotune.attention.operation import DECODE, VARLEN, Attention
from autotune.device import Device
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.attention.pages import paged
from autotune.engines.vllm.needs import REGISTRIES
from autotune.errors import UnsupportedError
from autotune.planning.server import Server
from autotune.problem import Problem

SAME_LAYOUT = ("FLASH_ATTN", "TRITON_ATTN")  # the back ends whose cache and metadata we can read
_BACKENDS = "vllm.v1.attention.backends"
_STEP = "layer query key value kv_cache attn_metadata output output_scale output_block_scale"
_BATCH = "num_actual_tokens max_query_len max_seq_len query_start_loc seq_lens block_table causal"
_NEEDS = (
    *REGISTRIES,
    Need(f"{_BACKENDS}.flash_attn:FlashAttentionImpl.forward", _STEP),
    Need(f"{_BACKENDS}.flash_attn:FlashAttentionMetadata", members=_BATCH),
    Need(f"{_BACKENDS}.triton_attn:TritonAttentionImpl.forward", _STEP),
    Need(f"{_BACKENDS}.triton_attn:TritonAttentionMetadata", members=_BATCH),
)
_PLAN_NEEDS = (
    *REGISTRIES,
    Need(
        f"{_BACKENDS}.flash_attn:FlashAttentionMetadataBuilder.build",
        "common_prefix_len common_attn_metadata fast_build",
    ),
)
_TAKEOVER_NEEDS = (
    *REGISTRIES,
    Need("vllm.model_executor.layers.attention.attention:Attention", members="get_attn_backend"),
)


def usual_flash_attention(device: Device) -> int:
    """Returns the version that vLLM chooses by itself. It has one name for all of them."""
    return {"sm_90": 3, "sm_100": 4}.get(device.arch.name, 2)


def decode_problems(operation: Attention, layer: AttentionLayer, server: Server) -> list[Problem]:
    """With speculation there are two problems, since a draft model's steps have one query."""
    layers = (replace(paged(layer, server), queries=count) for count in sorted({1, layer.queries or 1}))
    return [problem for each in layers for problem in operation.problems(each, server.split)]


def _asks_for(operation: Attention, layer: AttentionLayer, server: Server) -> Sequence[Problem]:
    if isinstance(layer, VisionLayer):
        raise UnsupportedError("the vision tower", "vLLM keeps its own kernel for it.")
    if isinstance(layer, LatentLayer):
        raise UnsupportedError("MLA's prompts", "vLLM keeps its own kernel for them.")
    if layer.value_dim not in (None, layer.head_dim):
        raise UnsupportedError("attention with narrower values", "vLLM keeps its own kernel for it.")
    if (version := server.reading and server.reading.flash_attention) not in (
        None,
        usual_flash_attention(server.device),
    ):
        raise UnsupportedError("attention", f"No comparison times FlashAttention {version} on this GPU.")
    if operation is VARLEN:
        return operation.problems(paged(layer, server), server.split)
    return decode_problems(operation, layer, server)


INTEGRATION = Integration(
    operations=[DECODE, VARLEN],
    asks_for=_asks_for,
    hooks=[
        Hook("its own attention", f"{__name__}.hook", _NEEDS),
        Hook("planning FlashAttention's work for our steps too", f"{__name__}.skip_plan", _PLAN_NEEDS),
        Hook("each attention back end whose layout we cannot read", f"{__name__}.takeover", _TAKEOVER_NEEDS),
    ],
    baseline=f"{__name__}.baseline",
)
