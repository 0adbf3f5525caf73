"""Everything about a run that is settled, and can be refused, before any tuning."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.device import Device
from autotune.errors import InputError
from autotune.problem import Config
from autotune.search.history import History
from autotune.search.sampler import BucketSampler
from autotune.search.space import Space, load_space, whole_space
from autotune.store import places, schema
from autotune.store.catalogue import served_range
from autotune.store.files import why_unwritable
from autotune.store.shelf import Shelf
from autotune.targets.base import Target

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Plan:
    target: Target
    device: Device
    buckets: tuple[int, ...]
    space: Space
    shelf: Shelf

    @property
    def out(self) -> Path:
        return self.shelf.folder

    @property
    def path(self) -> Path:
        return self.shelf.path

    def sizes_served(self, bucket: int) -> tuple[int, int]:
        return served_range(bucket, {*self.shelf.grid, *self.buckets})

    @property
    def largest(self) -> int:
        return self.sizes_served(self.buckets[-1])[1]

    def feasible(self, config: Config, bucket: int) -> bool:
        target = self.target
        return not target.problem.obstacle(config, self.device) and target.feasible(config, bucket, self.device)

    def prepare_folders(self) -> Path:
        """Makes sure that the result can be written. Returns the folder for the run's journal and trials."""
        if cause := why_unwritable(self.out):
            raise InputError(f"Cannot write to {self.out}: {cause}. Choose another folder with --out.")
        if (ours := self.path.with_name(places.file_name(self.target.problem, self.device.name))).exists():
            try:
                schema.read(ours)
            except schema.TooNewError as error:
                raise InputError(f"{error} Or leave it be, and choose another folder with --out.") from None
            except InputError:
                pass  # the loader warns of it, and the merge moves it aside
        for root in (places.home(), self.out):
            if not (cause := why_unwritable(folder := root / "runs" / ours.stem)):
                return folder
        raise InputError(f"Cannot write to {folder}: {cause}. Choose another folder with --out.")


def make_plan(
    target: Target, device: Device, buckets: Sequence[int] | None, space: StrPath | None, out: StrPath | None
) -> Plan:
    """Needs no GPU, and writes nothing."""
    if refusal := target.refusal(device):
        raise InputError(refusal)
    if buckets is None:
        buckets = target.rehearsal_buckets if device.is_interpreter else target.problem.buckets
    if not buckets or any(type(bucket) is not int or not 0 < bucket <= 1 << 20 for bucket in buckets):
        raise InputError(f"--batch-sizes {list(buckets)} must be whole numbers from 1 to {1 << 20}, such as 1,8,64.")
    searched = load_space(target.space_file, target.problem) if target.space_file else whole_space(target.problem)
    if space is not None:
        searched = load_space(Path(space).expanduser(), target.problem, searched)
    shelf = target.shelf(device, None if out is None else Path(out).expanduser())
    plan = Plan(target, device, tuple(sorted(set(buckets))), replace(searched, trait=target.trait(device)), shelf)
    if space is not None and not BucketSampler(searched, History(plan.buckets), plan.feasible, 0).propose(1):
        raise InputError(
            f"No config in {space} both fits {device.name} and suits these batch sizes. "
            "Allow more values" + (f"; {target.space_file} has the usual ones." if target.space_file else ".")
        )
    return plan
