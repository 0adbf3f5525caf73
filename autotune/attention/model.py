"""Reads a model's attention layers from its config."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from autotune.attention.flags import AttentionFlags
from autotune.attention.layers import AttentionLayer, LatentLayer, SparseLayer, VisionLayer, cache_type
from autotune.errors import InputError
from autotune.models import untuned
from autotune.models.files import Fields, Model, size
from autotune.models.quantisation import cache_dtype, half_dtype
from autotune.models.split import distinct

_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "attention_heads")
_KV_HEADS = (
    "num_key_value_heads",
    "num_kv_heads",
    "n_kv_heads",
    "kv_n_heads",
    "multi_query_group_num",
    "num_attention_groups",
)
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "head_size")
_WINDOW = ("sliding_window", "sliding_window_size")
_MIXED = ("sliding_window_pattern", "hybrid_layer_pattern", "use_sliding_window")  # Then only some layers have it.
_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim")


def _has_dense_layers(fields: Fields) -> bool:
    """Tells whether a model with sparse attention has dense layers too."""
    sparse = fields.get("sparse_attention_config")
    if not isinstance(sparse, dict):
        return False
    return isinstance(by_layer := sparse.get("sparse_attention_freq"), list) and 0 in by_layer


def _window_of(text: Fields, at: int, window: int | None) -> int | None:
    """Reads the lists by which some families say which layers have a window."""
    for name in ("sliding_windows", "interleaved_sliding_window"):
        if own := text.get(name):
            return size({name: own[at % len(own)] if isinstance(own, list) else own}, [name])
    if isinstance(local := text.get("local_layer_ids"), list):
        return window if at in local else None
    return window if text["hybrid_layer_pattern"][at] else None


def _lists_windows(text: Fields, layers: int) -> bool:
    pattern = text.get("hybrid_layer_pattern")
    has_pattern = isinstance(pattern, list) and len(pattern) >= layers
    has_ids = isinstance(local := text.get("local_layer_ids"), list) and bool(local)
    return has_pattern or has_ids or any(map(text.get, ("sliding_windows", "interleaved_sliding_window")))


def _softmax_layers(model: Model) -> Iterator[tuple[Fields, int | None]]:
    """Yields the fields of each softmax layer, with its window, or None for full attention."""
    text = model.text
    if text.get("compress_ratios") and not untuned.is_sparse_mla(text):
        return
    if untuned.is_sparse(text) and not (untuned.is_sparse_mla(text) or _has_dense_layers(text)):
        return
    kinds = untuned.listed_kinds(text)
    if not untuned.layer_kinds(text) and text.get("state_size") and size(text, _HEADS[:1]) is None:
        return  # It has nothing but Mamba.
    for at in range(len(kinds[: model.layers]) or model.layers):
        fields = model.fields_of(at)
        window = None if text.get("use_sliding_window") is False else size(fields, _WINDOW)
        if untuned.is_sparse_mla(text):
            yield fields, None
        elif untuned.layer_kinds(text):
            if kinds[at] in (*untuned.SOFTMAX_KINDS, "hybrid"):
                yield fields, window if kinds[at] in ("sliding_attention", "local") else None
        elif _lists_windows(text, model.layers):
            yield fields, _window_of(text, at, window)
        elif window and (any(map(text.get, _MIXED)) or text.get("cache_implementation") == "hybrid"):
            yield from ((fields, window), (fields, None))
        else:
            yield fields, window if window and window < (size(text, ["max_position_embeddings"]) or inf) else None


def _layer(model: Model, fields: Fields, window: int | None, flags: AttentionFlags) -> AttentionLayer:
    def own(names: tuple[str, ...], full: tuple[str, ...] = (), sliding: tuple[str, ...] = ()) -> int | None:
        """A kind of layer may have sizes of its own."""
        prefix, others = ("swa", sliding) if window else ("global", full)
        return size(fields, [*others, *(f"{prefix}_{name}" for name in names), *names])

    if window and isinstance(other := fields.get("attention_other_setting"), dict):  # Step's sliding layers
        fields = {**fields, **other}
    if model.unread and cache_type(flags.kv_dtype) is None and flags.dtype is None:
        raise InputError(f"{model.unread} Without it the cache's type is unknown; or supply --dtype or --kv-dtype.")
    heads = flags.heads or own(_HEADS, sliding=("num_sliding_attention_heads",))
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
    layers = distinct(_layer(model, *each, flags).with_flags(flags) for each in _softmax_layers(model))
    return sorted(layers, key=lambda layer: layer.window is None)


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
