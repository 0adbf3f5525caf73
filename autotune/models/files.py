"""Finds and reads a model's config files. No weights are fetched, and no code of the model's is run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import InputError, summary
from autotune.store.files import read_json

Fields = Mapping[str, Any]

_TEXT = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_PARTS = ("attn_config", "ffn_config", "moe_config")  # some models group a layer's fields
_VISION = ("vision_config", "vision_tower_config", "visual")
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


@dataclass(frozen=True)
class Model:
    name: str
    text: Fields  # the language model's fields, over those of the configs around it
    vision: Fields | None
    quantisation: Fields | None

    def missing(self, what: str, names: Sequence[str], flag: str) -> InputError:
        return InputError(f"{self.name} does not give {what}: it has no field {names[0]}, or like. Supply {flag} N.")


def size(fields: Fields, names: Sequence[str]) -> int | None:
    """The first of these fields that holds a size. Of a list with one for each layer, the commonest."""
    for name in names:
        value = fields.get(name)
        if isinstance(value, list) and value:
            value = max(value, key=value.count)
        if type(value) is int and value > 0:
            return value
        if value not in (None, 0, -1, []):
            raise InputError(f"The model's field {name} is {str(value)[:40]!r}. It must be a whole number.")
    return None


def _nested(fields: Fields, names: Sequence[str]) -> Fields | None:
    return next((fields[name] for name in names if isinstance(fields.get(name), dict)), None)


def _read(path: Path) -> Fields:
    if not isinstance(document := read_json(path), dict):
        raise InputError(f"{path} is not a model's config: it does not hold a JSON object.")
    return document


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        if name != "config.json" and isinstance(error, errors.EntryNotFoundError):
            return None
        raise InputError(
            f"--model {repository} is no folder here, and its {name} could not be fetched from the Hub "
            f"({summary(error)}). Check the name, run `hf auth login` for a gated model, or give a local folder."
        ) from None


def read_model(source: str) -> Model:
    """`source` is a folder, its config.json, or an id on the Hugging Face Hub."""
    path = Path(source).expanduser()
    is_remote = not path.exists() and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and path.suffix != ".json"
    main = _download(source, "config.json") if is_remote else path / "config.json" if path.is_dir() else path
    assert main is not None
    text = dict(_read(main))
    vision = _nested(text, _VISION)
    while inner := _nested(text, _TEXT):
        text = {name: value for name, value in text.items() if name not in _TEXT}
        text.update({name: value for name, value in inner.items() if value is not None})
        vision = vision or _nested(text, _VISION)
    for part in _PARTS:
        text.update(_nested(text, [part]) or {})

    quantisation = _nested(text, ("quantization_config", "compression_config"))
    for name in _QUANTISATION_FILES if quantisation is None else ():
        found = _download(source, name) if is_remote else main.with_name(name)
        if found is not None and found.exists():
            quantisation = _read(found)
            break
    return Model(source, text, vision, quantisation)
