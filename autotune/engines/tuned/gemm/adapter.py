"""Calls an engine's dense kernel and its loader. The engines' modules are alike, and neither has a hook for tuning."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from torch import Tensor

from autotune.problem import Config

_LOADER = "get_w8a8_block_fp8_configs"


class Adapter:
    def __init__(self, found: Any) -> None:
        self._module = found.module
        self._multiply = found.multiply

    @property
    def folder(self) -> Path:
        """The only folder that the engine reads."""
        return Path(self._module.__file__).resolve().with_name("configs")

    @contextmanager
    def reading(self, folder: Path) -> Iterator[None]:
        """Its loader then takes this folder for its own."""
        with TemporaryDirectory() as beside, mock.patch.object(self._module, "__file__", f"{beside}/module.py"):
            Path(beside, "configs").symlink_to(folder)
            yield

    def forget_files(self) -> None:
        getattr(self._module, _LOADER).cache_clear()

    def served_configs(self, p: Any, buckets: Sequence[int]) -> dict[int, Config]:
        table = getattr(self._module, _LOADER)(p.n, p.k, *p.block_shape) or {1: p.default_entry}
        keys = {*buckets, *table}
        return {at: p.structures[0].from_entries(table[min(table, key=lambda key: abs(key - at))]) for at in keys}

    def multiply(self, arguments: Sequence[Any], entry: dict[str, Any]) -> Tensor:
        with mock.patch.object(self._module, _LOADER, lambda *shape: {1: entry}):
            return self._multiply(*arguments)
