"""Everything about a run that is settled, and can be refused, before any tuning."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.device import Device, most_memory_bytes
from autotune.errors import InputError, printable
from autotune.problem import LARGEST_BUCKET, Config
from autotune.search.bucket_sampler import BucketSampler
from autotune.search.history import History
from autotune.search.space import Space, load_space, whole_space
from autotune.store import folders, schema
from autotune.store.config_file import ConfigFile
from autotune.store.files import LONGEST_NAME, user_path, why_never_writable, why_unwritable
from autotune.store.loader import served_range
from autotune.target import Target

StrPath = str | os.PathLike[str]
_MOST_MEMORY_BYTES = 1 << 40  # several times any GPU's


@dataclass(frozen=True)
class Plan:
    target: Target
    device: Device
    buckets: tuple[int, ...]
    space: Space
    config_file: ConfigFile

    @property
    def out(self) -> Path:
        return self.config_file.folder

    @property
    def path(self) -> Path:
        return self.config_file.path

    def sizes_served(self, bucket: int) -> tuple[int, int]:
        return served_range(bucket, {*self.config_file.grid, *self.buckets})

    @property
    def largest(self) -> int:
        return self.sizes_served(self.buckets[-1])[1]

    def feasible(self, config: Config, bucket: int) -> bool:
        return bool(self.feasible_at(config, [bucket]))

    def feasible_at(self, config: Config, buckets: Iterable[int]) -> list[int]:
        """Those of the buckets at which the config is worth timing."""
        target, device = self.target, self.device
        if target.problem.obstacle(config, device):
            return []
        return [bucket for bucket in buckets if target.feasible(config, bucket, device)]

    def require_writable(self) -> None:
        """As far as that shows without writing."""
        if cause := why_never_writable(self.out):
            raise InputError(f"Cannot write to {self.out}: {cause}. Choose another folder with --out.")
        self.config_file.require_own()
        if len(os.fsencode(self.config_file.record.name)) > LONGEST_NAME - len(".unusable-99"):
            raise InputError(
                f"The file name {self.config_file.record.name[:80]}... is too long. Give the problem shorter values."
            )
        if self.config_file.record.exists():
            try:
                schema.read(self.config_file.record)
            except schema.TooNewError as error:
                raise InputError(f"{error} Or leave it be, and choose another folder with --out.") from None
            except InputError:
                pass  # the loader warns of it, and the merge moves it aside

    def memory_caution(self) -> str | None:
        """For a GPU that is not here. A worker asks its own."""
        needed, most = self.target.memory_bytes(self.largest), most_memory_bytes(self.device.name)
        if most is None or needed <= most:
            return None
        return (
            f"this shape needs {needed / 1e9:.0f} GB, which {self.device.name} lacks. Give one GPU's share with --tp."
        )

    def prepare_folders(self) -> Path:
        """Makes sure that the result can be written. Returns the folder for the run's journal and trials."""
        if cause := why_unwritable(self.out):
            raise InputError(f"Cannot write to {self.out}: {cause}. Choose another folder with --out.")
        self.require_writable()
        for root in (folders.home(), self.out):
            if not (cause := why_unwritable(folder := root / "runs" / self.config_file.record.stem)):
                return folder
        raise InputError(f"Cannot write to {folder}: {cause}. Choose another folder with --out.")


def require_plausible(target: Target, size: int) -> None:
    if (needed := target.memory_bytes(size)) > _MOST_MEMORY_BYTES:
        raise InputError(
            f"This shape needs {needed / 1e12:.1f} TB at {size} {target.problem.bucket_unit}, and the limit is 1 TiB. "
            "Check the sizes, or give one GPU's share with --tp."
        )


def make_plan(
    target: Target, device: Device, buckets: Sequence[int] | None, space: StrPath | None, out: StrPath | None
) -> Plan:
    """Needs no GPU, and writes nothing."""
    if refusal := target.refusal(device):
        raise InputError(refusal)
    if buckets is None:
        buckets = target.rehearsal_buckets if device.is_interpreter else target.problem.buckets
    if not buckets or any(type(bucket) is not int or not 0 < bucket <= LARGEST_BUCKET for bucket in buckets):
        raise InputError(
            f"--batch-sizes {printable(buckets)} must be whole numbers from 1 to {LARGEST_BUCKET}, such as 1,8,64."
        )
    require_plausible(target, max(buckets))
    searched = load_space(target.space_file, target.problem) if target.space_file else whole_space(target.problem)
    if space is not None:
        searched = load_space(user_path(space), target.problem, searched)
    file = target.shelf(device, None if out is None else user_path(out))
    target = target.continuing(file, buckets)
    plan = Plan(target, device, tuple(sorted(set(buckets))), replace(searched, trait=target.trait(device)), file)
    if space is not None and BucketSampler(searched, History(plan.buckets, plan.feasible_at), 0).propose() is None:
        raise InputError(
            f"No config in {space} both fits {device.name} and suits these batch sizes. "
            "Allow more values" + (f"; {target.space_file} has the usual ones." if target.space_file else ".")
        )
    return plan
