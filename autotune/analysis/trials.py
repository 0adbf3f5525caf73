"""`autotune.load_trials`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet
from pyarrow import json as pa_json

from autotune.errors import InputError, summary
from autotune.search.table import FORMAT, SCHEMA
from autotune.store import places
from autotune.store.catalogue import log

StrPath = str | os.PathLike[str]
CHOICE = "config_"  # starts the name of each choice's column

_TEXT = [field.name for field in SCHEMA if field.type == pa.string()]
_COMPACT = pa.schema(
    [each.with_type(pa.dictionary(pa.int32(), each.type)) if each.name in _TEXT else each for each in SCHEMA]
)
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_NEEDED = {"run", "op", "shape", "device", "phase", "trial", "config", "status", "bucket", "time_us"}


def _paths(given: Iterable[StrPath]) -> Iterator[Path]:
    for path in (Path(each).expanduser() for each in given):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a run's .parquet file, or a folder that holds some.")
        yield from sorted(path.rglob("*.parquet")) if path.is_dir() else [path]


def _read(path: Path) -> pa.Table:
    metadata = parquet.read_metadata(path)
    version, names = (metadata.metadata or {}).get(b"autotune_trials_format"), set(metadata.schema.names)
    if version is not None and int(version) > FORMAT:
        raise InputError(
            f"it has format {int(version)}, and this version reads up to {FORMAT}. Upgrade kernel-autotune"
        )
    if version is None or not names >= _NEEDED:
        raise InputError("it is not a table of autotune's trials")
    file = parquet.ParquetFile(path, metadata=metadata, read_dictionary=[name for name in _TEXT if name in names])
    table = file.read([name for name in SCHEMA.names if name in names], use_threads=False)
    columns = [table[each.name] if each.name in names else pa.nulls(len(table), each.type) for each in _COMPACT]
    return pa.table(columns, schema=_COMPACT)


def _parsed(configs: pa.Array) -> pd.DataFrame:
    """A row for each. Arrow's parser is ten times as fast, but needs sound JSON and one type for each name."""
    with suppress(pa.ArrowException):
        lines = compute.binary_join_element_wise(configs, "", "\n")
        table = pa_json.read_json(
            pa.BufferReader(lines.buffers()[2].slice(0, compute.sum(compute.binary_length(lines)).as_py())),
            pa_json.ReadOptions(use_threads=False),
        )
        if len(table) == len(configs) and all(kind in (*_NULLABLE, pa.string()) for kind in table.schema.types):
            return table.to_pandas(types_mapper=_NULLABLE.get)

    def parse(text: str) -> dict[str, object]:
        try:
            return {name: value for name, value in json.loads(text).items() if isinstance(value, int | str)}
        except (ValueError, AttributeError):
            return {}

    return pd.DataFrame(list(map(parse, configs.to_pylist()))).convert_dtypes()


def _choices(configs: pa.DictionaryArray) -> dict[str, Any]:
    """A column for each choice. Each distinct config is parsed once."""
    columns, rows = {}, configs.indices.fill_null(-1).to_numpy()
    for name, values in _parsed(configs.dictionary).items() if len(configs.dictionary) else ():
        if pd.api.types.is_integer_dtype(values):
            values = pd.to_numeric(values, downcast="integer")
        elif not pd.api.types.is_bool_dtype(values):
            values = values.astype("string").astype("category")
        if name != "structure":
            columns[f"{CHOICE}{name}"] = values.array.take(rows, allow_fill=True)
    return columns


def load_trials(path: StrPath | Iterable[StrPath] | None = None) -> pd.DataFrame:
    """The trials of any number of runs and devices: a row for each config at each bucket, and one for each failure.

    The columns are those of docs/files.md, and `config_NAME` for each choice. Text is categorical. A file that cannot
    be read is named in a warning, and in `attrs["skipped"]`.

    Args:
        path: Parquet files, or folders to search for them. By default, the user's folder.
    """
    if path is None:
        path = [runs] if (runs := places.home() / "runs").is_dir() else []
    tables, skipped = [_COMPACT.empty_table()], []
    for file in dict.fromkeys(_paths([path] if isinstance(path, str | os.PathLike) else path)):
        try:
            tables.append(_read(file))
        except (OSError, ValueError, pa.ArrowException) as error:
            cause = (
                str(error) if isinstance(error, InputError) else f"it is empty, cut short or damaged ({summary(error)})"
            )
            skipped.append(f"{file} is left out: {cause}.")
            log.warning("warning: %s", skipped[-1])
    table, columns, choices = pa.concat_tables(tables), {}, dict[str, Any]()
    del tables
    for name in SCHEMA.names:  # one at a time, so that no more than a column is held twice
        column, table = table[name].combine_chunks(), table.drop_columns(name)
        columns[name] = column.to_pandas(types_mapper=_NULLABLE.get)
        choices = _choices(column) if name == "config" else choices
        pa.default_memory_pool().release_unused()
    trials = pd.DataFrame({**columns, **choices}, copy=False)
    trials.attrs["skipped"] = skipped
    return trials
