"""Splits a large table into shards, each of which any process that can open the file can read independently."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl

from evenhand._io.csv import parse_data_rows
from evenhand._io.delimiters import find_delimiters
from evenhand._io.formats import (
    JSON_LINES_SUFFIXES,
    TEXT_SUFFIXES,
    get_suffix,
    is_parquet_source,
    list_source_files,
    translate_read_errors,
)
from evenhand._io.json import parse_json_table
from evenhand._io.parquet import check_same_columns, collect_columns, scan_parquet
from evenhand._io.stacking import add_file_name_column
from evenhand._io.table import ColumnSelection, InputTable
from evenhand._io.table_cache import TableCache
from evenhand._io.text import convert_to_utf8, detect_header
from evenhand._utils.arrays import BoolArray, IntArray
from evenhand._utils.exceptions import InputError
from evenhand._utils.filesystem import translate_write_errors

VALUES_PER_SHARD = 3_000_000
BYTES_PER_SHARD = 16 * 2**20
_HEAD_BYTES = 200_000
_MAX_RECORD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class TextLayout:
    """How to parse any range of a text file's records."""

    # The file itself, or its decompressed copy.
    data_path: Path
    # None for JSON Lines.
    separator: str | None
    # For JSON Lines: the length of the leading records, which define the columns and their fields.
    head_bytes: int


@dataclass(frozen=True)
class Shard:
    """A range of one file's rows."""

    path: Path
    # The index of the first row within its file, and the number of rows.
    first_row: int
    row_count: int
    names: list[str]
    # The number of columns that are parsed.
    width: int
    # For Parquet: the directory that the file is a part of.
    directory: Path | None = None
    layout: TextLayout | None = None
    byte_range: range = range(0)
    # With the `stack` option: the name of the file name column, and its value for this file.
    stacked_as: tuple[str, str] | None = None
    # For text. The shards of one stream share it.
    cache: TableCache = field(default_factory=TableCache, compare=False)

    @property
    def location(self) -> str:
        return f"rows {self.first_row + 1:,} to {self.first_row + self.row_count:,} of {self.path}"

    def read(self, selection: ColumnSelection) -> InputTable:
        with translate_read_errors(self.path):
            table = self._read_parquet(selection) if self.layout is None else self._read_text(self.layout, selection)
        if len(table) != self.row_count:
            raise InputError(
                f"{self.location} hold {len(table):,} rows: the file changed while it was read, or has empty rows in "
                "its only column. Save it as Parquet, or load it into memory with --no-stream."
            )
        return table if self.stacked_as is None else add_file_name_column(table, *self.stacked_as)

    def read_sample(self, selection: ColumnSelection, row_count: int) -> InputTable:
        """Read at least the first `row_count` rows, or all of them if there are fewer."""
        is_sliced = self.layout is None
        return (replace(self, row_count=min(row_count, self.row_count)) if is_sliced else self).read(selection)

    def _read_parquet(self, selection: ColumnSelection) -> InputTable:
        rows = scan_parquet(self.path, self.directory, selection.patterns).slice(self.first_row, self.row_count)
        frame = collect_columns(rows, selection.includes)
        return InputTable.from_frame(self.path, frame.columns, frame)

    def _read_text(self, layout: TextLayout, selection: ColumnSelection) -> InputTable:
        status = layout.data_path.stat()
        key = layout, status.st_mtime_ns, status.st_size, self.byte_range, selection
        return self.cache.get_or_read(key, partial(self._parse_text, layout, selection))

    def _parse_text(self, layout: TextLayout, selection: ColumnSelection) -> InputTable:
        with layout.data_path.open("rb") as file:
            head = file.read(layout.head_bytes)
            file.seek(self.byte_range.start)
            data = convert_to_utf8(self.path, file.read(len(self.byte_range)))
        filters = selection.includes, selection.is_numeric
        if layout.separator is not None:
            return parse_data_rows(self.path, self.names, data, layout.separator, *filters)
        origin = parse_json_table(self.path, convert_to_utf8(self.path, head), (), *filters)
        return replace(parse_json_table(self.path, data, self.names, *filters), origin=origin)


def compute_rows_per_shard(values_per_row: int) -> int:
    return max(VALUES_PER_SHARD // values_per_row, 1)


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz" and not is_parquet_source(path)


def is_splittable(path: Path) -> bool:
    if is_parquet_source(path):
        return True
    with translate_read_errors(path), gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
        head = file.read(2**20)
    return get_suffix(path) in TEXT_SUFFIXES + JSON_LINES_SUFFIXES and b"\0" not in head and b"\n" in head


def decompress(path: Path, temporary_directory: Path) -> Path:
    """Return a path to the same data that supports seeking, which gzip does not."""
    if not _is_gzipped(path):
        return path
    copy = next(candidate for number in count() if not (candidate := temporary_directory / str(number)).exists())
    with translate_read_errors(path), gzip.open(path) as compressed, copy.open("wb") as file:
        for block in iter(lambda: compressed.read(2**20), b""):
            with translate_write_errors(temporary_directory):
                file.write(block)
    return copy


def split_table(
    path: Path, data_path: Path, selection: ColumnSelection, rows_per_shard: int | None = None
) -> list[Shard]:
    """Split a file, or a directory of Parquet files.

    With `rows_per_shard`, every shard but a file's last has that many rows, so that several files are split alike.
    """
    if is_parquet_source(path):
        shards = list(_split_parquet(path, selection, rows_per_shard))
    else:
        shards = list(_split_text(path, data_path, selection, rows_per_shard))
    if not shards:
        raise InputError(f"{path} has no rows.")
    return shards


def read_header(path: Path, selection: ColumnSelection) -> list[str] | None:
    """Return the column names from the start of a file, or None if that requires reading the entire file."""
    if not is_splittable(path) or _is_gzipped(path):
        return None
    shards = _split_parquet(path, selection, None) if is_parquet_source(path) else _split_text(path, path, selection, 1)
    return next((shard.names for shard in shards), None)


def _split_parquet(source: Path, selection: ColumnSelection, rows_per_shard: int | None) -> Iterator[Shard]:
    directory, first_names = source if source.is_dir() else None, None
    for path in list_source_files(source):
        with translate_read_errors(path):
            frame = scan_parquet(path, directory, selection.patterns)
            names, row_count = frame.collect_schema().names(), frame.select(pl.len()).collect().item()
        first_names = first_names or names
        check_same_columns(path, names, first_names)
        width = max(sum(map(selection.includes, names)), 1)
        # A stream's input hash depends on these boundaries, so changing them changes the hash of a user's file.
        step = rows_per_shard or compute_rows_per_shard(width)
        for start in range(0, row_count, step):
            yield Shard(path, start, min(step, row_count - start), names, width, directory)


def _split_text(path: Path, data_path: Path, selection: ColumnSelection, rows_per_shard: int | None) -> Iterator[Shard]:
    with translate_read_errors(path), data_path.open("rb") as file:
        head_lines = file.readlines(_HEAD_BYTES)
        head = convert_to_utf8(path, b"".join(head_lines))
        if get_suffix(path) in JSON_LINES_SUFFIXES:
            names, header_line_count = parse_json_table(path, head).names, 0
            layout = TextLayout(data_path, None, file.tell())
        else:
            names, separator, header_line_count = detect_header(head, selection.patterns)
            layout = TextLayout(data_path, separator, 0)
        start = file.seek(sum(map(len, head_lines[:header_line_count])))
        first_row = 0
        for end, row_count in _find_shard_ends(path, file, layout.separator, rows_per_shard):
            yield Shard(path, first_row, row_count, names, len(names), None, layout, range(start, end))
            start, first_row = end, first_row + row_count


def _find_shard_ends(
    path: Path, file: BinaryIO, separator: str | None, rows_per_shard: int | None
) -> Iterator[tuple[int, int]]:
    """Yield the byte offset at which each shard ends, and its row count."""
    offset, remainder, pending_rows = file.tell(), b"", np.empty(0, np.int64)
    while data := file.read(BYTES_PER_SHARD) + file.readline():
        block = remainder + data
        record_ends, is_row = _find_records(block, separator)
        pending_rows = np.append(pending_rows, offset + record_ends[is_row])
        step = rows_per_shard or max(len(pending_rows), 1)
        yield from ((int(end), step) for end in pending_rows[step - 1 :: step])
        pending_rows = pending_rows[len(pending_rows) // step * step :]
        consumed = int(record_ends.max(initial=0))
        offset, remainder = offset + consumed, block[consumed:]
        if len(remainder) > _MAX_RECORD_BYTES:
            break
    if remainder:
        raise InputError(
            f"a quote opens in the row at byte {offset:,} of {path} and is not closed. Remove or close it."
        )
    if len(pending_rows):
        yield int(pending_rows[-1]), len(pending_rows)


def _find_records(block: bytes, separator: str | None) -> tuple[IntArray, BoolArray]:
    """Return the offset at which each complete record ends, and whether it is a row: it has a non-empty cell."""
    block_size = len(block)
    block = block if block.endswith(b"\n") else block + b"\n"
    newlines: IntArray
    if separator is None:
        newlines = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    elif (delimiters := find_delimiters(block, separator)).has_standard_quotes:
        newlines = delimiters.unquoted_newlines
    else:
        # In Latin-1, each byte is one character.
        lines = pl.Series([block[:-1].decode("latin-1")]).str.split("\n").explode(empty_as_null=False)
        line_ends = (lines.str.len_chars().cast(pl.Int64) + 1).cum_sum().to_numpy()
        newlines = line_ends[~_is_quote_open(lines, separator)] - 1

    # The first two bytes show that nearly every record has text, so few are examined in full.
    blank_bytes, codes = f' \t\r\n"{separator or ""}'.encode(), np.frombuffer(block, np.uint8)
    starts = np.append(0, newlines + 1)[:-1]
    is_row = ~np.isin(codes.take([starts, np.minimum(starts + 1, newlines)]), list(blank_bytes)).all(axis=0)
    spans = zip(starts[~is_row].tolist(), newlines[~is_row].tolist(), strict=True)
    is_row[~is_row] = [bool(block[start:end].strip(blank_bytes)) for start, end in spans]
    return np.minimum(newlines + 1, block_size), is_row


def _is_quote_open(lines: pl.Series, separator: str) -> BoolArray:
    """Return whether each line ends inside a quoted cell. A quote elsewhere than at a cell's start is literal."""
    delimiter, spaces = rf"\x{ord(separator):02x}", "" if separator == " " else " *"
    open_cell = rf'{spaces}"(?:[^"]|"")*'
    cell = rf'(?:{open_cell}"(?:[^"{delimiter}][^{delimiter}]*)?|{spaces}(?:[^" {delimiter}][^{delimiter}]*)?)'
    ends_open = rf"^(?:{cell}{delimiter})*{open_cell}$"
    opens = lines.str.contains(ends_open)
    if not opens.any():
        return opens.to_numpy()
    stays_open = ('"' + lines).str.contains(ends_open)
    states = [False]
    for if_closed, if_open in zip(opens.to_list(), stays_open.to_list(), strict=True):
        states.append(if_open if states[-1] else if_closed)
    return np.array(states[1:], dtype=np.bool_)
