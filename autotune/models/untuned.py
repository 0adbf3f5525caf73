"""The layers of a model that no operation of ours runs, so that a plan can name them."""

from collections.abc import Iterator

from autotune.errors import UnsupportedError, printable
from autotune.models.files import Fields, Model

SOFTMAX_KINDS = ("full_attention", "sliding_attention", "attention", "global", "local")  # among a model's layer types
_NO_KERNEL = "autotune has no kernel for this kind of layer."
_KNOWN_KINDS = {
    "linear": "linear attention",
    "mamba": "Mamba",
    "chunked": "chunked attention",
    "compressed": "compressed attention",
    "sparse": "sparse attention",
    "hybrid": "Mamba",
    "conv": "short convolutions",
}


def layer_kinds(fields: Fields) -> list[str]:
    """Returns the config's own word for each distinct kind of mixing layer, if it lists them."""
    listed = fields.get("layer_types") or fields.get("layers_block_type")
    kinds = dict.fromkeys(map(str, listed)) if isinstance(listed, list) else {}
    return [kind for kind in kinds if kind not in ("moe", "mlp")]


def is_sparse(fields: Fields) -> bool:
    """Tells whether an indexer chooses the keys of some layers."""
    sparse = fields.get("sparse_attention_config")
    return bool(fields.get("index_topk") or (isinstance(sparse, dict) and sparse.get("use_sparse_attention", True)))


def is_sparse_mla(fields: Fields) -> bool:
    """Tells whether its attention is that of DeepSeek-V3.2. Later models compress their keys as well."""
    return bool(fields.get("index_topk") and fields.get("kv_lora_rank") and not fields.get("compress_ratios"))


def is_chunked(fields: Fields) -> bool:
    return bool(fields.get("attention_chunk_size") and not fields.get("sliding_window") and not layer_kinds(fields))


def _kinds(fields: Fields) -> Iterator[str]:
    for kind in layer_kinds(fields):
        if kind not in SOFTMAX_KINDS and not ("sparse" in kind and is_sparse_mla(fields)):
            yield next(
                (_KNOWN_KINDS[word] for word in _KNOWN_KINDS if word in kind), f"layers of type {printable(kind, 60)}"
            )
    lightning = isinstance(types := fields.get("attn_type_list"), list) and 0 in types
    linear = ("linear_attn_config", "linear_num_value_heads", "linear_num_key_heads", "layer_group_size")
    if lightning or (any(map(fields.get, linear)) and not layer_kinds(fields)):
        yield "linear attention"
    if any(map(fields.get, ("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size", "mamba_num_heads"))):
        yield "Mamba"
    if is_chunked(fields):
        yield "chunked attention"
    if fields.get("compress_ratios"):
        yield "compressed attention"
    elif is_sparse(fields) and not is_sparse_mla(fields):
        yield "sparse attention"
    if is_sparse(fields) or fields.get("index_n_heads"):
        yield "the indexer"
    if isinstance(fields.get("audio_config"), dict):
        yield "the audio tower"


def untuned_layers(model: Model) -> list[UnsupportedError]:
    return [UnsupportedError(kind, _NO_KERNEL) for kind in dict.fromkeys(_kinds(model.text))]
