"""Reads JSON Lines, a JSON array of records, and the object of columns that pandas writes by default."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from evenhand._data.values import normalize_key
from evenhand._io.json_lines import parse_uniform_lines
from evenhand._io.nested_cells import DECODER, serialize_cell
from evenhand._io.table import InputTable
from evenhand._io.text import ColumnFilter, build_table
from evenhand._utils.exceptions import InputError, quote_value

# Every key becomes a column, so keys that vary between records make the table's size quadratic in the file's.
_MAX_EXTRA_KEYS = 1_000
_NON_WHITESPACE = re.compile(r"[^ \t\n\r]")


def parse_json_table(
    path: Path,
    data: bytes,
    known_names: Sequence[str] = (),
    keep_column: ColumnFilter | None = None,
    is_numeric: ColumnFilter | None = None,
) -> InputTable:
    """Parse JSON text as a table.

    Args:
        path: The file to name in error messages.
        data: A whole file, or whole lines of JSON Lines, in UTF-8.
        known_names: Columns to include even if no record has them. If there are any, `data` is JSON Lines.
        keep_column: Selects the columns to build; see `build_table`.
        is_numeric: Selects the columns that may be parsed as Float64. Any other has dtype String.
    """
    if (table := parse_uniform_lines(path, data, known_names, keep_column, is_numeric)) is not None:
        return table
    records = _decode_values(path, data.decode())
    if not known_names and len(records) == 1:
        records = _extract_records(path, records[0])
    for row_number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f"row {row_number:,} of {path} is not a JSON object. Each row must be one object.")
    names = list(dict.fromkeys([*known_names, *(name for record in records for name in record)]))
    max_record_width = max(map(len, [known_names, *records]))
    if len(names) > max_record_width + _MAX_EXTRA_KEYS:
        raise InputError(
            f"{path} has {len(names):,} distinct keys, such as {quote_value(names[-1])}, but at most "
            f"{max_record_width:,} in one record. The limit is {_MAX_EXTRA_KEYS:,} more than the largest record has. "
            "Use the same keys in every record, and store identifiers as values."
        )

    for name, variant in _find_key_variants(names, [dict.fromkeys(known_names), *records]):
        names.remove(variant)
        for record in records:
            if variant in record:
                record[name] = record.pop(variant)

    def read_column(index: int) -> pl.Series:
        name = names[index]
        return pl.Series([serialize_cell(record.get(name)) for record in records], dtype=pl.String)

    return build_table(path, names, len(records), read_column, keep_column)


def _find_key_variants(names: Sequence[str], records: Sequence[dict[str, Any]]) -> list[tuple[str, str]]:
    """Return (first spelling, variant) for keys such as "sex" and "Sex", unless some record has two such spellings."""
    spellings_by_key = defaultdict(list)
    for name in names:
        spellings_by_key[normalize_key(name)].append(name)
    return [
        (first, variant)
        for first, *variants in spellings_by_key.values()
        if variants and all(len(record.keys() & {first, *variants}) < 2 for record in records)
        for variant in variants
    ]


def _decode_values(path: Path, text: str) -> list[Any]:
    """Decode a sequence of whitespace-separated JSON values."""
    values, offset = [], 0
    try:
        while value_start := _NON_WHITESPACE.search(text, offset):
            value, offset = DECODER.raw_decode(text, value_start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno:,} of {path} is not JSON ({error.msg}). Expected one object per line, or an array."
        ) from error
    return values


def _extract_records(path: Path, document: Any) -> list[Any]:
    """Return the records of a file's only JSON value: an array of records, an object of columns, or one record."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not all(isinstance(column, list | dict) for column in document.values()):
        return [document]
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in document.items()}
    if len({frozenset(cells) for cells in columns.values()}) != 1:
        raise InputError(
            f'{path} has neither records nor equal columns of one table. In pandas, save it with orient="records".'
        )
    row_keys = next(iter(columns.values()))
    return [{name: cells[row_key] for name, cells in columns.items()} for row_key in row_keys]
