"""What is served for one problem on one device, from all folders."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.device import Device
from autotune.errors import InputError
from autotune.log import log
from autotune.machine import triton_series
from autotune.problem import Config, Problem, ceil_power_of_two
from autotune.store import folders, schema


@dataclass(frozen=True)
class Served:
    config: Config
    bucket: int
    path: Path | None = None  # None for the default
    entry: schema.Entry | None = None
    is_tuned: bool = False  # for this very problem, and not for its stand-in, and under this Triton series
    kinds: Mapping[str, Config] = field(default_factory=dict)  # of batch, that have a config of their own

    def at(self, kind: str | None) -> Config:
        return self.kinds.get(kind or "", self.config)

    def to_dict(self) -> dict[str, Any]:
        """All that is served here, as a comparison records it."""
        kinds = {kind: config.to_dict() for kind, config in self.kinds.items()}
        return {**self.config.to_dict(), **({"kinds": kinds} if kinds else {})}


def completed(problem: Problem, recorded: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns what a comparison recorded, as today's `Served.to_dict` gives it.

    A choice that the kernel has gained since then ran with its default.
    """
    rest = dict(recorded)
    try:
        kinds = {kind: problem.parse_config(each) for kind, each in rest.pop("kinds", {}).items()}
        return Served(problem.parse_config(rest), 0, kinds=kinds).to_dict()
    except (InputError, AttributeError, TypeError, ValueError):
        return None


def nearest(size: int, buckets: Iterable[int]) -> int:
    return min(buckets, key=lambda bucket: (abs(bucket - size), bucket))


def distance(shape: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """In doublings of sizes. Any other difference counts as three."""

    def between(ours: Any, theirs: Any) -> float:
        if type(ours) is int and type(theirs) is int and min(ours, theirs) > 0:
            return abs(math.log2(ours) - math.log2(theirs))
        return 0.0 if ours == theirs else 3.0

    return sum(between(shape.get(name), other.get(name)) for name in {*shape, *other})


def served_range(bucket: int, buckets: Iterable[int]) -> tuple[int, int]:
    """The smallest and the largest size that a bucket can be asked to serve, among these."""
    others = set(buckets)
    below = max((other for other in others if other < bucket), default=None)
    above = min((other for other in others if other > bucket), default=None)
    return 1 if below is None else (below + bucket) // 2 + 1, 2 * bucket if above is None else (bucket + above) // 2


class Loader:
    """Folders are layered bucket by bucket, and an untuned standard bucket keeps its default.

    So tuning 1 and 8 tokens cannot make 4096 tokens snap to the config for 8.
    """

    def __init__(
        self, problem: Problem, device: Device, search_path: Sequence[Path] | None = None, quiet: bool = False
    ) -> None:
        self.problem, self.device, self._quiet = problem, device, quiet
        self.faults: dict[Path, str] = {}  # the first of each file
        self._offers: dict[int, list[Served]] = {}
        self._broken: set[Config] = set()  # the defaults that would not launch
        search_path = folders.search_path() if search_path is None else search_path
        for tuned_for in filter(None, (problem, problem.stand_in())):
            for folder in search_path:
                path = folder / folders.file_name(tuned_for, device.name)
                if os.path.lexists(path):
                    self._add(path, tuned_for)

    def _add(self, path: Path, tuned_for: Problem) -> None:
        try:
            found = schema.read(path)
            found.require_made_for(tuned_for, self.device.name)
        except InputError as error:
            self._warn(path, str(error))
            return
        for bucket, entry in found.entries_for(triton_series()).items():
            try:
                config, kinds = entry.configs(self.problem)
                for each in (config, *kinds.values()):
                    if obstacle := self.problem.obstacle(each, self.device):
                        raise InputError(f"{obstacle}.")
            except InputError as error:
                self._warn(path, f"{path}, bucket {bucket}: {error}")
            else:
                is_tuned = tuned_for is self.problem and entry.suits(triton_series())
                self._offers.setdefault(bucket, []).append(Served(config, bucket, path, entry, is_tuned, kinds))

    def _warn(self, path: Path, fault: str) -> None:
        if path not in self.faults and not self._quiet:
            log.warning("autotune: %s Using the next source. To tune again: %s", fault, self.problem.command())
        self.faults.setdefault(path, fault)

    @property
    def tuned(self) -> list[int]:
        """The buckets that a file serves, the stand-in's among them."""
        return sorted(self._offers)

    def serve(self, size: int) -> Served:
        if self._offers and size <= 2 * max(self._offers):
            offers = self._offers.get(nearest(size, {*self.problem.buckets, *self._offers}))
            if offers:
                return offers[0]
        bucket = nearest(size, self.problem.buckets) if size <= max(self.problem.buckets) else ceil_power_of_two(size)
        default = self.problem.default_config(bucket, self.device)
        return Served(self.problem.portable_config(bucket, self.device) if default in self._broken else default, bucket)

    def can_withdraw(self, served: Served) -> bool:
        return served.path is not None or served.config != self.problem.portable_config(served.bucket, self.device)

    def withdraw(self, served: Served, cause: str) -> None:
        """Stop serving a config that would not launch."""
        if served.path is None:
            if not self._broken:
                name = served.config.structure
                log.warning("autotune: the %s kernel does not launch (%s). Using the portable one.", name, cause)
            self._broken.add(served.config)
            return
        self._warn(served.path, f"{served.path}, bucket {served.bucket}: the config does not launch ({cause}).")
        left = [offer for offer in self._offers.pop(served.bucket, []) if offer is not served]
        if left:
            self._offers[served.bucket] = left
