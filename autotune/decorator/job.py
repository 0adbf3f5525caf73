"""One call that is being tuned, in the form in which a worker can be given it."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autotune.compat.kernels import innermost
from autotune.compat.tuner import Hooks
from autotune.decorator.arguments import Arguments
from autotune.decorator.uses import UnstorableError, kernel_texts, names_used
from autotune.problem import Config
from autotune.store.winners import digest
from autotune.workers.parcel import Parcel, pack_whole

BUCKET = 1  # a call has no sizes to choose from, but trials are recorded by bucket
Expected = Mapping[str, Tensor] | Sequence[Tensor]  # by argument, or in the order of those that the kernel writes


@dataclass(frozen=True)
class Launch:
    """The grid and the heuristics are worked out in the program, since they may use anything in it."""

    meta: Mapping[str, Any]
    grid: tuple[int, ...]
    pre_hook: Callable[..., Any] | None
    positional: int = 0  # how many of the first arguments the program gave by position

    def __call__(self, kernel: Any, named: Mapping[str, Any]) -> None:
        if self.pre_hook:
            self.pre_hook(self.hook_arguments(named))
        values = {**named, **self.meta}
        by_position = [values.pop(name) for name in list(named)[: self.positional]]
        kernel.run(*by_position, grid=self.grid, warmup=False, **values)

    def hook_arguments(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {**named, "grid": self.grid, "warmup": False, **self.meta}


@dataclass(frozen=True)
class Candidate(Config):
    number: int  # among the call's configs
    text: str = field(compare=False)  # its choices, as JSON
    launch: Launch | Parcel = field(compare=False, repr=False)

    def __post_init__(self) -> None:
        pass

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.text)

    def opened(self) -> Launch:
        return self.launch.open() if isinstance(self.launch, Parcel) else self.launch


@dataclass(frozen=True)
class Job:
    kernel: Any
    arguments: Arguments
    tolerances: Mapping[str, float]  # for each tensor that is checked
    hooks: Hooks = field(default_factory=Hooks)
    expected: Expected | None = None

    def fingerprint(self, sample: Launch) -> str:
        """Digests what the kernel and its hooks use. A worker imports modules afresh, and may see other constants."""
        texts = kernel_texts(innermost(self.kernel).fn, with_closure=True)
        for hook in (self.hooks.pre_hook, self.hooks.post_hook, sample.pre_hook):
            with suppress(UnstorableError):
                texts += names_used(hook)
        return digest(texts)

    def save(self, folder: Path, memories: Sequence[Tensor]) -> None:
        """What compiling needs is kept apart, so that the compilers import none of the hooks' modules."""
        for name, part in (("job", replace(self, hooks=Hooks(), expected=None)), ("hooks", self.hooks)):
            (folder / name).write_bytes(pickle.dumps(pack_whole(part)))
        torch.save(self.expected, folder / "expected")
        for at, memory in enumerate(memories):
            memory.cpu().numpy().tofile(folder / f"memory-{at}")

    @staticmethod
    def to_compile(folder: Path) -> Job:
        return pickle.loads((folder / "job").read_bytes()).open()

    @classmethod
    def load(cls, folder: Path) -> tuple[Job, list[Tensor]]:
        job, hooks = cls.to_compile(folder), pickle.loads((folder / "hooks").read_bytes()).open()
        files = (folder / f"memory-{at}" for at in range(len(job.arguments.sizes)))
        memories = [torch.from_numpy(np.fromfile(file, np.uint8)) for file in files]
        return replace(job, hooks=hooks, expected=torch.load(folder / "expected")), memories
