"""Our decode attention in SGLang."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.attention.layers import AttentionLayer
from autotune.attention.operation import DECODE, Attention
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.sglang.needs import HOOKS
from autotune.errors import UnsupportedError
from autotune.planning.server import Server
from autotune.problem import Problem

BACKEND = "sglang.srt.layers.attention.flashattention_backend:FlashAttentionBackend"
_DECODING = (
    "q k v layer forward_batch save_kv_cache q_rope k_rope sinks q_descale k_descale v_descale score_mod aux_tensors "
    "rel_bias rel_bias_event return_lse rel_bias_compact_decode rel_bias_decode_epilogue"
)
_NEEDS = (
    *HOOKS,
    Need(f"{BACKEND}.forward_decode", _DECODING),
    Need(f"{BACKEND}.flash_attn_with_kvcache", "args ver kwargs"),
)


def _asks_for(operation: Attention, layer: AttentionLayer, server: Server) -> Sequence[Problem]:
    """SGLang's pages hold one token, unless its line says otherwise. Its drafts are checked as prompts."""
    gets_triton = server.model.is_of("gemma4", "gemma4_text") and "decode" not in server.backends
    obstacles = {
        "SGLang runs FlashAttention-3, beside which we serve, only on Hopper.": server.device.arch.name != "sm_90",
        "SGLang gives this model its Triton kernel. Ours takes turns only with --attention-backend fa3.": gets_triton,
        "SGLang keeps its own kernel for narrower values.": layer.value_dim not in (None, layer.head_dim),
    }
    if why := next((why for why, applies in obstacles.items() if applies and not server.device.is_interpreter), None):
        raise UnsupportedError("decode attention", why)
    dtype = "fp8" if layer.kv_dtype == "fp8" else layer.dtype  # It rounds the queries as it does the cache.
    return operation.problems(replace(layer, page_size=server.page_size or 1, queries=1, dtype=dtype), server.split)


INTEGRATION = Integration(
    operations=[DECODE],
    asks_for=_asks_for,
    hooks=[Hook("its own attention", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
