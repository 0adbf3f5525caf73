"""Writes a call's trials as the table that `load_trials` and the report read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from autotune.decorator.contest import Contest, number_of
from autotune.decorator.job import BUCKET
from autotune.device import Device
from autotune.measure.results import Outcome
from autotune.search.selection import Winner
from autotune.search.table import write_table
from autotune.store import folders
from autotune.store.schema import Provenance
from autotune.store.winners import KernelProblem, digest


@dataclass(frozen=True)
class _Keyed(KernelProblem):
    key: str

    def shape(self) -> dict[str, Any]:
        return {"kernel": self.kernel, **json.loads(self.key)}


def write_trials(
    problem: KernelProblem,
    key: Mapping[str, Any],
    device: Device,
    provenance: Provenance,
    contest: Contest,
    winner: Outcome | None,
) -> None:
    """The kernel's first config stands as its default."""
    folder = folders.home() / "runs" / folders.file_name(problem, device.name).removesuffix(".json")
    folder.mkdir(parents=True, exist_ok=True)
    won = {BUCKET: Winner(BUCKET, winner.config, winner.timings[BUCKET], None, None, "search")} if winner else {}
    first = [each.config for each in contest.outcomes if number_of(each) == 0]
    write_table(
        path=next(path for n in count(1) if not (path := folder / f"{digest(key)}-{n}.parquet").exists()),
        problem=_Keyed(problem.kernel, json.dumps(key)),
        device_name=device.name,
        provenance=provenance,
        phases={"search": contest.outcomes, "race": contest.finals},
        defaults={BUCKET: first[0]} if first else {},
        winners=won,
    )
