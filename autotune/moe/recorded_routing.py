"""Routing that was recorded from a real model: a .npy file of ids, [layers, tokens, topk] or [tokens, topk]."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field

import numpy as np
import torch

from autotune.errors import InputError
from autotune.moe.inputs import LOADS
from autotune.moe.problem import MoEProblem
from autotune.problem import cdiv, suggest
from autotune.store.files import user_path

# Timing draws no more than this, and each worker gets a copy.
_MOST_LAYERS = 32
_MOST_TOKENS = 32_768


@dataclass(frozen=True)
class RecordedRouting:
    digest: str  # so that a run is not resumed on other ids
    values: np.ndarray = field(repr=False, compare=False)  # not the path, which another machine's worker lacks

    def ids(self) -> torch.Tensor:
        return torch.from_numpy(self.values.astype(np.int32))

    @classmethod
    def open(cls, name: str | os.PathLike[str], problem: MoEProblem) -> RecordedRouting:
        path = user_path(name).absolute()
        if not path.is_file():
            raise InputError(f"--routing {name} is neither a file nor a kind of routing. {suggest(name, LOADS)}")
        try:
            ids = np.load(path, mmap_mode="r")
        except (ValueError, OSError, EOFError):
            ids = None
        if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu" or ids.ndim not in (2, 3) or not ids.size:
            raise InputError(f"{path} is not a .npy file of expert ids. Make one with autotune.record_routing.")
        shared = vars(problem).get("shared_experts") or 0
        topk, experts = problem.topk - shared, problem.routed_experts - shared
        if ids.shape[-1] != topk or ids.min() < 0 or ids.max() >= experts:
            raise InputError(
                f"{path} has {ids.shape[-1]} ids a token, from {ids.min()} to {ids.max()}; this layer has {topk} of "
                f"{experts} experts. Record it from the model that you tune for."
            )
        layers = ids.reshape(-1, *ids.shape[-2:])
        step = cdiv(layers.shape[1], _MOST_TOKENS)
        values = np.ascontiguousarray(layers[:_MOST_LAYERS, ::step], np.min_scalar_type(experts))
        return cls(hashlib.sha256(values.data).hexdigest(), values)
