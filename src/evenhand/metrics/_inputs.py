"""Validation and encoding of the metric functions' arguments. Every error names the parameter."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from evenhand._data.classes import UNLABELLED, ClassColumn, resolve_classes
from evenhand._data.columns import as_series, check_indexes, convert_tensors, extract_columns
from evenhand._data.groups import Factor, Group, factorise, get_display_names, intersect_factors
from evenhand._data.predictions import Predictions
from evenhand._data.scores import as_array
from evenhand._data.values import as_numbers, normalize_key
from evenhand._utils import limits
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray
from evenhand._utils.exceptions import InputError, format_list, quote_value, suggest_names

_GROUPS = "sensitive_features"
# Up to this many strings, the fixed cost of the polars calls exceeds that of a Python loop.
_MAX_PYTHON_ROWS = 5_000


@dataclass(frozen=True)
class Inputs:
    """The validated per-row arguments of a metric function."""

    # The sensitive columns, by name, as they were passed.
    features: dict[str, Any]
    # Each row's index into `group_names`.
    group_codes: IntArray
    group_names: list[Group]
    # Those of `y_true` and `y_pred` that were passed, by parameter name.
    classes: dict[str, pl.Series]
    weights: FloatArray | None


def read_inputs(sensitive_features: Any, sample_weight: Any = None, scores: Any = None, **classes: Any) -> Inputs:
    """Validate that the arguments are complete and aligned, and encode the groups.

    Args:
        sensitive_features: One column, or several whose intersection defines the groups.
        sample_weight: Row weights, or None.
        scores: Member scores, of which only the pandas indexes are validated here.
        classes: `y_true` and `y_pred`. Those that are None are omitted.
    """
    native_features = _split_features(sensitive_features)
    parameters = [_GROUPS] if len(native_features) == 1 else [f"{_GROUPS}[{name!r}]" for name in native_features]
    arguments = {name: values for name, values in classes.items() if values is not None}
    arguments |= dict(zip(parameters, native_features.values(), strict=True))
    if sample_weight is not None:
        arguments["sample_weight"] = sample_weight
    check_indexes(arguments | _get_indexed_scores(scores))

    factors = {name: _factorise_feature(name, arguments[name]) for name in parameters}
    columns = {name: _read_column(name, values) for name, values in arguments.items() if name not in factors}
    lengths = {name: len(factors[name].codes if name in factors else columns[name]) for name in arguments}
    first_name, row_count = next(iter(lengths.items()))
    for name, length in lengths.items():
        if length != row_count:
            raise InputError(f"{name} has {length:,} rows, but {first_name} has {row_count:,}.")
    group_codes, group_keys = intersect_factors(factors, row_count)
    return Inputs(
        features=native_features,
        group_codes=group_codes,
        group_names=get_display_names(group_keys, (factor.spelling_counts for factor in factors.values())),
        classes={name: columns[name] for name in classes if name in columns},
        weights=None if sample_weight is None else _read_weights(columns["sample_weight"]),
    )


def _read_column(name: str, values: Any) -> pl.Series:
    column = as_series(name, values)
    if column.is_empty():
        raise InputError(f"{name} is empty.")
    if column.has_nulls():
        _validate_complete(name, column.is_null().to_numpy())
    return column


def _factorise_feature(name: str, values: Any) -> Factor:
    """Encode one sensitive column, matching its values as the audit does."""
    if isinstance(values, np.ndarray) or nw.dependencies.is_pandas_series(values):
        has_objects = isinstance(values, np.ndarray) and values.dtype.kind == "O"
        if values.ndim == 1 and values.dtype.kind in "OUT" and (has_objects or len(values) <= _MAX_PYTHON_ROWS):
            values = values.tolist()
    factor = _factorise_strings(values) if isinstance(values, list | tuple) else None
    if factor is None:
        factor = factorise(_read_column(name, values), limits.MAX_GROUPS_PER_COLUMN, "Bin a continuous column first.")
    if None in factor.keys:
        _validate_complete(name, factor.codes == factor.keys.index(None))
    return factor


def _factorise_strings(values: Sequence[Any]) -> Factor | None:
    """Encode Python strings with a dict, which is faster than polars. Return None for other values."""
    try:
        distinct = list(set(values))
    except TypeError:
        return None
    if not 0 < len(distinct) <= min(256, limits.MAX_GROUPS_PER_COLUMN) or not all(isinstance(x, str) for x in distinct):
        return None
    index_by_value = {value: index for index, value in enumerate(distinct)}
    indices = np.frombuffer(bytes(map(index_by_value.__getitem__, values)), dtype=np.uint8)
    keys = list(dict.fromkeys(map(normalize_key, distinct)))
    codes = np.array([keys.index(normalize_key(value)) for value in distinct]).take(indices)
    return Factor(codes, keys, Counter(dict(zip(distinct, np.bincount(indices).tolist(), strict=True))))


def _split_features(features: Any) -> dict[str, Any]:
    """Return the columns of `sensitive_features` by name, each in its native type."""
    if features is None:
        raise InputError(f"{_GROUPS} is required; got None.")
    if isinstance(features, Mapping) or nw.dependencies.is_into_dataframe(features):
        columns = extract_columns(_GROUPS, features)
    else:
        features = convert_tensors(features)
        if isinstance(features, list | tuple) and features and np.ndim(features[0]):
            features = np.array(features, dtype=object)
        if isinstance(features, np.ndarray) and features.ndim == 2:
            if features.shape[1] > len(features):
                raise InputError(f"{_GROUPS} has shape {features.shape}; expected (row, column). Transpose it.")
            columns = {f"sensitive_feature_{index}": column for index, column in enumerate(features.T)}
        else:
            name = getattr(features, "name", None)
            columns = {name if name and isinstance(name, str) else "sensitive_feature_0": features}
    if not columns:
        raise InputError(f"{_GROUPS} has no columns.")
    return columns


def _get_indexed_scores(scores: Any) -> dict[str, Any]:
    """Return the parts of a score array that may have a pandas index of the rows."""
    if isinstance(scores, list | tuple):
        return {f"the scores of member {i}": part for i, part in enumerate(scores) if hasattr(part, "index")}
    return {"the scores": scores.T if nw.dependencies.is_pandas_like_dataframe(scores) else scores}


def _validate_complete(name: str, is_missing: BoolArray) -> None:
    if is_missing.any():
        raise InputError(
            f"{name} is missing in {is_missing.sum():,} of {len(is_missing):,} rows, first at index "
            f"{is_missing.argmax()}. Fill or drop those rows, or use evenhand.audit, which accounts for missing "
            "labels and groups."
        )


def _read_weights(column: pl.Series) -> FloatArray:
    weights = as_numbers(column, "sample_weight").astype(np.float64, copy=False)
    is_valid = (weights >= 0) & np.isfinite(weights)
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(f"sample_weight must be finite and non-negative; got {weights[index]:g} at index {index}.")
    if not weights.any():
        raise InputError("sample_weight is 0 in every row.")
    return weights


def validate_discrete(column: pl.Series) -> None:
    """Raise `InputError` if a column of classes contains fractions."""
    if column.dtype.is_float() and len(fractions := column.filter(column != column.round())):
        raise InputError(
            f"{column.name} must contain classes, not scores; got {fractions[0]:g}. "
            f"Apply a threshold, as in {column.name} > 0.5."
        )


def binarize_classes(columns: Mapping[str, pl.Series]) -> dict[str, BoolArray]:
    """Return, for each column, whether each row has the positive class."""
    if all(column.dtype.is_numeric() or column.dtype == pl.Boolean for column in columns.values()):
        return {name: _binarize_numbers(column) for name, column in columns.items()}
    parsed = {name: ClassColumn(column) for name, column in columns.items()}
    first, *others = parsed.values()
    classes = None
    # Its message suggests `positive=`, which these functions do not have.
    with suppress(InputError):
        classes = resolve_classes(first, others)
    if classes is None or len(classes.names) != 2:
        raise _make_positive_class_error(*columns.values())
    codes = {name: column.encode(classes) for name, column in parsed.items()}
    for name, column_codes in codes.items():
        _validate_complete(name, column_codes == UNLABELLED)
    return {name: column_codes == 1 for name, column_codes in codes.items()}


def _binarize_numbers(column: pl.Series) -> BoolArray:
    values = column.to_numpy()
    is_positive = values == 1
    negative_count = len(values) - np.count_nonzero(is_positive)
    if not any(np.count_nonzero(values == negative) == negative_count for negative in (0, -1)):
        validate_discrete(column)
        raise _make_positive_class_error(column)
    return is_positive


def _make_positive_class_error(*columns: pl.Series) -> InputError:
    values = {column.name: column.unique().sort().to_list() for column in columns}
    description = ", and ".join(f"{name} has the values {format_list(distinct)}" for name, distinct in values.items())
    return InputError(
        f"the positive class is ambiguous: {description}. Use 0 and 1, -1 and 1, or booleans, as in "
        f"{columns[0].name} == {values[columns[0].name][-1]!r}."
    )


def read_scores(name: str, values: Any, row_count: int, **arguments: Any) -> Predictions:
    """Validate the probabilities passed as the parameter `name`. `arguments` are forwarded to `Predictions`."""
    try:
        scores = np.atleast_2d(as_array(values))
    except InputError as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error.__cause__}") from error
    if scores.shape[-2:] == (row_count, 1):
        scores = np.atleast_2d(scores[..., 0])
    if scores.ndim > 3 or scores.shape[1] != row_count:
        raise InputError(
            f"{name} has shape {np.shape(as_array(values))}; expected (member, row) or (member, row, class) with "
            f"{row_count:,} rows. For one model's predict_proba, pass {name}[None]."
        )
    is_probability = (scores >= -1e-6) & (scores <= 1 + 1e-6)
    if not is_probability.all():
        index = tuple(np.argwhere(~is_probability)[0].tolist())
        raise InputError(
            f"{name} must contain probabilities; got {scores[index]:g} at row index {index[1]}. "
            "Drop rows with missing scores, and apply a sigmoid or softmax to logits."
        )
    try:
        return Predictions(scores, dims=("member", "row", "class")[: scores.ndim], **arguments)
    except InputError as error:
        raise InputError(f"invalid {name}: {error}") from error


def validate_name(parameter: str, name: object, choices: Mapping[str, Any] | list[str]) -> None:
    """Raise `InputError`, with the nearest of `choices`, unless `name` is one of them."""
    if not isinstance(name, str) or name not in choices:
        raise InputError(f"{parameter} does not accept {quote_value(name)}. {suggest_names(str(name), choices)}")
