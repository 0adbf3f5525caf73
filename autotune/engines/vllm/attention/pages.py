"""The tokens in a page of vLLM's cache. It gives all layers pages of the same bytes, recurrent layers too."""

from dataclasses import replace

from autotune.attention.flags import DecodeFlags
from autotune.attention.layers import AttentionLayer, LatentLayer, LayerT, SparseLayer
from autotune.attention.model import text_layers
from autotune.errors import UnsupportedError
from autotune.models.recurrent import state_of
from autotune.models.untuned import untuned_layers
from autotune.planning.server import Server
from autotune.problem import cdiv

_USUAL = 64
_HYBRID_MLA = 128
_ROUND_QUERIES = ("sm_90", "sm_100", "interpreter")  # There, the default back ends take fp8 queries over an fp8 cache.
_OWN_ATTENTION = ("kimi_linear", "kimi_k3", "kimi_k31", "inkling_text", "inkling2", "inkling2_model", "flint", "ergo")


def _token_bytes(layer: AttentionLayer, server: Server) -> int:
    share = layer.on_one_gpu(server.split)
    if isinstance(share, LatentLayer):
        elements = (share.latent or 0) + (share.rope or 0)
    else:
        key_dim = share.head_dim or 0
        elements = (share.kv_heads or share.heads) * (key_dim + (share.value_dim or key_dim))
    return elements * (1 if layer.kv_dtype == "fp8" else 2)


def _page_size(layer: AttentionLayer, server: Server) -> int:
    tokens = _USUAL if server.page_size is None else server.page_size
    flags = replace(server.flags(DecodeFlags), dtype=layer.dtype, kv_dtype=layer.kv_dtype)
    own = _token_bytes(layer, server)
    most = max(own, *(_token_bytes(each, server) for each in text_layers(server.model, flags)))
    if state := state_of(server.model, server.split.tp):
        whole = 2 * state.channels * (state.taps + server.queries - 2) + state.elements * (4 if state.is_float32 else 2)
        step = max(tokens, _HYBRID_MLA) if isinstance(layer, LatentLayer) else tokens
        tokens = step * max(1, cdiv(whole // server.split.tp, step * most))
    elif any(each.what == "linear attention" for each in untuned_layers(server.model)):
        why = "vLLM sizes its pages by the state of a linear attention that we do not know."
        raise UnsupportedError("attention", why)
    return tokens * (most // own) if most % own == 0 else tokens


def paged(layer: LayerT, server: Server) -> LayerT:
    """Returns the layer with vLLM's pages. There, a prefill reads its keys from the cache too."""
    if server.model.is_of(*_OWN_ATTENTION):
        raise UnsupportedError(
            "attention", "vLLM gives this model an attention layer of its own, which we cannot enter."
        )
    if layer.window and server.model.is_of("cohere2", "cohere2_moe"):  # Their window does not count the current token.
        layer = replace(layer, window=layer.window + 1)
    rounds_queries = layer.kv_dtype == "fp8" and server.device.arch.name in _ROUND_QUERIES
    dtype = "fp8" if rounds_queries and not isinstance(layer, SparseLayer) else layer.dtype
    return replace(layer, page_size=_page_size(layer, server), skips_cache=False, dtype=dtype)
