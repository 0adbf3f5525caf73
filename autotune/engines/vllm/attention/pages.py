"""The tokens in a page of vLLM's cache. It gives all layers pages of the same bytes, recurrent layers too."""

from dataclasses import replace

from autotune.attention.flags import DecodeFlags
from autotune.attention.layers import AttentionLayer, LatentLayer, LayerT
from autotune.attention.model import text_layers
from autotune.models.files import Fields, size
from autotune.planning.server import Server
from autotune.problem import cdiv

_USUAL = 64
_HYBRID_MLA = 128


def _token_bytes(layer: AttentionLayer, server: Server) -> int:
    share = layer.on_one_gpu(server.split)
    if isinstance(share, LatentLayer):
        elements = (share.latent or 0) + (share.rope or 0)
    else:
        key_dim = share.head_dim or 0
        elements = (share.kv_heads or share.heads) * (key_dim + (share.value_dim or key_dim))
    return elements * (1 if layer.kv_dtype == "fp8" else 2)


def _state(text: Fields, tp: int) -> tuple[int, int, int, object] | None:
    """Returns a whole recurrent layer's convolution channels and taps, and its state's elements and type."""

    def sizes(fields: Fields, *names: str) -> list[int]:
        return [size(fields, [name]) or 0 for name in names]

    if text.get("linear_num_value_heads"):  # the gated delta rule
        names = "num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim"
        key_heads, key_dim, heads, value_dim, taps = sizes(text, *(f"linear_{name}" for name in names))
        return (
            2 * key_heads * key_dim + heads * value_dim,
            taps,
            heads * key_dim * value_dim,
            text.get("mamba_ssm_dtype"),
        )
    if isinstance(kimi := text.get("linear_attn_config"), dict):
        heads, width, taps = sizes(kimi, "num_heads", "head_dim", "short_conv_kernel_size")
        return 3 * heads * width, taps, heads * width * width, "float32"
    if text.get("mamba_num_heads"):
        names = "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"
        heads, width, state, groups, taps = sizes(text, *names)
        channels = heads * width + 2 * (tp if groups % tp else groups) * state
        return channels, taps, heads * width * state, text.get("mamba_ssm_cache_dtype", "float32")
    return None


def _page_size(layer: AttentionLayer, server: Server) -> int:
    tokens = _USUAL if server.page_size is None else server.page_size
    flags = replace(server.flags(DecodeFlags), dtype=layer.dtype, kv_dtype=layer.kv_dtype)
    own = _token_bytes(layer, server)
    most = max(own, *(_token_bytes(each, server) for each in text_layers(server.model, flags)))
    if state := _state(server.model.text, server.split.tp):
        channels, taps, elements, dtype = state
        whole = 2 * channels * (taps + server.queries - 2) + elements * (4 if dtype == "float32" else 2)
        step = max(tokens, _HYBRID_MLA) if isinstance(layer, LatentLayer) else tokens
        tokens = step * max(1, cdiv(whole // server.split.tp, step * most))
    return tokens * (most // own) if most % own == 0 else tokens


def paged(layer: LayerT, server: Server) -> LayerT:
    """Returns the layer with vLLM's pages. There, a prefill reads its keys from the cache too."""
    return replace(layer, page_size=_page_size(layer, server), skips_cache=False)
