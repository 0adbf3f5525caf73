"""Reads a model's attention layers from its config."""

from dataclasses import replace

from autotune.attention.flags import AttentionFlags
from autotune.attention.layers import AttentionLayer, LatentLayer, SparseLayer, VisionLayer, cache_type
from autotune.errors import InputError
from autotune.models import untuned
from autotune.models.files import Fields, Model, size
from autotune.models.quantisation import cache_dtype, half_dtype

_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads", "multi_query_group_num")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "head_size")
_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim")


def _has_dense_layers(fields: Fields) -> bool:
    """Tells whether a model with sparse attention has dense layers too."""
    sparse = fields.get("sparse_attention_config")
    if not isinstance(sparse, dict):
        return False
    return isinstance(by_layer := sparse.get("sparse_attention_freq"), list) and 0 in by_layer


def _windows(fields: Fields) -> list[int | None]:
    """Returns the window of each kind of softmax layer, or None for full attention."""
    window = size(fields, ("sliding_window", "sliding_window_size"))
    if fields.get("use_sliding_window") is False:
        window = None
    if untuned.is_sparse_mla(fields):
        return [None]
    if fields.get("compress_ratios") or (untuned.is_sparse(fields) and not _has_dense_layers(fields)):
        return []
    if kinds := untuned.layer_kinds(fields):
        softmax = (kind for kind in kinds if kind in (*untuned.SOFTMAX_KINDS, "hybrid"))
        return list(dict.fromkeys(window if kind in ("sliding_attention", "local") else None for kind in softmax))
    if fields.get("state_size") and size(fields, _HEADS[:1]) is None:  # nothing but Mamba
        return []
    if window is None:
        return [None]
    is_mixed = any(
        fields.get(name) for name in ("sliding_window_pattern", "hybrid_layer_pattern", "use_sliding_window")
    )
    if is_mixed or fields.get("cache_implementation") == "hybrid":
        return [window, None]
    return [window if window < (size(fields, ["max_position_embeddings"]) or window + 1) else None]


def _layer(model: Model, window: int | None, flags: AttentionFlags) -> AttentionLayer:
    def own(names: tuple[str, ...], full: tuple[str, ...] = ()) -> int | None:
        """A kind of layer may have sizes of its own."""
        special = [f"swa_{name}" for name in names] if window else [*full, *(f"global_{name}" for name in names)]
        return size(model.text, [*special, *names])

    if model.unread and cache_type(flags.kv_dtype) is None and flags.dtype is None:
        raise InputError(f"{model.unread} Without it the cache's type is unknown; or supply --dtype or --kv-dtype.")
    heads = flags.heads or own(_HEADS)
    if heads is None:
        raise model.missing("the number of attention heads", _HEADS, "--heads")
    base = AttentionLayer(heads, value_dim=own(("v_head_dim",)), dtype=half_dtype(model), kv_dtype=cache_dtype(model))
    if size(model.text, ["kv_lora_rank"]):
        return _latent_layer(model, base, getattr(flags, "rope", None))
    head_dim = getattr(flags, "head_dim", None) or own(_HEAD_DIM) or (own(_HIDDEN) or 0) // heads
    if not head_dim:
        raise model.missing("the width of a head", _HEAD_DIM, "--head-dim")
    kv_heads = own(_KV_HEADS, ("num_global_key_value_heads",)) or (1 if model.text.get("multi_query") else heads)
    return replace(base, kv_heads=kv_heads, head_dim=head_dim, window=window)


def _latent_layer(model: Model, base: AttentionLayer, typed_rope: int | None) -> LatentLayer:
    rope = model.text.get("qk_rope_head_dim") if typed_rope is None else typed_rope
    if type(rope) is not int:
        raise model.missing("the rotary width", ["qk_rope_head_dim"], "--rope")
    unrotated = size(model.text, ["qk_nope_head_dim"])
    prefill = replace(base, kv_heads=base.heads, head_dim=unrotated and unrotated + rope)
    layer = LatentLayer(**vars(prefill), latent=size(model.text, ["kv_lora_rank"]), rope=rope)
    if untuned.is_sparse_mla(model.text):
        return SparseLayer(**vars(layer), topk=size(model.text, ["index_topk"]))
    return layer


def text_layers(model: Model, flags: AttentionFlags) -> list[AttentionLayer]:
    """Returns each distinct kind of attention layer. What the flags do not state comes from the model."""
    return [_layer(model, window, flags).with_flags(flags) for window in _windows(model.text)]


def vision_layer(model: Model) -> VisionLayer | None:
    fields = model.vision or {}
    heads = size(fields, [*_HEADS, "vt_num_attention_heads"])
    width = size(fields, ["qkv_hidden_size", "embed_dim", "vt_hidden_size", *_HIDDEN, "width"])
    if heads is None:
        return None
    head_dim = size(fields, _HEAD_DIM) or (width or 0) // heads
    if not head_dim:
        return None
    return VisionLayer(heads, size(fields, _KV_HEADS) or heads, head_dim, dtype=half_dtype(model))
