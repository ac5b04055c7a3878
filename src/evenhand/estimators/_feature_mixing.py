"""Construction of rows that take each feature from one of two original rows, for Shapley values."""

from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from evenhand._utils.arrays import BoolArray, IntArray
from evenhand._utils.exceptions import InputError
from evenhand.estimators._refitting import take_rows


def get_feature_names(features: Any) -> list[str]:
    """Return a frame's column names or, for other tables, scikit-learn's default names: x0, x1 and so on."""
    if isinstance(features, pl.DataFrame) or (hasattr(features, "iloc") and features.ndim == 2):
        return list(map(str, features.columns))
    if isinstance(features, list | tuple):
        features = np.array(features, dtype=object)
    if not (isinstance(features, np.ndarray) or sparse.issparse(features)) or features.ndim != 2:
        raise InputError("X must be a table with a column for each feature: an array, or a pandas or polars frame.")
    return [f"x{index}" for index in range(features.shape[1])]


def mix_rows(features: Any, group_rows: IntArray, reference_rows: IntArray, from_group: BoolArray) -> Any:
    """Build one row from each pair of rows, keeping the table type, column names and dtypes of `features`.

    Args:
        features: The table of original rows.
        group_rows: The index of each pair's first row, of shape (n_pairs,).
        reference_rows: The index of each pair's second row, of shape (n_pairs,).
        from_group: Whether each value comes from the first row, of shape (n_pairs, n_features).
    """
    source_rows = np.where(from_group, group_rows[:, None], reference_rows[:, None])
    if isinstance(features, pl.DataFrame):
        return pl.DataFrame([column.gather(rows) for column, rows in zip(features, source_rows.T, strict=True)])
    if hasattr(features, "iloc"):
        mixed = take_rows(features, group_rows).reset_index(drop=True)
        for column, rows in enumerate(source_rows.T):
            mixed.isetitem(column, features.iloc[rows, column].reset_index(drop=True))
        return mixed
    if sparse.issparse(features):
        matrix = features.tocsr()
        return type(features)(np.where(from_group, matrix[group_rows].toarray(), matrix[reference_rows].toarray()))
    if isinstance(features, np.ndarray):
        return np.take_along_axis(features, source_rows, axis=0)
    return [[features[row][column] for column, row in enumerate(rows)] for rows in source_rows.tolist()]
