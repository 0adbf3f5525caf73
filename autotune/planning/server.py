"""How a model will be served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from autotune.device import Device
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.planning.line import Reading

Flags = TypeVar("Flags")


@dataclass(frozen=True)
class Server:
    """A setting that is None is left to the engine, or to the model."""

    model: Model
    split: Split
    device: Device
    dtype: str | None = None  # as it was typed, or in our spelling if it has 16 bits
    kv_dtype: str | None = None
    page_size: int | None = None
    queries: int = 1  # of a request in a decode step: its own token, and the speculative ones
    speculative_config: str | None = None  # as it was typed
    max_tokens: int | None = None  # in one step
    max_requests: int | None = None
    fuses_shared_experts: bool = True  # where its engine would
    quantization: str | None = None  # that the engine gives a 16-bit checkpoint as it loads it
    reading: Reading | None = None  # of the user's launch line
    operation_flags: Sequence[object] = ()  # each operation's own record of what was typed for it

    def flags(self, kind: type[Flags]) -> Flags:
        """Returns what was typed of one operation's flags. They count before the model's config."""
        return next((each for each in self.operation_flags if type(each) is kind), None) or kind()

    @property
    def backends(self) -> Mapping[str, str]:
        """By operation, the flag with which the user names its back end."""
        return self.reading.backends if self.reading else {}

    def limit(self, unit: str) -> int | None:
        """Returns the most tokens or requests in a step, if that was typed."""
        return {"tokens": self.max_tokens, "requests": self.max_requests}.get(unit)
