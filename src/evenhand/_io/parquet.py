"""Parquet and Arrow IPC files, and directories of Parquet files with Hive partitioning."""

import base64
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from evenhand._io.directories import list_files
from evenhand._io.table import INDEX, classify_values, is_index_requested, normalize_values
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.serialization import read_bytes

_MAGIC = b"PAR1"
_PARQUET_NAME = re.compile(r".*\.(parquet|pq)(\.(gz|gzip|snappy|zstd?|br|brotli|lz4))?", re.IGNORECASE)
# The names that Spark and Hive give to the files of a table.
_PART_NAME = re.compile(r"part[-_.]?[0-9]|[0-9]+_[0-9]+$")
_UTC_OFFSET = r"([+-])([0-9]{2}):([0-9]{2})"
_UNNAMED_PANDAS_INDEX = "__index_level_0__"


def is_parquet_file(path: Path) -> bool:
    """Identify Parquet by its suffix, or by its magic number at both ends."""
    if _PARQUET_NAME.fullmatch(path.name):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113
        return False
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return False
        file.seek(-len(_MAGIC), os.SEEK_END)
        return file.read() == _MAGIC


def list_parquet_files(directory: Path) -> list[Path]:
    """List the Parquet files that partition a table's rows. A file that may hold more of its rows is an error."""
    check_not_model_directory(directory)
    files = list_files(directory)
    parts = dict.fromkeys(filter(is_parquet_file, files))
    if not parts:
        raise InputError(f"the directory {directory} has no Parquet files. Name its files, or use --stack COL.")
    stems = {re.sub("[0-9]+", "0", path.name).partition(".")[0] for path in parts}
    for path in files:
        if path in parts:
            # A backup or an unfinished upload, such as part-0.parquet.bak.
            is_ambiguous = ".parquet." in path.name.lower() and not _PARQUET_NAME.fullmatch(path.name)
        else:
            is_in_partition = "=" in str(path.parent.relative_to(directory))
            is_named_as_part = _PART_NAME.match(path.name) or re.sub("[0-9]+", "0", path.name.split(".")[0]) in stems
            is_metadata = path.suffix.lower() in (".json", ".crc", ".md", ".html") or not path.stat().st_size
            is_ambiguous = bool(is_in_partition or is_named_as_part) and not is_metadata
        if is_ambiguous:
            raise InputError(
                f"{path} is not one of the Parquet parts of {directory}, but may hold rows of that table. Move it, "
                "or read files of mixed formats with --stack COL."
            )
    return list(parts)


def check_not_model_directory(directory: Path) -> None:
    if (directory / "model.json").is_file() and (directory / "test.parquet").is_file():
        raise InputError(
            f"{directory} is a model directory. Name one of its files, such as {directory / 'test.parquet'}."
        )


def check_same_columns(path: Path, names: Sequence[str], expected_names: Sequence[str]) -> None:
    if difference := set(names) ^ set(expected_names):
        raise InputError(f"{path} and the files before it differ in the column {quote_value(min(difference))}.")


def read_metadata(path: Path) -> dict[str, str]:
    if not path.is_file():
        read_bytes(path)
    with path.open("rb") as file:
        return pl.read_parquet_metadata(file)


def scan_parquet(path: Path, directory: Path | None = None, patterns: Sequence[str] = ()) -> pl.LazyFrame:
    """Scan one file, adding its pandas index and a column for each `name=value` level below `directory`."""
    metadata = read_metadata(path)
    _allow_utc_offsets(base64.b64decode(metadata.get("ARROW:schema", "")))
    frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    frame = _add_pandas_index(frame, metadata.get("pandas", "{}"), patterns)
    # The values stay text, since 01 is not 1.
    levels = path.relative_to(directory or path.parent).parts[:-1]
    partition_values = dict(unquote(level).split("=", 1) for level in levels if "=" in level)
    return frame.with_columns(
        pl.lit(value.replace("__HIVE_DEFAULT_PARTITION__", "")).alias(name)
        for name, value in partition_values.items()
        if name not in frame.collect_schema()
    )


def scan_arrow(path: Path) -> pl.LazyFrame:
    """Scan an Arrow IPC file in the file format (Feather) or the streaming format."""
    data = read_bytes(path)
    _allow_utc_offsets(data[: 2**20])
    return pl.scan_ipc(data) if data.startswith(b"ARROW1") else pl.read_ipc_stream(data).lazy()


def collect_columns(frame: pl.LazyFrame, keep_column: Callable[[str], bool] | None) -> pl.DataFrame:
    """Read the columns that `keep_column` accepts. Each other column is a placeholder of dtype `pl.Null`."""
    schema = frame.collect_schema()
    used_names = [name for name in schema if keep_column is None or keep_column(name)] or schema.names()[:1]
    used = frame.select(pl.selectors.by_name(name) for name in used_names).collect()
    placeholder = pl.repeat(None, used.height, eager=True)
    return pl.DataFrame({name: _to_local_time(used.get_column(name, default=placeholder)) for name in schema})


def concatenate_parts(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate a directory's files. A column that they store in different ways gets one spelling per value."""
    mixed_names = [
        name
        for name, dtype in frames[0].schema.items()
        if not dtype.is_nested() and any(frame[name].dtype != dtype for frame in frames)
        if len({classify_values(frame[name]) for frame in frames} - {None}) > 1
    ]
    normalized = [frame.with_columns(normalize_values(frame[name]) for name in mixed_names) for frame in frames]
    return pl.concat(normalized, how="diagonal_relaxed")


def _add_pandas_index(frame: pl.LazyFrame, pandas_metadata: str, patterns: Sequence[str]) -> pl.LazyFrame:
    """pandas stores a RangeIndex only in the metadata. An unnamed index is added only if `patterns` requests it."""
    names = frame.collect_schema().names()
    default_name = INDEX if is_index_requested(patterns) and INDEX not in names else None
    for index in json.loads(pandas_metadata).get("index_columns", []):
        if index == _UNNAMED_PANDAS_INDEX and index in names and default_name:
            frame = frame.rename({index: default_name})
        elif isinstance(index, dict) and (name := index.get("name") or default_name) and name not in names:
            values = range(index["start"], index["stop"], index["step"])
            # Another writer may have filtered the rows and kept the metadata.
            if len(values) == frame.select(pl.len()).collect().item():
                position = pl.col(str(name)).cast(pl.Int64)
                frame = frame.with_row_index(str(name)).with_columns(position * values.step + values.start)
    return frame


def _allow_utc_offsets(arrow_schema: bytes) -> None:
    """polars panics on a time zone such as +05:30, even in an unused column, unless this variable is set."""
    if re.search(_UTC_OFFSET.encode(), arrow_schema):
        os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")


def _to_local_time(column: pl.Series) -> pl.Series:
    """Convert datetimes with a fixed UTC offset, which polars cannot format, to naive local time."""
    dtype = column.dtype
    if not isinstance(dtype, pl.Datetime) or not (offset := re.fullmatch(_UTC_OFFSET, dtype.time_zone or "")):
        return column
    sign, hours, minutes = offset.groups()
    return column.to_physical().cast(pl.Datetime(dtype.time_unit)).dt.offset_by(f"{sign.strip('+')}{hours}h{minutes}m")
