"""What gets tuned. The search knows a kernel through `Target` and nothing else."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autotune.device import Device
from autotune.problem import Config, Problem
from autotune.store.config_file import ConfigFile

# The tolerance of a row that was rounded to this type once or twice.
ROUNDING = {torch.bfloat16: 8e-3, torch.float16: 1e-3}


@dataclass(frozen=True)
class Case:
    """One input: a size, a kind of batch that the target names, and which random draw of it."""

    size: int
    kind: str
    draw: int = 0


@dataclass
class Site:
    """Where inputs are made. For compiling, `tensors` is the meta device, and no values exist."""

    device: Device
    tensors: torch.device
    seed: int = 0
    kept: dict[Hashable, Any] = field(default_factory=dict)  # what a target allocates once, such as weights

    @property
    def has_values(self) -> bool:
        return self.tensors.type != "meta"

    def generator(self, *label: object) -> torch.Generator | None:
        """The same seed and label give the same values, in any process."""
        if not self.has_values:
            return None
        return torch.Generator(self.tensors).manual_seed(zlib.crc32(repr((self.seed, label)).encode()))

    def randn(self, *shape: int, label: object = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """Seeded normal values. Give the case as the label, so that each draw differs."""
        return torch.randn(shape, dtype=dtype, device=self.tensors, generator=self.generator(shape, label))


@dataclass(frozen=True)
class Expected:
    """A float32 result, whose last dimension is a row, and how far a right kernel's row may be from it."""

    value: Tensor
    tolerance: float  # relative L2 error
    slack: Tensor | None = None  # a further distance for each piece, where rounding could rightly go either way
    pieces: int = 1  # a long row is judged in this many equal parts, or a fault in one part would drown


@dataclass(frozen=True)
class Cost:
    """The least that a call must move and compute."""

    bytes: float
    operations: float
    is_fp8: bool = False


class Target(ABC):
    """One kernel for one problem. It is pickled to other processes, so it holds no tensors: `Site.kept` does."""

    problem: Problem
    is_foreign: ClassVar[bool] = False  # `launch` runs host code that was not written for meta tensors
    is_repeatable: ClassVar[bool] = False  # the same call must give the same bits
    is_steady: ClassVar[bool] = False  # a call on its own results takes as long, so timed ones need no fresh inputs
    has_even_draws: ClassVar[bool] = False  # all draws of a case are as much work, so one long call times it

    @property
    def timed_kinds(self) -> Sequence[str]:
        """A config's time is the geometric mean over these kinds of batch."""
        return ("random",)

    @property
    def hard_kinds(self) -> Sequence[str]:
        """Further kinds of batch that a winner must get right."""
        return ()

    @property
    def space_file(self) -> Path | None:
        """Without one, all the values that the configs allow are searched."""
        return None

    @property
    def kernel_name(self) -> str | None:
        """For the record, if the kernel is another project's: its version, and any mode that bears on its speed."""
        return None

    def shelf(self, device: Device, out: Path | None) -> ConfigFile:
        """The config file that the winners go to."""
        return ConfigFile(self.problem, device, out)

    def in_a_server(self) -> Target:
        """The target with a server's mix of loads, unless one was asked for."""
        return self

    def continuing(self, file: ConfigFile, buckets: Sequence[int]) -> Target:
        """The target with the workload that the file was tuned on, unless another was asked for."""
        return self

    def cautions(self, device: Device) -> Sequence[str]:
        """What a user should know before spending time on this."""
        return ()

    def usual_trials(self, buckets: int) -> int:
        """How many configs a run tries, unless it is told."""
        return 80 + 40 * buckets

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        """False for a config that cannot fit the device, or cannot win at this bucket. It is never compiled."""
        return True

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        """A positive quantity that several choices set together. The search expects like times where it is alike."""
        return None

    def refusal(self, device: Device) -> str | None:
        """Why nothing can be tuned on this device, with the fix."""
        return None

    def unready(self, device: Device) -> str | None:
        """The same for what a plan can be made without, such as an engine."""
        return None

    def memory_bytes(self, size: int) -> int:
        """The device memory that inputs and a call of this size take."""
        return 0

    def reference_bytes(self, size: int) -> int:
        """Room for the expected results of all buckets up to this size. With too little, each trial makes them anew."""
        return self.memory_bytes(size) // 4

    def miniature(self) -> Target:
        """The same kernel at a shape that the interpreter can run in seconds."""
        return self

    @property
    def rehearsal_buckets(self) -> Sequence[int]:
        """The buckets of a run on the interpreter."""
        return self.problem.buckets[:1]

    def prepare(self) -> None:
        """Called as a worker starts. Slow imports belong here, where all processes make them at once."""
        return None

    def numerics(self, config: Config) -> Hashable:
        """Configs for which this is equal share a reference result."""
        return None

    def updated(self, inputs: Any) -> Sequence[Tensor]:
        """The inputs that `launch` changes in place. They are set back before each call, or with `is_steady` only
        before those that are checked. In a timed call that copy counts.
        """
        return ()

    @abstractmethod
    def inputs(self, case: Case, site: Site) -> Any: ...

    @abstractmethod
    def launch(self, inputs: Any, config: Config, device: Device) -> Tensor | Sequence[Tensor]:
        """Returns the result, or several. It must not wait for the device. On meta inputs this only compiles."""

    @abstractmethod
    def reference(self, inputs: Any, config: Config) -> Expected | Sequence[Expected]:
        """What `launch` should return: one `Expected` for each of its results."""

    def cost(self, inputs: Any) -> Cost:
        """By default, that of reading the inputs once."""
        return Cost(sum(leaf.nbytes for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), 0)
