"""Reads the ids of experts from the files in which they are recorded, by us, by vLLM and by SGLang."""

import base64
import io
import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autotune.errors import InputError

_DRAWN_TOKENS = 8192
_NO_SPACE = re.compile(r"\S")


def _recordings(node: Any) -> Iterator[bytes]:
    """Both engines call the field `routed_experts`, at a depth that depends on the endpoint."""
    if isinstance(node, dict) and isinstance(node.get("routed_experts"), str):
        yield base64.b64decode(node["routed_experts"])
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _recordings(child)


def _documents(path: Path) -> Iterator[Any]:
    """Yields the file's JSON values, whether it has one or a line for each."""
    text, at = path.read_text("utf-8-sig"), 0
    while following := _NO_SPACE.search(text, at):
        try:
            document, at = json.JSONDecoder().raw_decode(text, following.start())
        except ValueError as error:
            raise InputError(f"{path} is not JSON: {error}.") from None
        yield document


def _from_replies(path: Path, layers: int | None, topk: int) -> np.ndarray:
    """vLLM encodes a .npy file in a reply. SGLang encodes bare numbers, whose shape only the model tells."""
    parts = []
    for data in _recordings(list(_documents(path))):
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            parts.append(np.load(io.BytesIO(data)))
        elif layers is None:
            raise InputError(f"{path} holds SGLang's replies, which do not give the number of layers. Add --model.")
        else:
            parts.append(np.frombuffer(data, np.int32).reshape(-1, layers, topk))
    return np.concatenate(parts).swapaxes(0, 1)


def _from_recorder(path: Path, topk: int) -> np.ndarray:
    """SGLang's recorder keeps each token's ids, or else only how often each expert was chosen."""
    dump = torch.load(path, map_location="cpu", weights_only=True)
    if "records" in dump:
        ids = torch.cat([each["topk_ids_of_layer"][:, :, :topk] for each in dump["records"]], 1)
        ids = ids[(ids >= 0).any(2).any(1)]  # It leaves -1 for a dense layer, and for padding.
        return ids[:, (ids >= 0).all(2).all(0)].numpy()
    counts, generator = dump["logical_count"].sum(0).float(), torch.Generator().manual_seed(0)
    chances = (layer.expand(_DRAWN_TOKENS, -1) for layer in counts if layer.any())
    return torch.stack([torch.multinomial(each, topk, generator=generator) for each in chances]).numpy()


def read_ids(path: Path, layers: int | None, topk: int) -> tuple[np.ndarray, bool]:
    """Returns the ids, and whether their first axis is known to be that of the layers."""
    suffix = path.suffix.lower()
    try:
        if suffix in (".json", ".jsonl"):
            ids = _from_replies(path, layers, topk)
        else:
            ids = _from_recorder(path, topk) if suffix == ".pt" else np.load(path, mmap_mode="r")
    except InputError:
        raise
    except (ValueError, OSError, EOFError, LookupError, TypeError, AttributeError, RuntimeError, pickle.PickleError):
        ids = None
    if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu" or ids.ndim not in (2, 3) or not ids.size:
        raise InputError(
            f"{path} is not a .npy file of expert ids, a server's replies with routed_experts, or a dump of SGLang's "
            "recorder, for this model. Make one with autotune.record_routing."
        )
    return ids, suffix in (".json", ".jsonl", ".pt")
