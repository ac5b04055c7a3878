"""Reads CSV and other delimited text: polars parses the fields, after this module validates the rows."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from evenhand._data.values import MISSING_MARKERS
from evenhand._io.delimiters import Delimiters, count_set_bits_before, find_delimiters, list_set_bits
from evenhand._io.table import InputTable
from evenhand._io.text import (
    ColumnFilter,
    build_quoted_field_pattern,
    build_table,
    detect_header,
    find_used_columns,
)
from evenhand._utils.arrays import BoolArray, IntArray
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.text import pluralize

_SAMPLE_ROWS = 1_000
_NUMBER = re.compile(rb"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
_DECIMAL_COMMA = r"^\s*[-+]?([0-9]+(,[0-9]+)?|,[0-9]+)([eE][-+]?[0-9]+)?\s*$"
_THOUSANDS = r"^\s*[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*$"


@dataclass(frozen=True)
class _RowLayout:
    """The structure of each row, which polars hides by padding short rows and truncating long ones."""

    # Byte offsets of the start of each row, then of the end of the last; and of the newline that ends each row.
    starts: IntArray
    ends: IntArray
    field_counts: IntArray
    # Whether a field beyond the header's width is non-empty.
    has_extra_fields: BoolArray
    # Indices of the rows that have a quoted line break.
    multiline_rows: IntArray


def parse_delimited(
    path: Path,
    data: bytes,
    requested: Sequence[str],
    keep_column: ColumnFilter | None = None,
    is_numeric: ColumnFilter | None = None,
) -> InputTable:
    """Parse delimited UTF-8 text, using the `requested` names and patterns to find its header and separator."""
    if not data or data.isspace():
        raise InputError(f"{path} is empty.")
    names, separator, line_count = detect_header(data, requested)
    return parse_data_rows(path, names, data, separator, keep_column, is_numeric, header_line_count=line_count)


def parse_data_rows(
    path: Path,
    names: Sequence[str],
    data: bytes,
    separator: str,
    keep_column: ColumnFilter | None = None,
    is_numeric: ColumnFilter | None = None,
    *,
    header_line_count: int = 0,
) -> InputTable:
    """Parse the data rows of delimited text, dropping blank rows.

    Args:
        path: The file to name in error messages.
        names: The column names.
        data: Whole rows, in UTF-8.
        separator: The field separator.
        keep_column: Selects the columns to parse; see `build_table`.
        is_numeric: Selects the columns that may be parsed as Float64. Any other has dtype String.
        header_line_count: The number of lines to skip. If it is not 0, `data` is the whole file, and error messages
            include line numbers.

    Raises:
        InputError: A row has too few or too many fields, or a stray quote encloses other rows.
    """
    if not data.endswith(b"\n") or data.endswith(b"\n\n"):
        data = data.rstrip(b"\n") + b"\n"
    # The header is skipped by offset, because a copy of the data rows takes a third as long as parsing them.
    start, width = 0, len(names)
    for _ in range(header_line_count):
        start = data.find(b"\n", start) + 1 or len(data)
    if start == len(data):
        return build_table(path, names, 0, lambda _: pl.Series(dtype=pl.String), keep_column)
    delimiters = find_delimiters(data, separator, start)
    has_standard_quotes = delimiters.has_standard_quotes and not delimiters.has_unclosed_quote
    if not has_standard_quotes:
        data = data[:start] + _normalize_quotes(data[start:].decode(), separator).encode()
        delimiters = find_delimiters(data, separator, start)
    layout = _compute_row_layout(data, start, delimiters, width)

    # Any column can show that the file uses decimal commas, so all are parsed, as strings.
    may_have_decimal_commas = separator != "," and data.find(b",", start) >= 0
    used_columns = find_used_columns(path, names, None if may_have_decimal_commas else keep_column)
    numeric_columns = find_used_columns(path, names, is_numeric) if is_numeric and not may_have_decimal_commas else []
    parse_columns = partial(_parse_columns, data[: layout.starts[-1]], header_line_count, separator, width)
    frame = parse_columns(used_columns or [0], set(numeric_columns))
    is_data_row = np.ones(len(layout.ends), dtype=bool)
    # In a one-column file a blank row is a missing value, and dropping it would shift the later rows.
    if width > 1 and _find_blank_rows(frame).any():
        if frame.width < width:
            frame = parse_columns(range(width), set(numeric_columns))
        is_data_row = ~_find_blank_rows(frame) | layout.has_extra_fields
        frame = frame.filter(is_data_row)

    def format_location(row_index: int) -> str:
        location = f"row {np.count_nonzero(is_data_row[:row_index]) + 1:,} of {path}"
        line_number = data.count(b"\n", 0, layout.starts[row_index]) + 1
        return f"{location} (line {line_number:,})" if header_line_count else location

    stray_quote_row = _find_stray_quote(data, layout, separator, width, has_standard_quotes=has_standard_quotes)
    if stray_quote_row is not None:
        raise InputError(
            f"a quote opens in {format_location(stray_quote_row)} and encloses lines that look like rows. Remove or "
            "close it or, if they are one cell, save the table as Parquet."
        )
    # Unnamed columns at the end of the header come from trailing separators, which rows may omit.
    min_field_count = max((index + 1 for index, name in enumerate(names) if name.strip()), default=0)
    is_ragged = layout.has_extra_fields | (is_data_row & (layout.field_counts < min_field_count))
    if is_ragged.any():
        row_index = int(is_ragged.argmax())
        advice = "Write a missing value as an empty cell, and remove lines that are not data."
        if layout.has_extra_fields[row_index]:
            advice = f"A value that contains the separator {quote_value(separator)} must be in quotes."
        cell_count = pluralize(int(layout.field_counts[row_index]), "cell")
        raise InputError(f"{format_location(row_index)} has {cell_count} under a header of {width}. {advice}")

    if may_have_decimal_commas:
        frame = _convert_decimal_commas(frame)
    return build_table(path, names, frame.height, lambda index: frame[str(index)], keep_column)


def _parse_columns(
    data: bytes, skip_lines: int, separator: str, width: int, indices: Sequence[int], numeric_indices: Collection[int]
) -> pl.DataFrame:
    """Parse the columns at `indices`, naming each by its index.

    All have dtype String if a column in `numeric_indices` has a value that is not a plain number, such as NA or 0,5.
    """
    # polars decompresses data that starts with a zlib signature, such as the text "x^".
    prefix = b"\n" if data.startswith(b"x") else b""
    read_csv = partial(
        pl.read_csv,
        prefix + data,
        has_header=False,
        skip_lines=len(prefix) + skip_lines,
        separator=separator,
        columns=list(indices),
        truncate_ragged_lines=True,
        extra_columns="ignore",
        missing_columns="insert",
    )
    if numeric_indices:
        with suppress(pl.exceptions.ComputeError):
            return read_csv(schema={str(i): pl.Float64 if i in numeric_indices else pl.String for i in range(width)})
    return read_csv(schema={str(index): pl.String for index in range(width)})


def _find_blank_rows(frame: pl.DataFrame) -> BoolArray:
    """Return a mask of the rows whose every cell is null or whitespace."""
    is_blank = np.ones(frame.height, dtype=bool)
    for column in frame:
        cells = column.str.strip_chars().replace("", None) if column.dtype == pl.String else column
        is_blank &= cells.is_null().to_numpy()
        if not is_blank.any():
            break
    return is_blank


def _normalize_quotes(body: str, separator: str) -> str:
    """Rewrite the fields that contain a quote as RFC 4180 requires, since polars rejects values such as 5'10".

    A quote that is never closed stays open.
    """

    def quote_field(match: re.Match[str]) -> str:
        quoted_content, closing_quote, unquoted_content = match.groups()
        if closing_quote == "":
            return '"' + quoted_content
        return '"' + (quoted_content or "") + unquoted_content.replace('"', '""') + '"'

    field_start = rf'(?<![^{separator}\n])(?=[^{separator}\n"]*+")'
    return re.sub(rf"{field_start}(?:{build_quoted_field_pattern(separator)})?([^{separator}\n]*+)", quote_field, body)


def _compute_row_layout(data: bytes, start: int, delimiters: Delimiters, width: int) -> _RowLayout:
    ends = delimiters.unquoted_newlines
    starts = np.append(0, ends + 1)
    separators_before_row = count_set_bits_before(delimiters.unquoted_separators, starts)
    field_counts = np.diff(separators_before_row) + 1
    has_extra_fields = field_counts > width
    if has_extra_fields.any():
        separator_offsets = list_set_bits(delimiters.unquoted_separators)
        extra_starts = separator_offsets[separators_before_row[:-1][has_extra_fields] + width - 1]
        extra_spans = np.column_stack([extra_starts, ends[has_extra_fields]])
        is_content = ~np.isin(np.frombuffer(data, np.uint8, offset=start), list(b' \t"\n'))
        is_content[separator_offsets] = False
        has_extra_fields[has_extra_fields] = np.logical_or.reduceat(is_content, extra_spans.ravel())[::2]
    multiline_rows = np.unique(np.searchsorted(ends, delimiters.quoted_newlines))
    return _RowLayout(start + starts, start + ends, field_counts, has_extra_fields, multiline_rows)


def _find_stray_quote(
    data: bytes, layout: _RowLayout, separator: str, width: int, *, has_standard_quotes: bool
) -> int | None:
    """Return the index of the first row in which a stray quote encloses other rows, or None.

    A quote is stray if every line that it spans resembles a row: the line has enough fields, and one of them fits its
    column, as a number in a numeric column or as one of the column's values. Prose with commas does not.
    """
    if layout.starts[-1] < len(data):
        return len(layout.ends)
    if not len(layout.multiline_rows):
        return None

    def split_lines(row_index: int) -> list[bytes]:
        return data[layout.starts[row_index] : layout.ends[row_index]].split(b"\n")

    def extract_features(line: bytes) -> set[tuple[int, bytes]]:
        fields = (field.strip(b' "') for field in line.split(separator.encode()))
        return {(index, b"0" if _NUMBER.fullmatch(field) else field) for index, field in enumerate(fields) if field}

    sample_rows = range(min(len(layout.ends), _SAMPLE_ROWS))
    row_features = {feature for row_index in sample_rows for feature in extract_features(split_lines(row_index)[0])}

    single_line_rows = set(sample_rows).difference(layout.multiline_rows.tolist())
    single_line_features = set().union(*(extract_features(split_lines(index)[0]) for index in single_line_rows))

    def resembles_row(line: bytes, *feature_sets: set[tuple[int, bytes]]) -> bool:
        has_all_fields = line.count(separator.encode()) >= width - 1
        return has_all_fields and any(not features.isdisjoint(extract_features(line)) for features in feature_sets)

    stray_quote_rows = []
    for row_index in layout.multiline_rows.tolist():
        first_line, *enclosed_lines = split_lines(row_index)
        # `row_features` includes the first line's own, so that line is compared with the others only.
        starts_as_row = resembles_row(first_line, single_line_features, *map(extract_features, enclosed_lines))
        if starts_as_row and all(resembles_row(line, row_features) for line in enclosed_lines if line):
            stray_quote_rows.append(row_index)
        elif has_standard_quotes:
            # The writer quotes real line breaks and escapes every quote, so none of its quotes is stray.
            return None
    return min(stray_quote_rows, default=None)


def _convert_decimal_commas(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace decimal commas with points in every numeric column, if some value cannot be a thousands separator."""

    def is_fully_matched(column: pl.Series, pattern: str) -> bool:
        unmatched = column.filter(~column.str.contains(pattern)).str.strip_chars().str.to_lowercase()
        return unmatched.is_in(["", *MISSING_MARKERS]).all()

    def has_comma(column: pl.Series) -> pl.Series:
        return column.str.contains(",", literal=True)

    comma_columns = [column for column in frame if has_comma(column).any() and is_fully_matched(column, _DECIMAL_COMMA)]
    if not any((has_comma(column) & ~column.str.contains(_THOUSANDS)).any() for column in comma_columns):
        return frame
    # In such a file 1.250 may mean 1250. Rewritten as 1,250, it raises an error if it is used as a number.
    ambiguous_columns = [
        column.str.replace(r"([0-9])\.", "${1},")
        for column in frame
        if column.str.contains(r"[0-9]\.").any() and is_fully_matched(column, rf"{_THOUSANDS}|^\s*[0-9]{{0,3}}\s*$")
    ]
    return frame.with_columns(
        *ambiguous_columns, *(column.str.replace(",", ".", literal=True) for column in comma_columns)
    )
