"""`TableSource`: a file, a directory or a table in memory, with the columns to read from it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import narwhals as nw

from evenhand._io.formats import ARRAY_SUFFIXES, WORKBOOK_SUFFIXES, get_suffix, read_table
from evenhand._io.numpy import read_array_table
from evenhand._io.table import ColumnSelection, InputTable
from evenhand._utils.exceptions import InputError, format_list


@dataclass(frozen=True)
class TableSource:
    # For a table in memory, its name in messages.
    path: Path
    data: Any = field(default=None, compare=False)
    selection: ColumnSelection = field(default_factory=ColumnSelection)
    sheet: str | None = None

    @property
    def is_file(self) -> bool:
        return self.data is None

    @property
    def is_workbook(self) -> bool:
        return self.is_file and get_suffix(self.path) in WORKBOOK_SUFFIXES

    @property
    def modified_time(self) -> int:
        return self.path.stat().st_mtime_ns if self.path.exists() else 0

    def read(self) -> InputTable:
        patterns = self.selection.patterns
        if not self.is_file:
            return InputTable.from_data(str(self.path), self.data, self.selection)
        if get_suffix(self.path) not in ARRAY_SUFFIXES:
            return read_table(
                self.path,
                patterns,
                sheet=self.sheet,
                keep_column=self.selection.includes,
                is_numeric=self.selection.is_numeric,
            )
        if (table := read_array_table(self.path, patterns)) is None:
            raise InputError(f"{self.path} has none of the arrays {format_list(patterns)}.")
        return table


def parse_sources(value: Any, name: str) -> list[TableSource]:
    """Accept a path, a table in memory, a list of either, or None. `name` identifies a table in messages."""
    is_list = isinstance(value, Iterable) and not (isinstance(value, str) or _is_table(value))
    sources = []
    for number, item in enumerate(value if is_list else [] if value is None else [value], 1):
        if isinstance(item, str | os.PathLike):
            sources.append(TableSource(Path(item)))
        elif _is_table(item):
            sources.append(TableSource(Path(f"{name} {number}" if is_list else name), item))
        else:
            raise InputError(
                f"expected a path or a table, not a {type(item).__name__}. For arrays in memory use Predictions(...)."
            )
    return sources


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or nw.dependencies.is_into_dataframe(value)
