"""Conversion of NumPy, pandas, Arrow, xarray and tensor columns and tables to polars."""

import json
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from evenhand._data.values import normalize_spelling
from evenhand._utils.exceptions import InputError, format_list

# NumPy's unit for each pandas frequency alias, old and new. Both libraries count these periods from 1970.
_NUMPY_UNITS = {"Y": "Y", "A": "Y", "M": "M", "D": "D", "h": "h", "H": "h", "min": "m", "T": "m", "s": "s", "S": "s"}
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


def convert_extension_type(column: pl.Series) -> pl.Series:
    """Convert pandas periods and intervals to strings, and any other extension type to its storage type."""
    if not isinstance(column.dtype, pl.BaseExtension):
        return column
    extension_name, storage = column.dtype.ext_name(), column.ext.storage()
    if extension_name not in ("pandas.period", "pandas.interval"):
        return storage
    metadata = json.loads(column.dtype.ext_metadata() or "{}")
    if extension_name == "pandas.interval":
        closed = metadata.get("closed")
        opening = "[" if closed in ("left", "both") else "("
        closing = "]" if closed in ("right", "both") else ")"
        intervals = storage.struct.unnest().select(pl.format(opening + "{}, {}" + closing, "left", "right"))
        return intervals.to_series().alias(column.name)
    distinct = storage.drop_nulls().unique()
    names = [_format_pandas_period(ordinal, metadata.get("freq", "")) for ordinal in distinct]
    return storage.replace_strict(distinct, names, return_dtype=pl.String)


def _format_pandas_period(ordinal: Any, frequency: str) -> str:
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit == "Q":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit == "W" and anchor in _WEEKDAYS:
        last_day = np.datetime64("1969-12-28") + np.timedelta64(7 * ordinal + _WEEKDAYS.index(anchor), "D")
        return f"{last_day - np.timedelta64(6, 'D')}/{last_day}"
    if unit in _NUMPY_UNITS:
        return str(np.array(ordinal).astype(f"datetime64[{_NUMPY_UNITS[unit]}]"))
    return f"{frequency} {ordinal}"


_TEXT_SAMPLE_ROWS = 2_000
_PANDAS_MISSING_TYPES = ("NAType", "NaTType")


def convert_tensors(values: Any) -> Any:
    """Convert a tensor, or a list of them, to NumPy; bfloat16 becomes float32. Anything else is unchanged."""
    if isinstance(values, list | tuple) and values and (isinstance(values[0], list) or hasattr(values[0], "dtype")):
        return values if isinstance(values[0], np.generic) else [convert_tensors(part) for part in values]
    is_bfloat16 = str(getattr(values, "dtype", "")).endswith(("bfloat16", "bfloat16'>"))
    if hasattr(values, "detach"):
        return (values.float() if is_bfloat16 else values).numpy(force=True)
    return np.asarray(values).astype(np.float32) if is_bfloat16 else values


def to_polars(name: str, values: Any) -> pl.Series:
    """Convert a column of any cell type to a Series. A one-column table or an (n, 1) array is also accepted."""
    values = convert_tensors(values)
    if nw.dependencies.is_into_dataframe(values) and len(columns := extract_columns(name, values)) == 1:
        (values,) = columns.values()
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    if isinstance(values, pl.Series):
        return values
    if nw.dependencies.is_pandas_like_series(values) and values.dtype.kind not in "iufb":
        if len(values) and isinstance(convert_tensors(values.iloc[0]), list | np.ndarray):
            return pl.Series([np.asarray(convert_tensors(cell)).tolist() for cell in values], strict=False)
        try:
            codes, distinct = values.factorize()
        except TypeError:
            return pl.Series(values.tolist(), dtype=pl.Object)
        return _convert_array(name, np.append(np.asarray(distinct, dtype=object), [None])).gather(codes)
    if nw.dependencies.is_pyarrow_chunked_array(values) or hasattr(values, "__arrow_c_array__"):
        return pl.Series(values)
    if nw.dependencies.is_pandas_like_series(values) and values.hasnans:
        return _convert_array(name, values.to_numpy(dtype=object, na_value=None))
    return _convert_array(
        name, np.array(values, dtype=object) if isinstance(values, list | tuple) else np.array(values)
    )


def as_series(name: str, values: Any, location: str | None = None) -> pl.Series:
    """Convert a column to a Series of one scalar per row, with NaN as null. `location` names it in errors."""
    column = convert_extension_type(to_polars(name, values))
    if isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    if isinstance(column.dtype, pl.List) and (column.list.len() == 1).all():
        column = column.list.first()
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary):
        raise InputError(
            f"{location or name} holds values of type {column.dtype}. Expected a number or string per row."
        )
    if isinstance(column.dtype, pl.Duration):
        column = column.dt.to_string("polars")
    elif column.dtype.is_float():
        column = column.cast(pl.Float64 if column.dtype == pl.Float64 else pl.Float32)
        column = column.fill_nan(None) if column.is_nan().any() else column
    return column.alias(name)


def get_declared_categories(values: Any) -> list[str]:
    """Return the categories that a pandas, polars or Arrow column declares, including those with no rows."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pl.Enum) or str(dtype) == "category":
        declared = list(dtype.categories)  # type: ignore[union-attr]
    else:
        chunks = getattr(values, "chunks", None) or [values]
        declared = [value for chunk in chunks if hasattr(chunk, "dictionary") for value in chunk.dictionary.to_pylist()]
    return list(dict.fromkeys(filter(None, map(normalize_spelling, declared))))


def _convert_array(name: str, array: np.ndarray[Any, Any]) -> pl.Series:
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{name} has shape {array.shape}. Expected one value per row.")
    if array.dtype.kind == "M" and (unit := np.datetime_data(array.dtype)[0]) not in ("D", "ms", "us", "ns"):
        # polars does not support these units. Months and years become strings, to keep their resolution.
        if unit in ("Y", "M"):
            return pl.Series(np.datetime_as_string(array)).replace("NaT", None)
        array = array.astype("datetime64[D]" if unit == "W" else "datetime64[us]")
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="replace")
    if array.dtype.kind == "U" and len(array) > _TEXT_SAMPLE_ROWS:
        sampled_values = np.unique(array[:_TEXT_SAMPLE_ROWS])
        if len(sampled_values) < 20:
            # polars converts strings one at a time, which is slow, so a low-cardinality column is dictionary-encoded.
            codes = np.searchsorted(sampled_values, array).clip(max=len(sampled_values) - 1)
            unmatched = np.flatnonzero(sampled_values[codes] != array)
            unmatched_values = pl.Series(array[unmatched], dtype=pl.String)
            return pl.Series(sampled_values).gather(codes).scatter(unmatched, unmatched_values)
    if array.dtype.kind != "O":
        return pl.Series(array.astype(np.float32) if array.dtype == np.float16 else array)
    try:
        items = [
            None if type(item).__name__ in _PANDAS_MISSING_TYPES or item != item else item for item in array.tolist()
        ]
        item_types = set(map(type, items)) - {type(None)}
        # Mixed types and other objects, such as pandas intervals, are converted to strings.
        is_supported = all(
            issubclass(item_type, str | int | float | np.generic | list | tuple) for item_type in item_types
        )
        if len(item_types) > 1 or not is_supported or np.datetime64 in item_types:
            items = [normalize_spelling(item) for item in items]
        return pl.Series(items, strict=False)
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{name} cannot be read as a number or string per row: {error}") from error


def _get_xarray_columns(table: Any) -> dict[str, Any]:
    """Return a named DataArray, or a Dataset's variables and its one-dimensional non-index coordinates."""
    if not hasattr(table, "data_vars"):
        return {table.name: table} if table.name else {}
    coordinates = {
        name: values for name, values in table.coords.items() if values.ndim == 1 and name not in table.indexes
    }
    return {**table, **coordinates}


def extract_columns(name: str, table: Any) -> dict[str, Any]:
    """Return the columns of a pandas, polars, Arrow or xarray table, or of a dict, in their native types."""
    if hasattr(type(table), "reset_coords"):
        table = _get_xarray_columns(table) or table
    if isinstance(table, Mapping):
        return {str(column): values for column, values in table.items()}
    if isinstance(getattr(table, "name", None), str) and table.name and nw.dependencies.is_into_series(table):
        return {table.name: table}
    try:
        frame = nw.from_native(table, eager_only=True)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a pandas, polars or Arrow table with distinct column names, or a dict of columns "
            f'such as {{"sex": values}}; it is a {type(table).__name__}.'
        ) from error
    return {str(column): frame.get_column(column).to_native() for column in frame.columns}


def as_frame(name: str, table: Any) -> pl.DataFrame:
    """Convert a table or a dict of columns to a DataFrame, checking that the columns are aligned."""
    columns = extract_columns(name, table)
    check_indexes(columns)
    series = [as_series(column, values) for column, values in columns.items()]
    if len({len(column) for column in series}) > 1:
        lengths = {column.name: len(column) for column in series}
        raise InputError(f"the columns of {name} differ in length: {lengths}.")
    return pl.DataFrame(series)


def check_indexes(inputs: Mapping[str, Any]) -> None:
    """Raise InputError if pandas `inputs` of equal length have different indexes, as rows are matched by position."""
    indexes = [
        (name, values.index)
        for name, values in inputs.items()
        if nw.dependencies.is_pandas_like_series(values) or nw.dependencies.is_pandas_like_dataframe(values)
    ]
    for name, index in indexes[1:]:
        first_name, first_index = indexes[0]
        if len(index) == len(first_index) and not index.equals(first_index):
            position = int(np.argmax(np.asarray(index, dtype=object) != np.asarray(first_index, dtype=object)))
            excerpt = slice(max(position - 1, 0), position + 3)
            raise InputError(
                f"the pandas indexes of {first_name} ({format_list(first_index[excerpt])}) and {name} "
                f"({format_list(index[excerpt])}) differ from position {position}. Align them with .loc or .reindex, "
                "or pass .to_numpy() if the rows are already in the same order."
            )
