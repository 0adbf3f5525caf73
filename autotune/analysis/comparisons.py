"""The stored comparisons with an engine, as the tables that open a report."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from autotune.comparing.advice import plugin_gain
from autotune.errors import InputError
from autotune.registry import OPERATIONS
from autotune.store import choices, schema
from autotune.store.comparisons import OURS, Comparison
from autotune.store.listing import problem_of


class Stored(NamedTuple):
    layer: str
    unit: str
    device: str
    comparison: Comparison  # the latest in its file


def files_in(paths: Iterable[Path]) -> list[Path]:
    return [file for path in paths if path.is_dir() for file in choices.files_in(path)]


def read(path: Path) -> Stored:
    file = schema.read(path)
    if file.op not in OPERATIONS:
        raise InputError(f"{path} is for a kernel that this version lacks.")
    problem = problem_of(file, OPERATIONS[file.op].problem)
    return Stored(problem.in_words(), problem.bucket_unit, file.device, choices.comparisons_in(file)[0])


def summary(stored: Iterable[Stored]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "engine": f"{comparison.software.engine} {comparison.software.version}",
            "device": device,
            "layer": layer,
            "without us": comparison.default,
            "sizes that ours takes": f"{len(comparison.buckets_won(comparison.default))} of {len(comparison.rows)}",
            "gain": plugin_gain(comparison),
            "date": comparison.date,
        }
        for layer, _, device, comparison in stored
    )


def _rows(stored: Stored) -> Iterator[dict[str, object]]:
    comparison = stored.comparison
    won = comparison.won(comparison.default)
    for bucket, row in comparison.rows.items():
        for kind in row.kinds:
            times = {f"{name} us": own[kind][0] for name, own in row.times.items()}
            runs = OURS if (bucket, kind) in won else comparison.default
            yield {stored.unit: bucket, "batch": kind, **times, "the plugin runs": runs}


def times(stored: Stored) -> pd.DataFrame:
    return pd.DataFrame(_rows(stored))
