"""Convert stored rows to polars data frames, with the schema of the rows' TypedDict."""

from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import polars as pl

_DTYPES: dict[type, pl.DataType] = {str: pl.String(), float: pl.Float64(), int: pl.Int64(), bool: pl.Boolean()}


def _get_dtype(annotation: Any) -> pl.DataType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return _get_dtype(next(argument for argument in arguments if argument is not NoneType))
    if origin is list:
        return pl.List(_get_dtype(arguments[0]))
    if is_typeddict(annotation):
        return pl.Struct({name: _get_dtype(field_type) for name, field_type in get_type_hints(annotation).items()})
    return _DTYPES[type(arguments[0]) if origin is Literal else annotation]


def build_frame(rows: Sequence[Mapping[str, Any]], row_type: type) -> pl.DataFrame:
    """Build a data frame with one column for each key of `row_type`. Missing keys become nulls."""
    columns = get_type_hints(row_type).items()
    return pl.DataFrame(
        [pl.Series(name, [row.get(name) for row in rows], _get_dtype(field_type)) for name, field_type in columns]
    )


def _format_cell(cell: Any) -> str:
    if isinstance(cell, dict):
        return f"{cell['column']} = {_format_cell(cell['value'])}"
    if isinstance(cell, list):
        return " × ".join(map(_format_cell, cell))
    return "(unknown)" if cell is None else str(cell)


def flatten_list_columns(table: pl.DataFrame) -> pl.DataFrame:
    """Replace each list column with a string column of comma-separated items."""
    list_columns = [column for column in table.get_columns() if isinstance(column.dtype, pl.List)]
    return table.with_columns(map(_join_list_column, list_columns))


def _join_list_column(column: pl.Series) -> pl.Series:
    # A null number is left blank, whereas a null group value is the unknown group.
    null_item = "" if column.dtype == pl.List(pl.Float64) else None

    def join_items(items: list[Any]) -> str:
        return ", ".join(_format_cell(null_item if item is None else item) for item in items)

    cells = [None if items is None else join_items(items) for items in column.to_list()]
    return pl.Series(column.name, cells, pl.String)
