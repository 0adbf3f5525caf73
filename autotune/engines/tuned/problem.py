"""What the problems of the engines' own kernels have in common."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from autotune.engines.engine import Engine
from autotune.engines.tuned.entries import Entry, EntryConfig
from autotune.problem import Problem

_LARGEST_STEP = 16_384  # tokens


@dataclass(frozen=True)
class TunedProblem(Problem):
    """A bucket is a key of the engine's file. A subclass's last field is `engine`."""

    host: ClassVar[Engine]
    structures: ClassVar[tuple[type[EntryConfig]]]
    other_keys: ClassVar[Container[str]] = ()  # the keys of a file that the engine's loader passes over

    @property
    def grid(self) -> Sequence[int]:
        """The keys that a written file has at least."""
        return self.buckets_up_to(_LARGEST_STEP)

    def adapter(self) -> Any:
        """Imports the module that calls the engine's kernel and its loader."""
        return self.host.load(f"{__package__}.{self.op}.{self.host.name}_adapter", f"{self.op} kernel")

    def file_paths(self, device_name: str) -> list[Path]:
        """Returns the files that the engine reads for this problem, within the folder that it looks in."""
        raise NotImplementedError

    def entry_fault(self, entry: Entry, device_name: str) -> str | None:
        """Says why an entry with known keys and values would still crash the engine on that GPU, or be wrong."""
        return None

    def least_shared_bytes(self, config: Any) -> int:
        return 0
