"""Finds and reads a model's config files. No weights are fetched, and no code of the model's is run."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from autotune.errors import InputError, printable, summary
from autotune.models.mistral import MISTRAL, from_params
from autotune.store.files import read_json, user_path

Fields = Mapping[str, Any]

TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_PARTS = ("attn_config", "ffn_config", "moe_config")  # some models group a layer's fields
_VISION = ("vision_config", "vision_tower_config", "visual")
_MOST_LAYERS = 1024
LAYER_COUNTS = ("num_hidden_layers", "n_layers", "num_layers")
_PATTERN = "hybrid_override_pattern"  # a letter for each layer
_DENSE_FIRST = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "dense_mlp_idx")
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


@dataclass(frozen=True)
class Model:
    name: str
    text: Fields  # the language model's fields, over those of the configs around it
    vision: Fields | None
    quantisation: Fields | None
    families: tuple[str, ...] = ()  # the model types and architectures of the config, and of those within it
    unread: str | None = None  # why a file that may describe its quantisation could not be read
    files: tuple[Path, ...] = ()  # its config.json, and any that describes its quantisation

    @property
    def to_load(self) -> str:
        """As an engine takes it: a folder or an id on the Hub, and never a flag."""
        path = user_path(self.name)
        return str((path.parent if path.is_file() else path).absolute()) if path.exists() else self.name

    def is_of(self, *families: str) -> bool:
        """A family is asked about only for the few facts that no field gives."""
        return any(family in self.families for family in families)

    @property
    def layers(self) -> int:
        """Returns the number of layers, or a few if the config does not tell."""
        listed = self.text.get("layer_types") or self.text.get("layers_block_type") or self.text.get(_PATTERN)
        count = size(self.text, LAYER_COUNTS) or (len(listed) if isinstance(listed, list | str) else 8)
        return min(count, _MOST_LAYERS)

    def fields_of(self, layer: int) -> Fields:
        """Returns the fields as one layer has them. A list with an entry for each layer gives that layer's."""
        own = {}
        for name, value in self.text.items():
            if isinstance(value, list) and len(value) >= self.layers:
                own[name.removesuffix("_per_layer")] = value[layer]
        return {**self.text, **own, **self._overrides.get(layer, {})}

    @cached_property
    def _overrides(self) -> dict[int, Fields]:
        """transformers writes what differs in some layers under `per_layer_config`, by their numbers."""
        given = _nested(self.text, ["per_layer_config"]) or {}
        return {
            int(at): each for at, each in given.items() if at.isdecimal() and len(at) < 9 and isinstance(each, dict)
        }

    def moe_layers(self) -> list[int]:
        """Returns the numbers of the layers that have experts. Where the config does not tell, all are taken to."""
        text, count = self.text, self.layers
        found = set(range(min(size(text, _DENSE_FIRST) or 0, count), count))
        for name, dense in (("moe_layer_freq", 0), ("mlp_layer_types", "dense")):
            if isinstance(kinds := text.get(name), list):
                found -= {at for at, kind in enumerate(kinds[:count]) if kind == dense}
        for name, sparse in ((_PATTERN, "E"), ("layers_block_type", "moe")):
            if isinstance(kinds := text.get(name), list | str) and sparse in kinds:
                found &= {at for at, kind in enumerate(kinds[:count]) if kind == sparse}
        for name in ("moe_layers", "moe_layers_enum", "moe_layer_list"):
            found &= _numbers(text.get(name)) or found
        found -= _numbers(text.get("mlp_only_layers"))
        step = size(text, ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")) or 1
        every = text["moe_layer_freq"] if type(text.get("moe_layer_freq")) is int else 1
        return sorted(at for at in found if (at + 1) % step == 0 and at % max(every, 1) == 0) or list(range(count))

    def missing(self, what: str, names: Sequence[str], flag: str) -> InputError:
        return InputError(f"{self.name} does not give {what}: it has no field {names[0]}, or like. Supply {flag} N.")


def size(fields: Fields, names: Sequence[str]) -> int | None:
    """Returns the first of these fields that holds a size. Of a list with one for each layer, the commonest."""
    for name in names:
        value = fields.get(name)
        if isinstance(value, list) and value:
            value = max(value := value[:_MOST_LAYERS], key=value.count)
        if type(value) is int and 0 < value < 1 << 62:
            return value
        if value not in (None, 0, -1, []):
            raise InputError(f"The model's field {name} is {printable(value, 40)!r}. It must be a size.")
    return None


def _numbers(listed: object) -> set[int]:
    """Reads layers' numbers from a list, or from a text such as "3,4,5"."""
    if isinstance(listed, str):
        return set(map(int, re.findall(r"\d{1,9}", listed)))
    return {each for each in listed if type(each) is int} if isinstance(listed, list) else set()


def _nested(fields: Fields, names: Sequence[str]) -> Fields | None:
    return next((fields[name] for name in names if isinstance(fields.get(name), dict)), None)


def _read(path: Path) -> Fields:
    if not isinstance(document := read_json(path), dict):
        raise InputError(f"{path} is not a model's config: it does not hold a JSON object.")
    return document


def _download(repository: str, revision: str | None, name: str, is_needed: bool = False) -> Path | None:
    """Returns None only if the Hub said, now or earlier, that there is no such file."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        if not is_needed:
            is_unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_unreachable:
                return None
            if (
                is_unreachable
                and hub.try_to_load_from_cache(repository, name, revision=revision) is hub._CACHED_NO_EXIST
            ):
                return None
        raise InputError(
            f"--model {repository} is no folder here, and its {name} could not be fetched from the Hub "
            f"({summary(error)}). Check the name, run `hf auth login` for a gated model, or give a local folder."
        ) from None


def _families(fields: Fields) -> list[str]:
    classes = fields.get("architectures")
    names = [fields.get("model_type"), *(classes if isinstance(classes, list) else ())]
    return [name for name in names if isinstance(name, str)]


def _quantisation(text: Fields, find: Callable[[str], Path | None]) -> Fields | None:
    """Returns the config's own description, over that of a file beside it.

    ModelOpt says some things in only one of them.
    """
    names = ("quantization_config", "compression_config")
    own = _nested(text, names)
    if own is None and any(text.get(name) for name in names):
        raise InputError("The model's quantization_config is not a JSON object.")
    if own is not None and "quant_algo" not in own and "modelopt" not in str(own.get("quant_method")):
        return own
    for name in _QUANTISATION_FILES if own is None else _QUANTISATION_FILES[:1]:
        if (found := find(name)) is not None and os.path.lexists(found):  # a link to nothing is a file that is lost
            beside = _read(found)
            return {**beside, **(_nested(beside, ["quantization"]) or {}), **(own or {})}
    return own


def _overridden(fields: Fields, overrides: Fields) -> dict[str, Any]:
    """As in the engines, a nested config is changed field by field, and any other value as a whole."""
    nested = {
        name: _overridden(fields[name], own)
        for name, own in overrides.items()
        if name in (*TEXT_CONFIGS, *_VISION) and isinstance(own, dict) and isinstance(fields.get(name), dict)
    }
    return {**fields, **overrides, **nested}


def read_model(source: str, revision: str | None = None, overrides: Fields | None = None) -> Model:
    """`source` is a folder, its config.json or params.json, or an id on the Hugging Face Hub."""
    path, download = user_path(source), partial(_download, source, revision)
    is_remote = not path.exists() and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and path.suffix != ".json"
    if is_remote:
        main = download("config.json") or download(MISTRAL) or download("config.json", True)
    elif path.is_dir():
        main = next(filter(os.path.lexists, (path / "config.json", path / MISTRAL)), path / "config.json")
    else:
        main = path
    assert main is not None
    text = _overridden(from_params(_read(main)) if main.name == MISTRAL else _read(main), overrides or {})
    vision, families = _nested(text, _VISION), _families(text)
    while inner := _nested(text, TEXT_CONFIGS):
        text = {name: value for name, value in text.items() if name not in TEXT_CONFIGS}
        text.update({name: value for name, value in inner.items() if value is not None})
        vision, families = vision or _nested(text, _VISION), families + _families(inner)
    for part in _PARTS:
        text.update(_nested(text, [part]) or {})
    files = [main]

    def find(name: str) -> Path | None:
        found = download(name) if is_remote else main.with_name(name)
        files.extend([found] if found and found.exists() else [])
        return found

    try:
        quantisation = _quantisation(text, find)
    except InputError as error:
        return Model(source, text, vision, None, tuple(families), unread=str(error), files=(main,))
    return Model(source, text, vision, quantisation, tuple(families), files=tuple(files))
