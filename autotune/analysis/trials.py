"""`autotune.load_trials`."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import json as pa_json
from pyarrow import parquet

from autotune.errors import InputError, summary
from autotune.log import log
from autotune.search.table import FORMAT, SCHEMA
from autotune.store import folders
from autotune.store.files import user_path

StrPath = str | os.PathLike[str]
CHOICE = "config_"  # starts the name of each choice's column

_TEXT = [field.name for field in SCHEMA if field.type == pa.string()]
_COMPACT = pa.schema(
    [each.with_type(pa.dictionary(pa.int32(), each.type)) if each.name in _TEXT else each for each in SCHEMA]
)
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_BATCH = 20_000
_NEEDED = {"run", "op", "shape", "device", "phase", "trial", "config", "status", "bucket", "time_us"}


def _paths(given: Iterable[StrPath]) -> Iterator[Path]:
    for path in (user_path(each) for each in given):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a run's .parquet file, or a folder that holds some.")
        yield from sorted(path.rglob("*.parquet")) if path.is_dir() else [path]


def _read(path: Path, configs: dict[str, int]) -> pa.Table:
    """With each config as its number in `configs`. Their text is most of a table, so it is held only once."""
    source = pa.BufferReader(path.read_bytes())  # Arrow takes only paths that are UTF-8
    metadata = parquet.read_metadata(source)
    version, names = (metadata.metadata or {}).get(b"autotune_trials_format"), set(metadata.schema.names)
    if version is not None and int(version) > FORMAT:
        raise InputError(
            f"it has format {int(version)}, and this version reads up to {FORMAT}. Upgrade kernel-autotune"
        )
    if version is None or not names >= _NEEDED:
        raise InputError("it is not a table of autotune's trials")
    file = parquet.ParquetFile(source, metadata=metadata, read_dictionary=[name for name in _TEXT if name in names])
    table = file.read([name for name in SCHEMA.names if name in names], use_threads=False)
    columns = [table[each.name] if each.name in names else pa.nulls(len(table), each.type) for each in _COMPACT]
    table = pa.table(columns, schema=_COMPACT)
    own = table["config"].combine_chunks()
    numbers = pa.array([configs.setdefault(text, len(configs)) for text in own.dictionary.to_pylist()], pa.int32())
    return table.drop_columns("config").append_column("config", numbers.take(own.indices).fill_null(-1))


def _parsed(configs: list[str]) -> pd.DataFrame:
    """A row for each. Arrow's parser is ten times as fast, but needs sound JSON and one type for each name."""
    with suppress(pa.ArrowException):
        batches = ("\n".join(configs[at : at + _BATCH]).encode() for at in range(0, len(configs), _BATCH))
        table = pa.concat_tables(
            [pa_json.read_json(pa.BufferReader(each)) for each in batches], promote_options="default"
        )
        if len(table) == len(configs) and all(kind in (*_NULLABLE, pa.string()) for kind in table.schema.types):
            return table.to_pandas(types_mapper=_NULLABLE.get)

    def parse(text: str) -> dict[str, object]:
        try:
            return {name: value for name, value in json.loads(text).items() if isinstance(value, int | float | str)}
        except (ValueError, AttributeError):
            return {}

    return pd.DataFrame(list(map(parse, configs))).convert_dtypes()


def _choices(configs: pd.Categorical) -> dict[str, Any]:
    """A column for each choice. Each distinct config is parsed once."""
    columns, rows = {}, configs.codes.astype(int)
    for name, values in _parsed(list(configs.categories)).items():
        if pd.api.types.is_integer_dtype(values):
            values = pd.to_numeric(values, downcast="integer")
        elif not pd.api.types.is_numeric_dtype(values):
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
        path = [runs] if (runs := folders.home() / "runs").is_dir() else []
    tables, skipped, configs = [], [], dict[str, int]()
    for file in dict.fromkeys(_paths([path] if isinstance(path, str | os.PathLike) else path)):
        try:
            tables.append(_read(file, configs))
        except (OSError, ValueError, pa.ArrowException) as error:
            cause = (
                str(error) if isinstance(error, InputError) else f"it is empty, cut short or damaged ({summary(error)})"
            )
            skipped.append(f"{file} is left out: {cause}.")
            log.warning("warning: %s", skipped[-1])
    table, columns = pa.concat_tables(tables) if tables else _COMPACT.empty_table(), {}
    del tables
    for name in SCHEMA.names:  # one at a time, so that no more than a column is held twice
        column, table = table[name].combine_chunks(), table.drop_columns(name)
        if name == "config":
            columns[name] = pd.Categorical.from_codes(
                column.to_numpy() if len(column) else [], pd.Index(configs, dtype=object)
            )
        else:
            columns[name] = column.to_pandas(types_mapper=_NULLABLE.get)
    trials = pd.DataFrame({**columns, **_choices(columns["config"])}, copy=False)
    trials.attrs["skipped"] = skipped
    return trials
