"""The layers of a model that no operation of ours runs, so that a plan can name them."""

import re
from collections.abc import Iterator

from autotune.errors import UnsupportedError, printable
from autotune.models.files import Fields, Model

SOFTMAX_KINDS = ("full_attention", "sliding_attention", "attention", "global", "local")  # among a model's layer types
_OF_A_SIZE = re.compile(r"head|window|experts|intermediate|top_?k|block_configs")
_READ_BY_LAYER = re.compile(
    r"(num_attention_heads|num_key_value_heads|head_dim|sliding_windows?|interleaved_sliding_window|num_experts"
    r"|(moe_)?intermediate_size|moe_topk|num_experts_per_tok)(_per_layer)?|index_topk_pattern|mtp_.*"
)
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


def listed_kinds(fields: Fields) -> list[str]:
    """Returns the config's own word for each layer's kind, if it lists them."""
    listed = fields.get("layer_types") or fields.get("layers_block_type")
    return list(map(str, listed)) if isinstance(listed, list) else []


def layer_kinds(fields: Fields) -> list[str]:
    """Returns the distinct kinds of mixing layer among those."""
    return [kind for kind in dict.fromkeys(listed_kinds(fields)) if kind not in ("moe", "mlp")]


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


def _unknown_by_layer(model: Model) -> Iterator[str]:
    """Yields the fields that give layers unlike sizes, in a way that we do not read."""
    for name, value in model.text.items():
        is_varied = isinstance(value, list) and len(value) >= model.layers and any(each != value[0] for each in value)
        if is_varied and _OF_A_SIZE.search(name) and not _READ_BY_LAYER.fullmatch(name):
            yield name


def untuned_layers(model: Model) -> list[UnsupportedError]:
    unknown = "autotune does not read that field, so it plans only the sizes that the others give."
    is_delta_rule = model.text.get("linear_num_value_heads")
    reasons = {"linear attention": "autotune has a kernel only for its decode steps."} if is_delta_rule else {}
    return [
        *(UnsupportedError(kind, reasons.get(kind, _NO_KERNEL)) for kind in dict.fromkeys(_kinds(model.text))),
        *(UnsupportedError(f"what {printable(name, 60)} changes", unknown) for name in _unknown_by_layer(model)),
    ]
