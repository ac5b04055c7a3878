"""Conversion of xarray inputs to plain arrays and columns, using their dimension names."""

import sys
from collections.abc import Mapping
from typing import Any

import narwhals as nw

from evenhand._data.columns import as_series, check_indexes, extract_columns
from evenhand._data.scores import AXES, EXTRA_AXES, parse_dims
from evenhand._utils.exceptions import InputError, format_list, quote_value

_ROLE_BY_AXIS_NAME = {
    name: role for role in AXES + EXTRA_AXES for name in (role, f"{role}es" if role == "class" else f"{role}s")
}
_COLUMN_ARGUMENTS = ("labels", "groups", "ids", "clusters", "pairs", "weights", "decisions")


def _is_named_array(values: Any) -> bool:
    """Return whether `values` is a DataArray with a dimension name other than xarray's default dim_0, dim_1, etc."""
    xarray = sys.modules.get("xarray")
    if xarray is None or not isinstance(values, xarray.DataArray):
        return False
    return any(axis != f"dim_{index}" for index, axis in enumerate(values.dims))


def _is_dataset(values: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(values, xarray.Dataset)


def has_named_axes(arguments: Mapping[str, Any]) -> bool:
    """Return whether any argument is an xarray Dataset, or a DataArray with named dimensions."""
    return any(_is_named_array(values) or _is_dataset(values) for values in arguments.values())


def convert_xarray_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the xarray arguments of `Predictions`, and set `dims` and `classes` from their dimensions."""
    resolved = dict(arguments)
    for name, values in arguments.items():
        if _is_dataset(values) and name not in _COLUMN_ARGUMENTS:
            raise InputError(f"{name} is a Dataset. Select one of its variables: {format_list(list(values))}.")
        if _is_dataset(values) or (name == "groups" and values is not None):
            resolved[name] = extract_columns(name, values)

    inputs = {name: values for name, values in resolved.items() if not isinstance(values, Mapping)}
    for name in _COLUMN_ARGUMENTS:
        if isinstance(resolved[name], Mapping):
            inputs |= {f"{name}[{column!r}]": values for column, values in resolved[name].items()}
    arrays = {name: values for name, values in inputs.items() if _is_named_array(values)}
    row_axes = {
        array.dims[0] for name, array in arrays.items() if array.ndim == 1 and name.startswith(_COLUMN_ARGUMENTS)
    }
    primary = "decisions" if resolved["scores"] is None else "scores"
    roles = _infer_axis_roles(primary, arrays[primary], resolved["dims"], row_axes) if primary in arrays else {}
    axis_by_role = {role: axis for axis, role in roles.items()}
    for axis in dict.fromkeys(axis for array in arrays.values() for axis in array.dims):
        _check_coordinates(axis, inputs, is_row_axis=axis in row_axes or axis == axis_by_role.get("row"))

    if primary == "scores" and roles:
        resolved["dims"], indexes = list(roles.values()), arrays[primary].indexes
        if resolved["classes"] is None and axis_by_role.get("class") in indexes:
            resolved["classes"] = indexes[axis_by_role["class"]].tolist()
        if axis_by_role.get("output") in indexes and resolved["labels"] is not None:
            resolved["labels"] = _align_labels_to_outputs(resolved["labels"], indexes[axis_by_role["output"]])
    rows_first = [axis_by_role.get("row"), ...] if axis_by_role else [*row_axes, ...]

    def convert_argument(name: str, values: Any) -> Any:
        if isinstance(values, Mapping) and name in _COLUMN_ARGUMENTS:
            columns = {column: convert_argument(name, cells) for column, cells in values.items()}
            is_single_column = len(columns) == 1 and name != "groups" and "output" not in (resolved["dims"] or ())
            return next(iter(columns.values())) if is_single_column else columns
        if not _is_named_array(values):
            return values
        if name in _COLUMN_ARGUMENTS and values.ndim == 1:
            return as_series(values.name if isinstance(values.name, str) else name, values.to_numpy())
        if name in _COLUMN_ARGUMENTS:
            # Labels are (row, output), and decisions are (member, row).
            order = rows_first[::-1] if name == "decisions" else rows_first
            values = values.transpose(*order, missing_dims="ignore")
        else:
            score_axes = list(roles) or parse_dims(resolved["dims"] or ("member", "row"), AXES + EXTRA_AXES)
            values = values.transpose(*score_axes) if set(score_axes) == set(values.dims) else values
        return values.to_numpy()

    return {name: convert_argument(name, values) for name, values in resolved.items()}


def _infer_axis_roles(name: str, array: Any, dims: Any, row_axes: set[Any]) -> dict[Any, str]:
    """Map each dimension of `array` to its role, such as member or row. An empty result means positional order.

    The row axis is the one named row, or one of `row_axes` (those of the column arguments), or the only unnamed one.
    """
    roles = {
        axis: _ROLE_BY_AXIS_NAME.get(str(axis).lower()) or ("row" if axis in row_axes else "") for axis in array.dims
    }
    if dims is not None and name == "scores":
        declared = parse_dims(dims, AXES + EXTRA_AXES)
        if len(declared) != array.ndim:
            raise InputError(f"dims names {len(declared)} axes, but scores has {format_list(array.dims)}.")
        for (axis, role), declared_role in zip(roles.items(), declared, strict=True):
            if role != declared_role and role in declared:
                raise InputError(
                    f"dims declares the axis {quote_value(str(axis))} as {declared_role}, but it is the {role} axis. "
                    f"Omit dims, or list it in the array's order: {format_list(array.dims)}."
                )
        return dict(zip(roles, declared, strict=True))
    unknown = [axis for axis, role in roles.items() if not role]
    if len(unknown) == 1 and "row" not in roles.values():
        roles[unknown[0]] = "row"
    elif len(unknown) == 1 and array.ndim == 2:
        roles[unknown[0]] = "member"
    elif len(unknown) == array.ndim == 2 and array.shape[0] != array.shape[1]:
        return {}
    elif unknown:
        raise InputError(
            f"the axes of {name} are {format_list(array.dims)}, whose roles cannot be inferred. Rename them using "
            f'{", ".join(AXES + EXTRA_AXES)}; or, for scores, name them in order, as in dims=("row", "member").'
        )
    return roles


def _check_coordinates(axis: Any, inputs: Mapping[str, Any], *, is_row_axis: bool) -> None:
    """Raise InputError if the coordinates of `inputs` differ along `axis`, or a pandas index reorders the rows."""
    indexes = {
        name: values.indexes[axis]
        for name, values in inputs.items()
        if _is_named_array(values) and axis in values.indexes
    }
    if is_row_axis and indexes:
        first_index = next(iter(indexes.values()))
        for name, values in inputs.items():
            if nw.dependencies.is_pandas_series(values) and values.index.isin(first_index).all():
                indexes[name] = values.index
    check_indexes({name: index.to_series() for name, index in indexes.items()})


def _align_labels_to_outputs(labels: Any, outputs: Any) -> Any:
    """Return `labels` as columns that are named and ordered like the `outputs` coordinate, where they match it."""
    if _is_named_array(labels) and outputs.name in labels.dims:
        return {str(name): labels.isel({outputs.name: index}) for index, name in enumerate(outputs)}
    if isinstance(labels, Mapping) or nw.dependencies.is_into_dataframe(labels):
        columns = extract_columns("labels", labels)
        if set(columns) == set(map(str, outputs)):
            return {str(name): columns[str(name)] for name in outputs}
    return labels
