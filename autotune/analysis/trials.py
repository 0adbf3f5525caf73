"""`autotune.load_trials`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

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


def _choices(configs: pd.Series) -> dict[str, pd.Series]:
    """A column for each choice. Each distinct config is parsed once."""

    def parse(text: str) -> dict[str, object]:
        try:
            return {name: value for name, value in json.loads(text).items() if isinstance(value, int | str)}
        except (ValueError, AttributeError):
            return {}

    distinct = pd.DataFrame.from_records([*map(parse, configs.cat.categories), {}]).drop(
        columns="structure", errors="ignore"
    )
    columns = {}
    for name, values in distinct.convert_dtypes().items():
        if pd.api.types.is_integer_dtype(values):
            values = pd.to_numeric(values, downcast="integer")
        elif not pd.api.types.is_bool_dtype(values):
            values = values.astype("string").astype("category")
        columns[f"{CHOICE}{name}"] = pd.Series(values.array.take(configs.cat.codes.to_numpy()), configs.index)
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
    table = pa.concat_tables(tables).unify_dictionaries()
    del tables
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    trials = table.to_pandas(types_mapper=nullable.get, split_blocks=True, self_destruct=True)
    trials = pd.concat([trials, pd.DataFrame(_choices(trials["config"]), trials.index)], axis=1)
    trials.attrs["skipped"] = skipped
    return trials
