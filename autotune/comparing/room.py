"""Estimates whether a model's weights fit this machine's GPUs, before an engine is started."""

import math

from autotune import device as devices
from autotune import machine
from autotune.errors import InputError
from autotune.models.files import LAYER_COUNTS, Model, size
from autotune.moe.model import expert_bytes
from autotune.planning.server import Server

_MOST_SHARED = 0.3  # of a GPU's memory for one engine's weights, if two are to run on it


def _least_bytes(model: Model) -> float:
    """Counts the experts, the embedding, and a byte for each weight that any layer has at least."""
    hidden, layers, words = (size(model.text, names) or 0 for names in (["hidden_size"], LAYER_COUNTS, ["vocab_size"]))
    return expert_bytes(model) + 2 * words * hidden + 8 * hidden * hidden * layers


def two_fit_together(server: Server, most_share: float = _MOST_SHARED) -> bool:
    """Tells whether two engines can hold this model at once. It raises if not even one can."""
    split = server.split
    count = len(devices.select_kinds("all")[0])
    gpus = split.gpus * (server.reading.stages if server.reading else 1)
    if gpus > count:
        raise InputError(
            f"This split needs {gpus} GPUs, and there are {count}. Drop it and give --layers 4, to time a few "
            "whole layers; `autotune compare` times one GPU's share."
        )
    needed = _least_bytes(server.model)
    free = machine.free_bytes(server.device)
    if free is not None and needed > 0.9 * free * gpus:
        raise InputError(
            f"The weights take at least {needed / 1e9:.0f} GB, so they need {math.ceil(needed / (0.9 * free))} GPUs "
            f"or more with {free / 1e9:.0f} GB free, and {gpus} would be used. Raise --tp, or give few --layers."
        )
    return free is None or needed / split.gpus / free < most_share
