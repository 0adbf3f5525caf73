"""Cuts a model down to its first few layers, which is enough to time it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import platformdirs

from autotune.errors import InputError
from autotune.models.files import LAYER_COUNTS, TEXT_CONFIGS, Fields, Model, read_model, size
from autotune.models.mistral import MISTRAL
from autotune.store.files import read_json, replacing, why_unwritable

_PERIODS = ("full_attention_interval", "sliding_window_pattern", "layer_group_size", "attn_layer_period")
_PATTERNS = ("hybrid_override_pattern",)  # a letter for each layer


def _by_layer(fields: Fields, count: int) -> dict[str, Any]:
    """Returns the fields with an entry for each layer, and perhaps for a few of multi-token prediction."""
    listed = {name: value for name, value in fields.items() if isinstance(value, list) or name in _PATTERNS}
    return {name: value for name, value in listed.items() if value and count <= len(value) <= count + 4}


def _fewest(model: Model, count: int) -> int:
    """The shortest run of first layers that has one of each kind."""
    text, has_experts = model.text, set(model.moe_layers())
    periods = [period for name in _PERIODS if type(period := text.get(name)) is int and period > 0]
    full = (text.get("linear_attn_config") or {}).get("full_attn_layers", ())  # counted from 1
    # Numbers, such as clamps and the bases of rotary embeddings, make no other kind unless they are all that tells.
    lists = [
        each
        for each in _by_layer(text, count).values()
        if len(set(map(repr, each))) <= 4 and float not in map(type, each)
    ]
    firsts: dict[str, int] = {}
    for at in range(count):
        kind = (
            at in has_experts,
            at + 1 in full,
            [(at + 1) % each == 0 for each in periods],
            [each[at] for each in lists],
        )
        firsts.setdefault(repr(kind), at)
    return 1 + max(firsts.values())


def _cut(fields: dict[str, Any], count: int, kept: int) -> None:
    for name, value in _by_layer(fields, count).items():
        fields[name] = value[:kept] + value[count:]
    fields.update({name: kept for name in LAYER_COUNTS if name in fields})
    if isinstance(overrides := fields.get("per_layer_config"), dict):
        fields["per_layer_config"] = {
            at: each for at, each in overrides.items() if not at.isdecimal() or int(at) < kept
        }
    if isinstance(linear := fields.get("linear_attn_config"), dict):
        linear.update({name: [at for at in linear[name] if at <= kept] for name in linear if name.endswith("_layers")})


def _levels(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the config, and those of the language model within it."""
    inner = next((document[name] for name in TEXT_CONFIGS if isinstance(document.get(name), dict)), None)
    return [document, *(_levels(inner) if inner else ())]


def shortened(model: Model, layers: int, folder: Path) -> tuple[Model, int]:
    """Writes the config to the folder. It gets more layers than were asked for if one of each kind needs more."""
    count = size(model.text, LAYER_COUNTS) or len(model.text.get("hybrid_override_pattern") or "")
    if not 0 < count <= 1 << 12:
        raise InputError(f"{model.name} does not give its number of layers. Drop --layers.")
    document, *beside = map(read_json, model.files)
    for path, content in zip(model.files[1:], beside, strict=True):
        (folder / path.name).write_text(json.dumps(content), encoding="utf-8")

    def written() -> Model:
        (folder / (MISTRAL if model.files[0].name == MISTRAL else "config.json")).write_text(
            json.dumps(document), encoding="utf-8"
        )
        return read_model(str(folder))

    for fields in _levels(document):
        # One dense layer shows as much as three. It cannot be so where other fields name layers by their numbers.
        if (size(fields, ["first_k_dense_replace"]) or 0) > 1 and not _by_layer(fields, count):
            fields["first_k_dense_replace"] = 1
    kept = min(count, max(layers, _fewest(written(), count)))
    for fields in _levels(document):
        _cut(fields, count, kept)
    return written(), kept


def at_lasting_path(model: Model) -> Model:
    """Copies a shortened model to a cache folder that its content names, if that can be written.

    vLLM finds its compiled graphs by the model's path. From a temporary folder, each run would compile them again.
    """
    contents = {path.name: path.read_bytes() for path in model.files}
    name = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    if why_unwritable(folder := platformdirs.user_cache_path("autotune") / "shortened" / name):
        return model
    for file, content in contents.items():
        with replacing(folder / file) as draft:
            draft.write_bytes(content)
    return read_model(str(folder))
