"""A run's trials as Parquet: one row for each config at each bucket, and one for each failure."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyarrow import parquet

from autotune.measure.results import Outcome
from autotune.problem import Config, Problem
from autotune.store.files import replacing
from autotune.store.schema import Provenance

if TYPE_CHECKING:  # readers of a table should not wait for torch
    from autotune.search.selection import Winner

FORMAT = 1
_TEXT = (
    "run",
    "op",
    "shape",
    "device",
    "triton",
    "torch",
    "driver",
    "workload",
    "engine",
    "phase",
    "structure",
    "config",
)
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in (*_TEXT, "status", "cause")),
        *((name, pa.int64()) for name in ("kernel", "trial", "bucket", "shared_bytes", "memory_bytes")),
        *((name, pa.float64()) for name in ("time_us", "spread_us", "row_error", "compile_s", "measure_s")),
        *((name, pa.float64()) for name in ("limit_us", "bytes", "operations")),
        *((name, pa.bool_()) for name in ("is_default", "is_winner")),
    ],
    metadata={"autotune_trials_format": str(FORMAT)},
)


def _rows(outcome: Outcome) -> Iterator[dict[str, Any]]:
    costs = {name: getattr(outcome, name) for name in ("compile_s", "measure_s", "shared_bytes", "memory_bytes")}
    trial = {"structure": outcome.config.structure, "config": json.dumps(outcome.config.to_dict()), **costs}
    if outcome.failure:
        yield {**trial, **asdict(outcome.failure)}
    for bucket, timing in sorted(outcome.timings.items()):
        yield {**trial, "status": "ok", "bucket": bucket, **asdict(timing)}


def write_table(
    path: Path,
    problem: Problem,
    device_name: str,
    provenance: Provenance,
    phases: Mapping[str, Sequence[Outcome]],
    defaults: Mapping[int, Config],
    winners: Mapping[int, Winner],
) -> None:
    run = {"run": path.stem, "op": problem.op, "shape": json.dumps(problem.shape()), "device": device_name}
    run.update(asdict(provenance))
    rows = []
    for at, (phase, outcome) in enumerate((phase, each) for phase, outcomes in phases.items() for each in outcomes):
        for row in _rows(outcome):
            winner = winners.get(row["bucket"])
            row.update(asdict(winner.limit) if winner and winner.limit else {})
            row["is_default"] = outcome.config == defaults.get(row["bucket"])
            row["is_winner"] = winner is not None and outcome.config == winner.config
            rows.append({**run, "phase": phase, "trial": at, **row})
    with replacing(path) as draft, draft.open("wb") as file:  # Arrow takes only paths that are UTF-8
        parquet.write_table(pa.Table.from_pylist(rows, SCHEMA), file, compression="zstd")
