"""A model's kinds of attention layer, whole and on one GPU."""

from __future__ import annotations

from autotune.errors import InputError
from autotune.models import untuned
from autotune.models.files import Fields, Model, size
from autotune.models.quantisation import cache_dtype, half_dtype
from autotune.models.split import Sizes, Split, share

_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads", "multi_query_group_num")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "head_size")
_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim")


def _has_dense_layers(fields: Fields) -> bool:
    """Beside its sparse ones."""
    sparse = fields.get("sparse_attention_config")
    if not isinstance(sparse, dict):
        return False
    return isinstance(by_layer := sparse.get("sparse_attention_freq"), list) and 0 in by_layer


def _windows(fields: Fields) -> list[int | None]:
    """One for each kind of softmax layer: its window, or None for full attention."""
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


def _layer(model: Model, window: int | None, given: Sizes) -> Sizes:
    def own(names: tuple[str, ...], full: tuple[str, ...] = ()) -> int | None:
        """A kind of layer may have sizes of its own."""
        special = [f"swa_{name}" for name in names] if window else [*full, *(f"global_{name}" for name in names)]
        return size(model.text, [*special, *names])

    if model.unread and "kv_dtype" not in given and "dtype" not in given:
        raise InputError(f"{model.unread} Without it the cache's type is unknown; or supply --dtype or --kv-dtype.")
    heads = given.get("heads") or own(_HEADS)
    if heads is None:
        raise model.missing("the number of attention heads", _HEADS, "--heads")
    shared = {"heads": heads, "dtype": half_dtype(model), "kv_dtype": cache_dtype(model)}
    if latent := size(model.text, ["kv_lora_rank"]):
        rope = given.get("rope", model.text.get("qk_rope_head_dim"))
        if type(rope) is not int:
            raise model.missing("the rotary width", ["qk_rope_head_dim"], "--rope")
        plain = size(model.text, ["qk_nope_head_dim"])
        prefill = {"kv_heads": heads, "head_dim": plain and plain + rope, "value_dim": own(("v_head_dim",))}
        if untuned.is_sparse_mla(model.text):
            shared["keys_chosen"] = size(model.text, ["index_topk"])
        return {**shared, "latent": latent, "rope": rope, **prefill, **given}
    head_dim = given.get("head_dim") or own(_HEAD_DIM) or (own(_HIDDEN) or 0) // heads
    if not head_dim:
        raise model.missing("the width of a head", _HEAD_DIM, "--head-dim")
    kv_heads = own(_KV_HEADS, ("num_global_key_value_heads",)) or (1 if model.text.get("multi_query") else heads)
    sizes = {"kv_heads": kv_heads, "head_dim": head_dim, "value_dim": own(("v_head_dim",)), "window": window}
    return {**shared, **sizes, **given}


def text_layers(model: Model, given: Sizes) -> list[Sizes]:
    """Each distinct kind. One with latent attention has `latent` and `rope`, beside the sizes of its prefill,
    and if it is sparse `keys_chosen`.
    """
    return [_layer(model, window, given) for window in _windows(model.text)]


def vision_layer(model: Model) -> Sizes | None:
    fields = model.vision or {}
    heads = size(fields, [*_HEADS, "vt_num_attention_heads"])
    width = size(fields, ["qkv_hidden_size", "embed_dim", "vt_hidden_size", *_HIDDEN, "width"])
    if heads is None or not (head_dim := size(fields, _HEAD_DIM) or (width or 0) // heads):
        return None
    sizes = {"heads": heads, "kv_heads": size(fields, _KV_HEADS) or heads, "head_dim": head_dim}
    return {**sizes, "dtype": half_dtype(model), "is_tower": True}


def on_one_gpu(whole: Sizes, split: Split) -> Sizes:
    if whole.get("is_tower") and whole["kv_heads"] % split.tp:  # engines replicate a tower whose heads do not divide
        return whole
    sizes = {**whole, "heads": share("the number of heads", whole["heads"], split.tp)}
    if kv_heads := whole.get("kv_heads"):  # with fewer than there are GPUs, each is held by several
        is_copied = split.tp % kv_heads == 0
        sizes["kv_heads"] = 1 if is_copied else share("the number of KV heads", kv_heads, split.tp)
    return sizes
