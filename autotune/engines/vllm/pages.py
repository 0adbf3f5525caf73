"""The tokens in a page of vLLM's cache. It gives all layers pages of the same bytes, recurrent layers too."""

from __future__ import annotations

from autotune.attention.model import on_one_gpu, text_layers
from autotune.engines.host import Server
from autotune.models.files import Fields, size
from autotune.models.split import Sizes
from autotune.problem import cdiv

_USUAL = 64
_HYBRID_MLA = 128


def _token_bytes(layer: Sizes, server: Server) -> int:
    sizes = on_one_gpu(layer, server.split)
    if "latent" in layer:
        elements = sizes["latent"] + sizes["rope"]
    else:
        elements = sizes["kv_heads"] * (sizes["head_dim"] + (sizes.get("value_dim") or sizes["head_dim"]))
    return elements * (1 if layer.get("kv_dtype") == "fp8" else 2)


def _state(text: Fields, tp: int) -> tuple[int, int, int, object] | None:
    """Of a whole recurrent layer: its convolution's channels and taps, and its state's elements and type."""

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


def page_size(layer: Sizes, server: Server) -> int:
    tokens = server.given.get("page_size", _USUAL)
    flags = {name: layer[name] for name in ("dtype", "kv_dtype")}
    own = _token_bytes(layer, server)
    most = max(own, *(_token_bytes(each, server) for each in text_layers(server.model, {**server.given, **flags})))
    if state := _state(server.model.text, server.split.tp):
        channels, taps, elements, dtype = state
        whole = 2 * channels * (taps + server.queries - 2) + elements * (4 if dtype == "float32" else 2)
        step = max(tokens, _HYBRID_MLA) if "latent" in layer else tokens
        tokens = step * max(1, cdiv(whole // server.split.tp, step * most))
    return tokens * (most // own) if most % own == 0 else tokens
