"""Reads JSON Lines with polars, if that gives the same table as Python's decoder, which takes ten times as long.

polars ignores keys outside its schema, keeps the first value of a repeated key, and respells numbers (1.10 as 1.1). A
regular expression therefore first checks that every line has the first line's keys, and values that polars preserves.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from evenhand._io.table import InputTable
from evenhand._io.text import ColumnFilter, build_table, find_used_columns

# Compiling the regular expression takes longer than Python's decoder does for less data.
_MIN_BYTES = 500_000
_MAX_NESTING_DEPTH = 4
_FIRST_LINE = re.compile(rb"\s*(\{[^\n]*)\n\s*\{")

# These patterns only delimit values. polars validates their syntax.
_STRING = r'"(?:[^"\\]|\\.)*"'
_NUMBER = r"[-+.0-9eE]+|null"
_NUMBER_LIST = r'\[[^"\[\]{}]*\]|null'
# polars reads an unpaired surrogate as NUL.
_UNICODE_ESCAPE = r"u(?:[^dD]|[dD][0-7]|[dD][89abAB]..\\u[dD][c-fC-F])"
# A float64 preserves 15 digits. Values match with or without a trailing ".0".
_PRESERVED_NUMBER = r"-?[0-9]+|-?[0-9]{1,15}\.0|-?[0-9]{1,7}\.[0-9]{0,7}[1-9]"
_PRESERVED_SCALAR = rf'"(?:[^"\\]|\\[^u]|\\{_UNICODE_ESCAPE})*"|{_PRESERVED_NUMBER}|true|false|null'


def _build_container_pattern(depth: int) -> str:
    nested = f"|{_build_container_pattern(depth - 1)}" if depth > 1 else ""
    return rf'[\[{{](?:[^"\[\]{{}}]|{_STRING}{nested})*[\]}}]'


_ANY_VALUE = rf"{_STRING}|[-+.0-9a-zE]+|{_build_container_pattern(_MAX_NESTING_DEPTH)}"


def parse_uniform_lines(
    path: Path,
    data: bytes,
    known_names: Sequence[str],
    keep_column: ColumnFilter | None,
    is_numeric: ColumnFilter | None,
) -> InputTable | None:
    """Parse lines that all have the same keys in the same order, or return None. See `parse_json_table`."""
    if len(data) < _MIN_BYTES or not (first_line := _FIRST_LINE.match(data)):
        return None
    try:
        first_record = json.loads(first_line[1])
    except ValueError:
        return None
    names = list(first_record)
    used_indices = find_used_columns(path, names, keep_column)
    if not used_indices or (known_names and names != list(known_names)):
        return None

    value_patterns = dict.fromkeys(names, _ANY_VALUE) | {names[index]: _PRESERVED_SCALAR for index in used_indices}
    schema: dict[str, type[pl.DataType]] = {names[index]: pl.String for index in used_indices}
    for index in find_used_columns(path, names, is_numeric) if is_numeric else ():
        name = names[index]
        if isinstance(first_record[name], list):
            value_patterns[name] = _NUMBER_LIST
        elif not isinstance(first_record[name], str | bool):
            value_patterns[name], schema[name] = _NUMBER, pl.Float64
    members = ",".join(f" *{_build_key_pattern(name)} *: *(?:{value}) *" for name, value in value_patterns.items())
    lines = pl.scan_csv(data, has_header=False, separator="\0", quote_char=None, schema={"line": pl.String})
    is_uniform = pl.first().str.contains(rf"^ *(?:\{{{members}\}} *)?$").all()
    try:
        if not lines.select(is_uniform).collect(engine="streaming").item():
            return None
        frame = pl.read_ndjson(data, schema=schema)
    except pl.exceptions.ComputeError:
        return None
    return build_table(path, names, frame.height, lambda index: frame.get_column(names[index]), keep_column)


def _build_key_pattern(name: str) -> str:
    """Match `name` as a JSON string, with or without escapes for its non-ASCII characters."""
    spellings = dict.fromkeys([json.dumps(name), json.dumps(name, ensure_ascii=False)])
    return f"(?:{'|'.join(map(pl.escape_regex, spellings))})"
