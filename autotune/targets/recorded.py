"""Routing that was recorded from a real model: a .npy file of ids, [layers, tokens, topk] or [tokens, topk]."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from autotune.errors import InputError
from autotune.kernels.moe.problem import MoEProblem
from autotune.problem import suggest
from autotune.targets.moe_inputs import ROUTINGS


@dataclass(frozen=True)
class RecordedRouting:
    path: Path
    digest: str  # so that a run is not resumed on other ids

    def ids(self) -> torch.Tensor:
        ids = np.load(self.path)
        return torch.from_numpy(ids.reshape(-1, *ids.shape[-2:]).astype(np.int32))

    @classmethod
    def open(cls, name: str | os.PathLike[str], problem: MoEProblem) -> RecordedRouting:
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"--routing {name} is neither a file nor a kind of routing. {suggest(name, ROUTINGS)}")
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
        return cls(path, hashlib.sha256(np.ascontiguousarray(ids).data).hexdigest())
