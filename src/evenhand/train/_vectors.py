"""Feature columns whose cells are vectors, such as the embeddings of a frozen encoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from evenhand._data.columns import check_indexes, convert_tensors, extract_columns
from evenhand._io.nested_cells import split_printed_lists
from evenhand._io.table import InputTable
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError, quote_value

_SAMPLE_ROW_COUNT = 100
_PRINTED_NUMBER = r"""([\w.]+\(|")?-?[0-9.][0-9.eE+-]*[)"]?"""
# At least three numbers are required, because a pair such as "[18, 25]" is usually a category.
_PRINTED_VECTOR = rf"^\s*([\w.]+\()?[\[{{]+\s*({_PRINTED_NUMBER}[,\s]+){{2}}{_PRINTED_NUMBER}"
# A cell that is a batch of one row, as an encoder returns it.
_PRINTED_BATCH = r"^([^\[]*)\[(\[[^\[\]]*\])\]"


def create_table(name: str, data: Any) -> InputTable:
    """Wrap an in-memory table. A column may also be a matrix, or have lists, arrays or tensors as its cells."""
    if not (isinstance(data, Mapping) or nw.dependencies.is_pandas_like_dataframe(data)):
        return InputTable.from_data(name, data)
    columns = extract_columns(name, data)
    check_indexes(columns)
    scalar_data = dict(data) if isinstance(data, Mapping) else data.copy(deep=False)
    vector_columns = []
    for index, (key, values) in enumerate(zip(data, columns.values(), strict=True)):
        if (column := _convert_vector_column(values)) is not None:
            scalar_data[key] = np.zeros(len(column))
            vector_columns.append(column.alias(str(index)))
    table = InputTable.from_data(name, scalar_data)
    return replace(table, frame=table.frame.with_columns(vector_columns))


def _convert_cell(cell: Any) -> np.ndarray | None:
    """Return a cell of shape (dimension,) or (1, dimension) as a numeric vector, and any other cell as None."""
    try:
        array = np.asarray(convert_tensors(cell))
        array = array.astype(float) if array.dtype.hasobject else array
    except TypeError, ValueError:
        return None
    array = array[0] if array.ndim == 2 and len(array) == 1 else array
    return array if array.ndim == 1 and array.dtype.kind in "fiub" else None


def _convert_vector_column(values: Any) -> pl.Series | None:
    """Convert a column of vectors without creating a Python object per number. Return None for any other column."""
    if nw.dependencies.is_pandas_like_series(values):
        values = values.to_numpy() if values.dtype.kind == "O" else ()
    elif hasattr(values, "detach"):
        values = convert_tensors(values)
    if not isinstance(values, list | tuple | np.ndarray) or not np.iterable(values):
        return None
    first_cell = next((cell for cell in values[:_SAMPLE_ROW_COUNT] if isinstance(cell, str) or np.iterable(cell)), None)
    if (first_vector := _convert_cell(first_cell)) is None or len(first_vector) == 1:
        return None
    cells = list(map(_convert_cell, values))
    if all(cell is not None and cell.shape == first_vector.shape for cell in cells):
        return pl.Series(np.array(cells))
    return pl.Series([None if cell is None else cell.astype(float).tolist() for cell in cells], dtype=pl.List(float))


def has_vector_cells(column: pl.Series) -> bool:
    """Return whether `column` has lists of several values, or mostly printed lists of numbers."""
    if isinstance(column.dtype, pl.Array):
        return column.dtype.shape != (1,)
    if isinstance(column.dtype, pl.List):
        return column.dtype.inner.is_nested() or bool((column.list.len() > 1).any())
    if column.dtype != pl.String:
        return False
    sample = column.filter(column != "").head(_SAMPLE_ROW_COUNT)
    return sample.str.contains(_PRINTED_VECTOR).sum() > len(sample) / 2


def parse_vectors(column: pl.Series, row_indices: IntArray, dimension: int | None = None) -> FloatArray:
    """Return the vectors of the rows, with shape (row, dimension). By default `dimension` is the most common length.

    Raises:
        InputError: A vector is missing, has another length, or has an element that is not a finite number.
    """
    location = f"feature {quote_value(column.name)}"
    cells = column.gather(row_indices)
    if cells.dtype == pl.String:
        cells = split_printed_lists(cells.str.replace(_PRINTED_BATCH, "${1}${2}"), location)
    while isinstance(cells.dtype, pl.List | pl.Array):
        cells = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
        element_dtype = cells.head(0).explode().dtype
        if not element_dtype.is_nested() or (cells.list.len() > 1).any():
            break
        cells = cells.list.first()
    if not isinstance(cells.dtype, pl.List) or cells.dtype.inner.is_nested():
        raise InputError(
            f"{location} holds values of type {column.dtype}. Expected one list of numbers per row; pool a matrix of "
            "token embeddings first."
        )
    lengths = cells.list.len().fill_null(0).to_numpy()
    if not lengths.all():
        raise InputError(
            f"{location} has no vector of numbers in row {row_indices[lengths.argmin()] + 1:,}. Fill or remove the row."
        )
    dimension = dimension or int(np.bincount(lengths).argmax())
    if len(invalid := np.flatnonzero(lengths != dimension)):
        raise InputError(
            f"{location} has a vector of length {lengths[invalid[0]]:,} in row {row_indices[invalid[0]] + 1:,}. "
            f"Expected length {dimension:,}: every row must come from the same encoder."
        )
    elements = cells.explode()
    elements = elements if elements.dtype == pl.Float32 else elements.cast(pl.Float64, strict=False)
    vectors = elements.to_numpy().reshape(len(cells), dimension)
    if len(invalid := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
        hint = ' Printed arrays can be truncated with "..."; use Parquet.' if column.dtype == pl.String else ""
        raise InputError(
            f"{location} has an element that is not a finite number in row {row_indices[invalid[0]] + 1:,}. "
            f"Correct or remove the row.{hint}"
        )
    return vectors
