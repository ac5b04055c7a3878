"""Opens a table by its file's format."""

import csv
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from evenhand._io import parquet
from evenhand._io.csv import parse_delimited
from evenhand._io.excel import read_workbook
from evenhand._io.json import parse_json_table
from evenhand._io.table import InputTable
from evenhand._io.text import read_utf8
from evenhand._utils.exceptions import InputError
from evenhand._utils.text import escape_unprintable

PARQUET_SUFFIXES = (".parquet", ".pq")
ARRAY_SUFFIXES = (".npy", ".npz")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_ARROW_SUFFIXES = (".feather", ".arrow", ".arrows", ".ipc")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_JSON_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (*PARQUET_SUFFIXES, *TEXT_SUFFIXES, *_ARROW_SUFFIXES, *_JSON_SUFFIXES, *WORKBOOK_SUFFIXES)
# By suffix: a description of the format, and how to convert it.
_UNSUPPORTED_FORMATS = {
    (".pkl", ".pickle", ".joblib", ".pt", ".pth"): (
        "a pickle, which can run code when opened. Save it as Parquet, CSV or .npy"
    ),
    (".dta",): "a Stata file, which evenhand does not read. Export it as CSV (export delimited)",
    (".sas7bdat", ".xpt"): "a SAS file, which evenhand does not read. Export it as CSV (PROC EXPORT)",
    (".sav", ".zsav", ".por"): "an SPSS file, which evenhand does not read. Export it as CSV (SAVE TRANSLATE)",
    (".rds", ".rda", ".rdata"): "R data, which evenhand does not read. Export it as CSV (write.csv)",
    (".mat",): "a MATLAB file, which evenhand does not read. Export it as CSV (writetable)",
    (".h5", ".hdf5", ".hdf", ".nc"): "an HDF5 or NetCDF file, which evenhand does not read. Export it as Parquet",
    (".db", ".sqlite", ".sqlite3", ".duckdb"): "a database, which evenhand does not read. Export the table as CSV",
    (".orc", ".avro"): "an ORC or Avro file, which evenhand does not read. Export it as Parquet",
    (".zip",): "a zip archive. Extract it, and pass the table that it contains",
    (
        ".tar",
        ".tgz",
        ".7z",
        ".rar",
        ".bz2",
        ".xz",
        ".zst",
    ): "an archive. Extract it, and pass the table that it contains",
}


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert a parser's or the operating system's error to an `InputError` that names `path`."""
    parser_errors = (OSError, EOFError, ValueError, RecursionError, zlib.error, csv.Error)
    try:
        yield
    except InputError:
        raise
    except (*parser_errors, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = getattr(error, "strerror", None) or (str(error).strip().splitlines() or ["it is damaged"])[0]
        raise InputError(f"cannot read {path}: {escape_unprintable(cause[:300]).rstrip('.')}.") from error


def is_parquet_source(source: Path) -> bool:
    return source.is_dir() or parquet.is_parquet_file(source)


def list_source_files(source: Path) -> list[Path]:
    return parquet.list_parquet_files(source) if source.is_dir() else [source]


def read_table(
    path: Path,
    patterns: Sequence[str] = (),
    *,
    sheet: str | None = None,
    keep_column: Callable[[str], bool] | None = None,
    is_numeric: Callable[[str], bool] | None = None,
) -> InputTable:
    """Read a file or directory by its format.

    Args:
        path: The file, or a directory of Parquet files.
        patterns: The column names and globs that the user gave, which distinguish the header from a title.
        sheet: The sheet of a workbook.
        keep_column: Whether a column is used. Any other is a placeholder of dtype `pl.Null`.
        is_numeric: Whether a column is used only as numbers, so that a text file's spelling of them may be dropped.
    """
    with translate_read_errors(path):
        if is_parquet_source(path):
            frame = _read_parquet_source(path, patterns, keep_column)
            table = InputTable.from_frame(path, frame.columns, frame)
        elif get_suffix(path) in _ARROW_SUFFIXES:
            frame = parquet.collect_columns(parquet.scan_arrow(path), keep_column)
            table = InputTable.from_frame(path, frame.columns, frame)
        elif get_suffix(path) in WORKBOOK_SUFFIXES:
            table = read_workbook(path, patterns, sheet, keep_column)
        elif get_suffix(path) in _JSON_SUFFIXES:
            table = parse_json_table(path, read_utf8(path), (), keep_column, is_numeric)
        elif advice := next(
            (text for suffixes, text in _UNSUPPORTED_FORMATS.items() if get_suffix(path) in suffixes), None
        ):
            raise InputError(f"{path} is {advice}.")
        else:
            table = parse_delimited(path, read_utf8(path), patterns, keep_column, is_numeric)
    if not len(table):
        raise InputError(f"{path} has no rows.")
    return table


def _read_parquet_source(
    source: Path, patterns: Sequence[str], keep_column: Callable[[str], bool] | None
) -> pl.DataFrame:
    frames: list[pl.DataFrame] = []
    for path in list_source_files(source):
        with translate_read_errors(path):
            lazy_frame = parquet.scan_parquet(path, source if source.is_dir() else None, patterns)
            frames.append(parquet.collect_columns(lazy_frame, keep_column))
        parquet.check_same_columns(path, frames[-1].columns, frames[0].columns)
    return parquet.concatenate_parts(frames)
