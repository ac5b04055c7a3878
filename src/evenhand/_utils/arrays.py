"""Array type aliases and shared array operations."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[Any]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]

_CHUNK_ROWS = 50_000


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def divide(numerator: Any, denominator: Any) -> FloatArray:
    """Divide element-wise without NumPy warnings, so that 0 / 0 is NaN."""
    return np.asarray(np.divide(numerator, denominator))


def apply_weights(values: FloatArray | None, weights: FloatArray | None) -> FloatArray | None:
    """Multiply `values` by `weights`. None means all ones, as in `np.bincount`."""
    if weights is None:
        return values
    return weights if values is None else values * weights


def sum_values_by_index(index: IntArray, values: FloatArray | None, size: int) -> FloatArray:
    """Return the sum of `values` (1 each if None) for each index, of shape (size,)."""
    sums = np.zeros(size)
    # `np.add.at` is fast only on arrays of the same dtype. Unlike `np.bincount`, it never returns integers.
    np.add.at(sums, index, 1.0 if values is None else values.astype(np.float64, copy=False))
    return sums


def split_into_chunks(row_count: int) -> list[slice]:
    """Return slices that split the rows into chunks small enough for the CPU cache."""
    return [slice(start, start + _CHUNK_ROWS) for start in range(0, row_count, _CHUNK_ROWS)]


def group_indices_by_code(codes: IntArray, code_count: int) -> list[IntArray]:
    """Return the ascending row indices that have each code from 0 to `code_count - 1`."""
    ends = np.cumsum(np.bincount(codes, minlength=code_count))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


def to_json_number(value: Any) -> float | None:
    """Convert `value` to a float for strict JSON: NaN and infinity become None, and -0.0 becomes 0.0."""
    number = float(value)
    return number + 0.0 if abs(number) < np.inf else None


def to_json_numbers(values: ArrayLike) -> list[float | None]:
    """Apply `to_json_number` to each element of a one-dimensional array."""
    numbers: list[Any] = np.add(values, 0.0, dtype=np.float64).tolist()
    return numbers if abs(sum(numbers)) < np.inf else list(map(to_json_number, numbers))
