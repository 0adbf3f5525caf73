"""Routing that was recorded from a real model.

In a .npy file, our ids are [layers, tokens, topk], and the engines' are [tokens, layers, topk].
One layer's may be [tokens, topk].
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from autotune.errors import InputError
from autotune.log import log
from autotune.moe.inputs import LOADS
from autotune.moe.problem import MoEProblem
from autotune.moe.routing_files import read_ids
from autotune.problem import cdiv, suggest
from autotune.store.files import user_path

# Timing draws no more than this, and each worker gets a copy.
_MOST_LAYERS = 32
_MOST_TOKENS = 32_768
_DEEPEST = 160  # No model has more layers.


def _has_layers_first(path: Path, first: int, second: int, layer_counts: Sequence[int]) -> bool:
    fits = [size in layer_counts for size in (first, second)]
    if not any(fits):
        fits = [first <= _DEEPEST, second <= _DEEPEST]
    if fits[0] != fits[1]:
        return fits[0]
    if first == 1 or (first <= second and not layer_counts):  # This is how `record_routing` saves a short text.
        return True
    fix = "Record more tokens." if layer_counts else "Add --model, or record more tokens."
    raise InputError(f"{path} is {first} by {second}, and either could be its layers or its tokens. {fix}")


def _by_layer(path: Path, ids: np.ndarray, layer_counts: Sequence[int], has_layers_first: bool) -> np.ndarray:
    """Returns [layers, tokens, topk], without the dense layers, for which the engines record one id throughout."""
    if ids.ndim == 2:
        return ids[None]
    layers = (
        ids if has_layers_first or _has_layers_first(path, len(ids), ids.shape[1], layer_counts) else ids.swapaxes(0, 1)
    )
    is_routed = (layers != layers[:, :1, :1]).any((1, 2))
    return layers[is_routed] if is_routed.any() else layers


@dataclass(frozen=True)
class RecordedRouting:
    digest: str  # so that a run is not resumed on other ids
    values: np.ndarray = field(repr=False, compare=False)  # not the path, which another machine's worker lacks

    def ids(self) -> torch.Tensor:
        return torch.from_numpy(self.values.astype(np.int32))

    @classmethod
    def open(
        cls, name: str | os.PathLike[str], problem: MoEProblem, layer_counts: Sequence[int] = ()
    ) -> RecordedRouting:
        path = user_path(name).absolute()
        if not path.is_file():
            raise InputError(f"--routing {name} is neither a file nor a kind of routing. {suggest(name, LOADS)}")
        shared = vars(problem).get("shared_experts") or 0
        topk, experts = problem.topk - shared, problem.routed_experts - shared
        ids, has_layers_first = read_ids(path, next(iter(layer_counts), None), topk)
        ids = _by_layer(path, ids, layer_counts, has_layers_first)
        if ids.shape[-1] != topk or ids.min() < 0 or ids.max() >= experts:
            raise InputError(
                f"{path} has {ids.shape[-1]} ids a token, from {ids.min()} to {ids.max()}; this layer has {topk} of "
                f"{experts} experts. Record it from the model that you tune for."
            )
        step = cdiv(ids.shape[1], _MOST_TOKENS)
        values = np.ascontiguousarray(ids[:_MOST_LAYERS, ::step], np.min_scalar_type(experts))
        log.warning("note: %s has the routing of %d tokens in %d MoE layers.", path.name, ids.shape[1], len(ids))
        return cls(hashlib.sha256(values.data).hexdigest(), values)
