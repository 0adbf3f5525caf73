"""The shape of a state update, and its config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from autotune.device import Device
from autotune.engines.tuned.entries import Entry, EntryConfig
from autotune.engines.tuned.names import device_part
from autotune.engines.tuned.problem import TunedProblem
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError
from autotune.problem import Config, one_of, powers_of_two

_MOST_REQUESTS = 512


@dataclass(frozen=True)
class MambaConfig(EntryConfig):
    structure: ClassVar[str] = "vllm"
    keys: ClassVar = [{"BLOCK_SIZE_M": "block_m", "num_warps": "warps"}]
    needed: ClassVar = tuple(keys[0])

    block_m: int = one_of(*powers_of_two(1, 512), default=4)  # rows of one head's state
    warps: int = one_of(*powers_of_two(1, 32), default=4)

    @classmethod
    def from_entries(cls, *entries: Entry) -> EntryConfig:
        """vLLM reads only its two keys."""
        return super().from_entries({key: entries[0][key] for key in cls.needed if key in entries[0]})


class _Words:
    def __contains__(self, key: object) -> bool:
        return not str(key).isdigit()


@dataclass(frozen=True)
class MambaProblem(TunedProblem):
    """A bucket counts states, as vLLM's keys do: each head of each request has one."""

    op: ClassVar[str] = "mamba"
    host: ClassVar = VLLM
    structures: ClassVar = (MambaConfig,)
    bucket_unit: ClassVar[str] = "states"
    other_keys: ClassVar = _Words()

    head_dim: int = 64
    state: int = 128
    heads: int = 64
    groups: int = 8
    dtype: str = "bf16"
    cache_dtype: str = "fp32"
    engine: str = "vllm"

    def __post_init__(self) -> None:
        self.require_positive("head_dim", most=1 << 16)
        self.require_positive("state", "heads", "groups", most=1024)
        self.require_one_of("dtype", ("bf16", "fp16"))
        self.require_one_of("cache_dtype", ("fp32", "bf16", "fp16"))
        if self.heads % self.groups:
            raise InputError(f"{self.heads} heads do not divide into {self.groups} groups. Change --heads or --groups.")

    @property
    def batch_unit(self) -> str:
        return "requests"

    @property
    def buckets_per_unit(self) -> int:
        return self.heads

    @property
    def buckets(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.heads * requests for requests in powers_of_two(1, _MOST_REQUESTS))

    @property
    def grid(self) -> Sequence[int]:
        """Another model reads the same file, and may have fewer heads or more."""
        fewer = (self.heads >> shift for shift in range(1, self.heads.bit_length() - 3))
        return *fewer, *self.buckets_up_to(2 * max(self.buckets))

    @property
    def cache_name(self) -> str:
        return "float32" if self.cache_dtype == "fp32" else "float16"

    def file_paths(self, device_name: str) -> list[Path]:
        device = device_part(VLLM.device_slug(device_name))
        return [Path(f"headdim={self.head_dim},dstate={self.state},{device},cache_dtype={self.cache_name}.json")]

    def default_config(self, size: int, device: Device) -> Config:
        return MambaConfig(*self.adapter().default_launch(self.state))
