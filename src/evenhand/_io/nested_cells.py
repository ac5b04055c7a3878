"""Parse cells that hold records, or lists of scores stored natively or printed by Python, NumPy, torch, R or SQL."""

import ast
import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from evenhand._data.classes import ClassValue, normalize_class_key
from evenhand._data.values import as_numbers
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand._utils.text import escape_unprintable, get_natural_sort_key

# Numbers are decoded as their source text, so that a column may mix 1, 1.0 and "1".
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

# The path of keys from a cell to one of its fields.
KeyPath = tuple[str, ...]

# The reprs of missing values. Infinity is included because `DECODER` reads it as missing too.
_MISSING_REPRS = frozenset({"nan", "NaN", "NaT", "<NA>", "inf"})
# A string literal, or (group 1) a repr that is not valid syntax, such as <NA> or <Sex.F: 1>.
_STRING_OR_OPAQUE_REPR = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(<[^<>]*+>)""")


def serialize_cell(value: Any) -> str | None:
    """Serialize `value` as JSON, unless it is a string or None."""
    if isinstance(value, str | None):
        return value
    return json.dumps(value, skipkeys=True, default=_convert_to_json_type)


def _convert_to_json_type(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if str(value) in _MISSING_REPRS else str(value)


def serialize_records(values: Any) -> Any:
    """Serialize a column of dicts, or of lists of dicts or strings, as JSON. Return any other column unchanged."""
    is_object_series = nw.dependencies.is_pandas_like_series(values) and values.dtype == object
    if not (is_object_series or isinstance(values, list | tuple)):
        return values
    cells = list(values)
    containers = (cell for cell in cells if isinstance(cell, dict | list | tuple | np.ndarray) and np.iterable(cell))
    first_container = next((cell for cell in containers if len(cell)), None)
    if first_container is None:
        return values
    if not isinstance(first_container, dict):
        first_element = first_container[0]
        is_column_vector = isinstance(first_element, str) and all(np.size(cell) == 1 for cell in cells)
        if is_column_vector or not isinstance(first_element, dict | str):
            return values
    return pl.Series([serialize_cell(cell) if np.iterable(cell) else None for cell in cells], dtype=pl.String)


def parse_cell(text: str | None) -> Any:
    """Parse a list or a record from JSON or from its Python repr. Return any other text unchanged."""
    source = (text or "").strip()
    if not source.startswith(("[", "{")):
        return text
    if not source.startswith("{'"):
        with contextlib.suppress(ValueError, RecursionError):
            return DECODER.decode(source)
    if "<" in source:
        source = _STRING_OR_OPAQUE_REPR.sub(_replace_opaque_repr, source)
    try:
        return _convert_literal(ast.parse(source, mode="eval").body)
    except ValueError, SyntaxError, RecursionError, MemoryError:
        return text


def _replace_opaque_repr(match: re.Match[str]) -> str:
    if match[1] is None:
        return match[0]
    return "None" if match[1] in _MISSING_REPRS else repr(match[1])


def _convert_literal(node: ast.expr | None) -> Any:
    """Convert a repr's syntax tree to a value without running it. Unlike `ast.literal_eval`, accept nan and calls."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {str(_convert_literal(key)): _convert_literal(value) for key, value in pairs}
        case ast.List(elements) | ast.Tuple(elements):
            return [_convert_literal(element) for element in elements]
        case ast.Name(name) | ast.UnaryOp(operand=ast.Name(name)) if name in _MISSING_REPRS:
            return None
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        # A wrapped value, such as np.float64(0.5), Decimal('0.5') or array([1, 2], dtype=int8).
        case ast.Call(args=[ast.Constant() | ast.Name() | ast.UnaryOp() | ast.List() | ast.Dict() as argument]):
            return _convert_literal(argument)
        case ast.Attribute(attr="True_" | "False_" as name):
            return name == "True_"
        case ast.Call() | ast.Set() | ast.BinOp():
            return ast.unparse(node)
    raise ValueError("not a literal")


def list_field_paths(column: pl.Series) -> list[KeyPath]:
    """Return the key path of every field that occurs in `column`, at any depth."""
    if isinstance(column.dtype, pl.Struct):
        return [(child.name, *keys) for child in column.struct.unnest() for keys in [(), *list_field_paths(child)]]
    if column.dtype != pl.String:
        return []
    records = column.filter(column.str.contains(r"^\s*\{")).unique(maintain_order=True)
    return list(dict.fromkeys(keys for text in records for keys in _iterate_key_paths(parse_cell(text))))


def _iterate_key_paths(value: Any) -> Iterator[KeyPath]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield (key,)
            yield from ((key, *keys) for keys in _iterate_key_paths(child))


def extract_field(column: pl.Series, keys: KeyPath) -> pl.Series:
    """Extract the field at the path `keys` from every cell, with null where a cell has no such field.

    Raises:
        InputError: A cell starts as a record but cannot be parsed, so its fields are unknown.
    """
    if not keys:
        return column
    if isinstance(column.dtype, pl.Struct):
        return extract_field(column.struct.unnest()[keys[0]], keys[1:])
    values = []
    for row_number, text in enumerate(column, 1):
        value = parse_cell(text)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            raise InputError(
                f"column {quote_value(column.name)} has a malformed or truncated record in row {row_number:,}, so its "
                f"field {quote_value('.'.join(keys))} cannot be read. Write the records as JSON."
            )
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        values.append(serialize_cell(value))
    return pl.Series(values, dtype=pl.String)


def has_record_lists(column: pl.Series) -> bool:
    """Return whether the cells of `column` are lists of records."""
    if column.dtype == pl.String:
        return bool(column.head(100).str.contains(r"""^\s*\[[\s\[]*\{\s*["']""").any())
    element_dtype = column.dtype
    while isinstance(element_dtype, pl.List | pl.Array):
        element_dtype = element_dtype.inner  # type: ignore[assignment]
    return element_dtype != column.dtype and isinstance(element_dtype, pl.Struct)


def parse_class_scores(column: pl.Series, classes: Sequence[ClassValue] | None, location: str) -> FloatArray:
    """Parse lists of `label` and `score` records, in any order, into an array of shape (n_rows, n_classes)."""
    class_keys = [normalize_class_key(name) for name in classes or []]
    cells = map(parse_cell, column) if column.dtype == pl.String else column.to_list()
    rows = []
    for row_number, cell in enumerate(cells, 1):
        is_batch_of_one = isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], list)
        records = cell[0] if is_batch_of_one else cell
        if not (isinstance(records, list) and records and all(map(_is_score_record, records))):
            raise InputError(f'{location} has no list of records with a "label" and a "score" in row {row_number:,}.')
        scores = {normalize_class_key(record["label"]): record["score"] for record in records}
        if len(records) != len(class_keys) or set(scores) != set(class_keys) or len(records) == 1:
            names = sorted((str(record["label"]) for record in records), key=get_natural_sort_key)
            advice = (
                f"Name the classes: --classes {escape_unprintable(shlex.quote(','.join(names)))} (in Python, classes=)."
            )
            if class_keys or len(scores) < max(len(records), 2):
                advice = "Every row needs one score for each of --classes, as a pipeline gives with top_k=None."
            raise InputError(f"{location} has scores for {format_list(names)} in row {row_number:,}. {advice}")
        rows.append([serialize_cell(scores[key]) for key in class_keys])
    class_columns = (pl.Series(values, dtype=pl.String) for values in zip(*rows, strict=True))
    return np.column_stack([as_numbers(class_column, location) for class_column in class_columns])


def _is_score_record(value: Any) -> bool:
    return isinstance(value, dict) and "label" in value and "score" in value


_LIST_PREFIX = r"^\s*([A-Za-z_.]*\()?\s*[\[({]|^\s*(c|tensor)\("
# Keyword arguments such as dtype=float32, calls such as tensor( and np.float32(, and punctuation.
_LIST_SYNTAX = r"\w+=[^,)]*|[A-Za-z_][\w.]*\(|[\[\](){}\"',;]"
_ADVICE = "Each row must have one list of numbers."


def has_list_cells(column: pl.Series) -> bool:
    """Return whether `column` has a list dtype, or a printed list in its first 100 rows."""
    if column.dtype != pl.String:
        return isinstance(column.dtype, pl.List | pl.Array)
    return bool(column.head(100).str.contains(_LIST_PREFIX).any())


def split_printed_lists(column: pl.Series, location: str) -> pl.Series:
    """Split each printed list into its elements, as strings. Errors name `location`."""
    if column.str.contains(r"\]\s*,?\s*\[").any():
        raise InputError(f"{location} holds lists of lists. {_ADVICE}")
    return column.str.replace_all(_LIST_SYNTAX, " ").str.extract_all(r"\S+")


def parse_list_cells(column: pl.Series, location: str) -> FloatArray:
    """Parse equal-length lists into an array of shape (n_rows, list_length). Errors name `location`."""
    if column.dtype == pl.String:
        column = split_printed_lists(column, location)
    elif isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    lengths = column.list.len().fill_null(0)
    invalid_rows = ((lengths != lengths.max()) | (lengths == 0)).arg_true()
    if len(invalid_rows):
        row_index = invalid_rows[0]
        raise InputError(
            f"{location} has a list of {lengths[row_index]} in row {row_index + 1:,}, and of {lengths.max()!s} in "
            "another. Every row needs one score for each class."
        )
    elements = [column.list.get(index) for index in range(lengths[0])]
    if elements[0].dtype.is_nested():
        raise InputError(f"{location} holds values of type {column.dtype}. {_ADVICE}")
    return np.column_stack([as_numbers(element, location, _ADVICE) for element in elements])
