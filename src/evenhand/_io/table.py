"""`InputTable`: a table from a file or from memory, with case-insensitive lookup of columns by name or glob."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import narwhals as nw
import polars as pl

from evenhand._data.columns import as_series, check_indexes, extract_columns, get_declared_categories, to_polars
from evenhand._data.values import as_keys, as_text, normalize_key
from evenhand._io.nested_cells import KeyPath, extract_field, list_field_paths, serialize_records
from evenhand._utils.exceptions import InputError, format_list, quote_value, suggest_names
from evenhand._utils.text import enumerate_splits, get_natural_sort_key

# The name given to an unnamed first column, and its aliases.
INDEX = "index"
_INDEX_ALIASES = {None, "unnamed: 0"}
_NORMAL_FORMS = [
    (r"(?i)^true$", "1"),
    (r"(?i)^false$", "0"),
    # Leading zeros, and trailing zeros of a fraction.
    (r"^(-?)0*([0-9]+)(?:(\.[0-9]*[1-9])0*)?$", "${1}${2}${3}"),
    # The ISO 8601 separator, zero fractions of a second, and midnight.
    (r"^([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9:]{8})(?:\.0+|(\.[0-9]*[1-9])0*)?$", "${1} ${2}${3}"),
    (r"^([0-9]{4}-[0-9]{2}-[0-9]{2}) 00:00:00$", "${1}"),
]


@dataclass(frozen=True)
class ColumnSelection:
    """The columns of a table that are read."""

    # The column names and globs that the user gave.
    patterns: tuple[str, ...] = ()
    # The keys of further columns. None selects every column.
    extra_keys: frozenset[str | None] | None = None
    # The entries of `patterns` for the model's outputs, and for columns whose spelling matters, such as groups.
    numeric_patterns: tuple[str, ...] = ()
    text_patterns: tuple[str, ...] = ()

    def is_numeric(self, name: str) -> bool:
        """Return whether the column is used only as numbers, so that their spelling does not matter."""
        return any(may_reference(pattern, name) for pattern in self.numeric_patterns) and not any(
            may_reference(pattern, name) for pattern in self.text_patterns
        )

    def includes(self, name: str) -> bool:
        if self.extra_keys is None or normalize_key(name) in self.extra_keys:
            return True
        if normalize_key(name) in (INDEX, *_INDEX_ALIASES) and (
            INDEX in self.extra_keys or is_index_requested(self.patterns)
        ):
            return True
        return any(may_reference(pattern, name) for pattern in self.patterns)


@dataclass(frozen=True)
class InputTable:
    """A table and its path. `names` may have duplicates, so the columns of `frame` are named by their index."""

    path: Path
    names: list[str]
    frame: pl.DataFrame
    # The table that these rows were taken from, or the first rows of their file. It defines the nested fields, which
    # may all be missing from these rows.
    origin: InputTable | None = None

    @classmethod
    def from_frame(cls, path: Path, names: Sequence[str | None], frame: pl.DataFrame) -> InputTable:
        normalized_names = [(name or "").strip() for name in names]
        if (
            normalized_names
            and normalize_key(normalized_names[0]) in _INDEX_ALIASES
            and INDEX not in map(normalize_key, normalized_names)
        ):
            normalized_names[0] = INDEX
        return cls(
            path,
            normalized_names,
            frame.rename(dict(zip(frame.columns, map(str, range(len(normalized_names))), strict=True))),
        )

    @classmethod
    def from_data(cls, name: str, data: Any, selection: ColumnSelection | None = None) -> InputTable:
        """Wrap a pandas, polars or Arrow table, or a dict of columns. A pandas index is a column too."""
        selection = selection or ColumnSelection()
        if isinstance(data, pl.DataFrame):
            frame = data
        else:
            columns = extract_columns(name, data)
            check_indexes(columns)
            if nw.dependencies.is_pandas_like_dataframe(data):
                default_name = INDEX if data.index.nlevels == 1 and is_index_requested(selection.patterns) else None
                for level, level_name in enumerate(data.index.names):
                    if (level_name := default_name if level_name is None else level_name) is not None:
                        columns.setdefault(str(level_name), data.index.get_level_values(level).to_series())
                placeholder = pl.repeat(None, len(data), eager=True)
                columns |= {column: placeholder for column in columns if not selection.includes(column)}
            series = [_convert_column(column, values) for column, values in columns.items()]
            if len({len(column) for column in series}) > 1:
                lengths = {column.name: len(column) for column in series}
                raise InputError(f"the columns of {name} differ in length: {lengths}.")
            frame = pl.DataFrame(series)
        if frame.is_empty():
            raise InputError(f"{name} has no rows.")
        return cls.from_frame(Path(name), frame.columns, frame)

    def __len__(self) -> int:
        return self.frame.height

    def take(self, rows: pl.Series) -> InputTable:
        return replace(self, frame=self.frame[rows], origin=self if self.origin is None else self.origin)

    @cached_property
    def fields(self) -> dict[str, tuple[str, KeyPath]]:
        """The column and key path of each nested field, by its dotted name, such as `doc.gender`."""
        fields = {
            ".".join([name, *keys]): (name, keys)
            for name, column in zip(self.names, self.frame, strict=True)
            for keys in list_field_paths(column)
        }
        return fields if self.origin is None else self.origin.fields | fields

    def _list_candidate_fields(self, text: str) -> list[str]:
        """List the nested fields only if `text` starts with a column name and a dot, since parsing them is slow."""
        has_column_prefix = any(
            matches_pattern(name, prefix) for prefix, _ in enumerate_splits(text, ".") for name in self.names
        )
        return list(self.fields) if has_column_prefix else []

    def find_name(self, name: str) -> str | None:
        """Return the column or field that `name` refers to, or None. An exact match precedes a case-insensitive one."""
        if name and name in self.names:
            return name
        name_key = INDEX if normalize_key(name) in _INDEX_ALIASES else normalize_key(name)
        matches = list(dict.fromkeys(candidate for candidate in self.names if normalize_key(candidate) == name_key))
        if not matches and (fields := self._list_candidate_fields(name)):
            matches = (
                [name]
                if name in fields
                else [candidate for candidate in fields if normalize_key(candidate) == name_key]
            )
        if len(matches) > 1:
            raise InputError(
                f"{quote_value(name)} could be {format_list(matches)} in {self.path}. Specify its exact case."
            )
        if not matches and (short_name := self.strip_file_prefix(name)) != name:
            return self.find_name(short_name)
        return matches[0] if matches else None

    def strip_file_prefix(self, name: str) -> str:
        """Shorten `file.csv:column` to `column`, if that is this table's file."""
        for file, column in enumerate_splits(name, ":"):
            parts = Path(file).parts
            if parts and (self.path.absolute().parts[-len(parts) :] == parts or Path(file) == self.path):
                return column
        return name

    def resolve_patterns(self, patterns: Sequence[str]) -> list[str]:
        """Resolve each pattern to the column of that name, or else to the glob's matches in natural order."""
        resolved_names = []
        for pattern in patterns:
            if (exact_name := self.find_name(pattern)) is not None:
                resolved_names.append(exact_name)
                continue
            glob = self.strip_file_prefix(pattern)
            names = [name for name in self.names if name and matches_pattern(name, glob)]
            names = names or [name for name in self._list_candidate_fields(glob) if matches_pattern(name, glob)]
            if not names:
                hint = suggest_names(pattern, [*self.names, *self.fields])
                raise InputError(f"no column of {self.path} matches {quote_value(pattern)}. {hint}")
            resolved_names += sorted(names, key=get_natural_sort_key)
        return list(dict.fromkeys(resolved_names))

    def format_location(self, name: str) -> str:
        return f"column {quote_value(name)} of {self.path}"

    def get_raw_column(self, name: str) -> pl.Series:
        """Return a column or field with its stored dtype, which may be nested. Duplicate columns must be equal."""
        if name not in self.names:
            column, keys = self.fields[name]
            return extract_field(self.get_raw_column(column), keys).alias(name)
        first, *copies = (
            self.frame.to_series(index) for index, column_name in enumerate(self.names) if column_name == name
        )
        for copy in copies:
            if (row := find_first_difference(first, copy)) is not None:
                raise InputError(
                    f"{self.path} has {len(copies) + 1} columns named {quote_value(name)}, which differ in row "
                    f"{row + 1:,}. Rename one of them."
                )
        return first.alias(name)

    def get_column(self, name: str) -> pl.Series:
        """Return a column or field, after checking that it holds one scalar per row."""
        column = self.get_raw_column(name)
        if isinstance(column.dtype, pl.Struct) and (fields := [f"{name}.{field}" for field in column.struct.fields]):
            raise InputError(
                f"{self.format_location(name)} holds values of type Struct. Name a field: {format_list(fields)}."
            )
        return as_series(name, column, self.format_location(name))


def _convert_column(name: str, values: Any) -> pl.Series:
    """Convert `values` to a polars Series, keeping any declared categories as an Enum."""
    column = to_polars(name, serialize_records(values)).alias(name)
    if (categories := get_declared_categories(values)) and column.dtype in (pl.String, pl.Categorical):
        return as_text(column).cast(pl.Enum(list(dict.fromkeys([*categories, *as_text(column).drop_nulls().unique()]))))
    return column


def matches_pattern(name: str, pattern: str) -> bool:
    return normalize_key(name) == normalize_key(pattern) or fnmatch.fnmatchcase(
        normalize_key(name) or "", normalize_key(pattern) or ""
    )


def list_candidate_names(text: str) -> list[str]:
    """List the column names that an option value may contain: itself, FILE:COL, CLASS=COL, or COL,COL."""
    return [text, *(column for delimiter in ":=" for _, column in enumerate_splits(text, delimiter)), *text.split(",")]


@lru_cache(maxsize=2**16)
def may_reference(text: str, column: str) -> bool:
    """Return whether the option value `text` could name `column` or one of its fields."""
    candidates = [candidate for part in {text, *text.split(",")} for candidate in list_candidate_names(part)]
    return any(
        matches_pattern(column, prefix)
        for candidate in candidates
        for prefix, _ in [(candidate, ""), *enumerate_splits(candidate, ".")]
    )


def is_index_requested(patterns: Sequence[str]) -> bool:
    return any(
        normalize_key(candidate) in (INDEX, *_INDEX_ALIASES)
        for pattern in patterns
        for candidate in list_candidate_names(pattern)
    )


def classify_values(column: pl.Series) -> str | None:
    """Name the representation that a file gives a column's values. It is None if the column is empty."""
    if column.null_count() == len(column):
        return None
    if column.dtype.is_numeric():
        return "number"
    if column.dtype.is_temporal():
        return str(column.dtype)
    is_boolean = not column.dtype.is_nested() and as_keys(column.unique()).is_in(["true", "false"]).any()
    return "boolean" if is_boolean else "text"


def normalize_values(column: pl.Series) -> pl.Series:
    """Spell booleans, numbers and datetimes in one way, whichever file format stored them."""
    text = as_text(column)
    for pattern, replacement in _NORMAL_FORMS:
        text = text.str.replace(pattern, replacement)
    return text


def find_first_difference(left: pl.Series, right: pl.Series) -> int | None:
    """Return the index of the first row in which the columns differ after normalization, or None."""
    if left.dtype == right.dtype and left.equals(right):
        return None
    rows = as_keys(left).ne_missing(as_keys(right)).arg_true()
    return int(rows[0]) if len(rows) else None
