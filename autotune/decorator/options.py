"""What `autotune.autotune` takes beyond Triton's arguments, and what the environment says."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton

from autotune.decorator.modes import OUT
from autotune.errors import InputError, printable
from autotune.parsing import require_settings
from autotune.problem import Value, ceil_power_of_two, one_of, suggest
from autotune.store.files import user_path

_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_LARGEST_SPACE = 200_000  # a pruning function is given all of its configs as a list
Rounding = Sequence[int] | Callable[[int], int] | None


def config_of(values: Mapping[str, Any]) -> Any:
    options = {name: values[name] for name in _LAUNCH_OPTIONS if name in values}
    return triton.Config({name: value for name, value in values.items() if name not in options}, **options)


@dataclass(frozen=True)
class Options:
    space: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    trials: int | None = None
    buckets: Mapping[str, Rounding] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    reference: Callable[..., Any] | None = None
    tolerance: float | None = None
    folder: str | os.PathLike[str] | None = None
    timeout_s: float | None = None

    def require_valid(self, kernel: str, arguments: Sequence[str], key: Sequence[str]) -> None:
        require_settings(trials=self.trials, timeout_s=self.timeout_s)
        if not isinstance(self.space, Mapping):
            raise InputError(f'space is a {type(self.space).__name__}. Give a dict, such as {{"BLOCK": [64, 128]}}.')
        for option, names, known, what in (
            ("space", self.space, [*arguments, *_LAUNCH_OPTIONS], "an argument"),
            ("ignore", self.ignore, arguments, "an argument"),
            ("buckets", self.buckets, key, "in the key"),
        ):
            if unknown := [name for name in names if name not in known]:
                fix = suggest(unknown[0], known) if known else "Add it to key."
                raise InputError(f"{option} names {printable(unknown[0])!r}, which is not {what} of {kernel}. {fix}")
        self._require_searchable()
        for name, rounding in self.buckets.items():
            is_list = isinstance(rounding, Sequence) and all(type(each) is int for each in rounding)
            if not (rounding is None or callable(rounding) or is_list):
                raise InputError(f"buckets has {printable(rounding)} for {name}. Give sizes, a function or None.")
        if self.reference is not None and not callable(self.reference):
            raise InputError(f"reference is a {type(self.reference).__name__}. Give a function.")
        if self.tolerance is not None and not (isinstance(self.tolerance, int | float) and self.tolerance >= 0):
            raise InputError(f"tolerance is {printable(self.tolerance)}. Give a relative error, such as 0.01.")
        if self.folder is not None:
            user_path(self.folder)

    def _require_searchable(self) -> None:
        for name, values in self.space.items():
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                raise InputError(f"space has {printable(values)} for {name}. List its values, such as [64, 128].")
            try:
                one_of(*values)
            except InputError as error:
                raise InputError(f"space, {name}: {error}") from None
        if (size := math.prod(map(len, self.space.values()))) > _LARGEST_SPACE:
            raise InputError(f"space has {size:,} configs, and may have {_LARGEST_SPACE:,}. List fewer values.")

    def configs(self) -> list[Any]:
        points = itertools.product(*map(dict.fromkeys, self.space.values())) if self.space else ()
        return [config_of(dict(zip(self.space, point, strict=True))) for point in points]

    def bucket(self, name: str, size: Any) -> Any:
        """Sizes are rounded up: to a power of two, or to one of the listed ones while there is one."""
        if name not in self.buckets or type(size) is not int or size < 1:
            return size
        if callable(rounding := self.buckets[name]):
            return rounding(size)
        return min((each for each in rounding or () if each >= size), default=ceil_power_of_two(size))

    @property
    def own_folder(self) -> Path | None:
        given = self.folder or os.environ.get(OUT)
        return user_path(given).absolute() if given else None
