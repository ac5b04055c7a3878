"""Factorization of group columns, numeric binning, and intersections of groups."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from evenhand._data.values import as_numbers, normalize_key, normalize_spelling
from evenhand._utils import limits
from evenhand._utils.arrays import IntArray
from evenhand._utils.exceptions import InputError, check_number, quote_value, suggest_names
from evenhand._utils.text import enumerate_splits, format_grouping_name, get_natural_sort_key

Grouping = tuple[str, ...]
Group = tuple[str | None, ...]
KeyFunction = Callable[[object], str | None]
Bins = Mapping[str, Sequence[float]]

_DISTINCT_SAMPLE_ROWS = 4_000
_MAX_VALUES_TO_COMPARE = 6


@dataclass(frozen=True)
class Factor:
    """A dictionary-encoded column.

    Attributes:
        codes: Each row's index into `keys`.
        keys: The distinct normalized values in natural order, with None (missing) last.
        spelling_counts: The number of rows with each original spelling.
    """

    codes: IntArray
    keys: list[str | None]
    spelling_counts: Counter[str]


def factorise(column: pl.Series, max_values: int, hint: str, get_key: KeyFunction = normalize_key) -> Factor:
    """Dictionary-encode `column`, treating values with the same `get_key` result as equal.

    Raises:
        InputError: A name is too long, or there are more than `max_values` keys; that message ends with `hint`.
    """
    if column.dtype.is_float():
        # -0.0 equals 0.0 but has a different string form.
        column = column.abs().zip_with(column == 0, column)
    indices, spellings, counts = _count_distinct(column, 20 * max_values)
    longest = max(filter(None, [column.name, *spellings]), key=len, default="")
    if len(longest) > limits.MAX_NAME_LENGTH:
        raise InputError(
            f"column {quote_value(column.name)} has a name or value of {len(longest):,} characters; the limit is "
            f"{limits.MAX_NAME_LENGTH:,}. It starts with {quote_value(longest[:100])}. Shorten it, or choose another "
            "column."
        )
    keys = sorted(set(map(get_key, spellings)), key=lambda value: (value is None, get_natural_sort_key(value or "")))
    value_count = len(keys) or len(counts)
    if value_count > max_values:
        raise InputError(
            f"column {quote_value(column.name)} has {value_count:,} different values; the limit is {max_values}. {hint}"
        )
    code_by_key = {value: code for code, value in enumerate(keys)}
    lookup = np.array([code_by_key[get_key(value)] for value in spellings], dtype=np.intp)
    spelling_counts: Counter[str] = Counter()
    for value, count in zip(spellings, counts.tolist(), strict=True):
        if value is not None and get_key(value):
            spelling_counts[value] += count
    return Factor(_renumber_codes(indices, lookup), keys, spelling_counts)


def _renumber_codes(codes: IntArray, new_codes: IntArray) -> IntArray:
    """Replace each code with its entry in `new_codes`. The result may be `codes` itself."""
    is_identity = np.array_equal(new_codes, np.arange(len(new_codes)))
    return codes.astype(np.intp, copy=False) if is_identity else new_codes.take(codes)


def _count_distinct(column: pl.Series, max_values: int) -> tuple[IntArray, list[str | None], IntArray]:
    """Return each row's index into the distinct values, those values as strings, and their row counts.

    With more than `max_values` distinct values, the first two are empty and only the length of the third is meaningful.
    """
    if (column.dtype.is_signed_integer() or column.dtype == pl.Boolean) and len(column) and not column.null_count():
        numbers = column.to_numpy().astype(np.intp, copy=False)
        minimum = numbers.min()
        if int(numbers.max()) - int(minimum) < max_values:
            offsets = numbers - minimum
            row_counts = np.bincount(offsets)
            observed = np.flatnonzero(row_counts)
            names = pl.Series(observed + minimum).cast(column.dtype).cast(pl.String).to_list()
            return _renumber_codes(offsets, np.cumsum(row_counts > 0) - 1), names, row_counts[observed]
    # The first rows usually contain every value, which saves a pass over the full column.
    for sample in (column.head(_DISTINCT_SAMPLE_ROWS), column):
        distinct = sample.unique()
        if len(distinct) > max_values:
            return np.empty(0, np.intp), [], np.zeros(column.n_unique(), np.intp)
        values = distinct.cast(pl.String).drop_nulls().unique().sort().to_list()
        indices, counts = _index_values(column.cast(pl.String), values)
        if counts[len(values) :].sum() == column.null_count():
            break
    return indices, [*values, None] if column.has_nulls() else values, counts[counts > 0]


def _index_values(text: pl.Series, values: Sequence[str]) -> tuple[IntArray, IntArray]:
    """Return each row's index in `values`, or `len(values)` if it is absent, and the row count at each index."""
    if len(values) > _MAX_VALUES_TO_COMPARE:
        enum_codes = text.cast(pl.Enum(values), strict=False).to_physical().cast(pl.UInt32)
        indices = enum_codes.fill_null(len(values)).to_numpy().astype(np.intp)
        return indices, np.bincount(indices, minlength=len(values) + 1)
    # With few values, one vectorised comparison per value is several times faster than a lookup per row.
    indices, counts = np.full(len(text), len(values), dtype=np.uint8), []
    compare = text.eq_missing if text.has_nulls() else text.eq
    for index, value in enumerate(values):
        # polars holds the GIL while it converts booleans to NumPy, but not while it casts them.
        is_match = compare(value).cast(pl.UInt8).to_numpy()
        indices -= is_match * np.uint8(len(values) - index)
        counts.append(np.count_nonzero(is_match))
    return indices, np.array([*counts, len(text) - sum(counts)])


def factorise_groups(column: pl.Series, edges: Sequence[float] | None, get_key: KeyFunction = normalize_key) -> Factor:
    """Dictionary-encode a group column, after binning it if there are `edges`."""
    if edges:
        column = _apply_bins(column, edges)
    hint = f"Bin a numeric column with --bins {column.name}=40,65 (in Python, bins=), or choose another column."
    return factorise(column, limits.MAX_GROUPS_PER_COLUMN, hint, get_key)


def _format_bin_names(edges: Sequence[float]) -> list[str]:
    bounds = [f"{edge:.15g}" for edge in edges]
    inner_bins = [f"{low} to under {high}" for low, high in pairwise(bounds)]
    return [f"under {bounds[0]}", *inner_bins, f"{bounds[-1]} and over"]


def _apply_bins(column: pl.Series, edges: Sequence[float]) -> pl.Series:
    """Replace each number with the name of its left-closed bin. Missing values stay null."""
    hint = "If it marks a missing value, pass --missing VALUE (in Python, missing=)."
    numbers = as_numbers(column, f"column {quote_value(column.name)}, which has bins,", hint)
    codes = np.searchsorted(np.array(edges, dtype=numbers.dtype), numbers, side="right")
    names = pl.Series(column.name, [*_format_bin_names(edges), None])
    return names.gather(np.where(np.isnan(numbers), len(edges) + 1, codes))


def validate_bins(bins: Bins | None, columns: Collection[str]) -> dict[str, tuple[float, ...]]:
    """Validate `bins`, and return its edges by resolved column name."""
    if not isinstance(bins, Mapping | None):
        raise InputError('bins must map a column to its edges, such as {"age": [40, 65]}.')
    edges_by_column = {}
    for name, raw_edges in (bins or {}).items():
        edges = tuple(
            check_number(f"an edge in the bins of {quote_value(name)}", edge) for edge in np.ravel(raw_edges).tolist()
        )
        if not edges or any(low >= high for low, high in pairwise(edges)):
            raise InputError(
                f"the bins of {quote_value(name)} are {list(edges)}. Expected one or more increasing edges."
            )
        edges_by_column[find_column(name, columns)] = edges
    return edges_by_column


def get_most_common_spellings(spelling_counts: Counter[str]) -> dict[str | None, str | None]:
    """Return the most common spelling of each key. Ties go to the first in sort order."""
    normalized_counts: Counter[str] = Counter()
    for raw_text, count in spelling_counts.items():
        normalized_counts[normalize_spelling(raw_text) or ""] += count
    ranked = sorted(normalized_counts, key=lambda text: (-normalized_counts[text], text))
    return {None: None} | {normalize_key(text): text for text in reversed(ranked)}


def find_column(name: object, columns: Collection[str]) -> str:
    """Return the group column that `name` refers to.

    An exact match takes precedence over one that ignores case and surrounding whitespace. A column that was read as
    `file.csv:sex` is named `sex`, and matches both forms.
    """
    matches = [column for column in columns if column == name]
    if not matches:
        matches = [column for column in columns if normalize_key(column) == normalize_key(name)]
    if not matches:
        unqualified_keys = [normalize_key(suffix) for _, suffix in enumerate_splits(str(name), ":")]
        matches = [column for column in columns if normalize_key(column) in unqualified_keys]
    if len(matches) != 1:
        raise InputError(f"there is no group column {quote_value(name)}. {suggest_names(str(name), columns)}")
    return matches[0]


def resolve_groupings(by: Any, columns: Collection[str]) -> list[Grouping]:
    """Resolve `by` to distinct tuples of column names. A tuple is one intersection; a list is several groupings."""
    if by is None:
        by = list(columns)
    requests = list(by) if isinstance(by, Iterable) and not isinstance(by, str | tuple) else [by]
    groupings = []
    for request in requests:
        names = request if isinstance(request, tuple | list) else [request]
        # A comma denotes an intersection, as in the CLI, unless it is part of a column's name.
        names = [part for name in names for part in ([name] if name in columns else str(name).split(","))]
        groupings.append(tuple(dict.fromkeys(find_column(name, columns) for name in names)))
    if not groupings or () in groupings:
        raise InputError("there are no groups to compare. Name a column with --by COLUMN (in Python, groups= and by=).")
    distinct: dict[frozenset[str], Grouping] = {}
    for grouping in groupings:
        distinct.setdefault(frozenset(grouping), grouping)
    return list(distinct.values())


def check_group_count(grouping: Grouping, count: int) -> None:
    """Raise InputError if `grouping` has too many groups."""
    if count > limits.MAX_GROUPS_PER_GROUPING:
        raise InputError(
            f"{format_grouping_name(grouping)} makes {count:,} groups or more; the limit is "
            f"{limits.MAX_GROUPS_PER_GROUPING:,}. Intersect fewer columns, or coarsen one with --bins."
        )


def intersect_factors(factors: Mapping[str, Factor], row_count: int) -> tuple[IntArray, list[Group]]:
    """Intersect `factors`, and return each row's group index and the observed groups in display order."""
    codes: IntArray = np.zeros(row_count, dtype=np.intp)
    groups: list[Group] = [()]
    for factor in factors.values():
        key_count = len(factor.keys)
        combined_codes = codes * key_count + factor.codes if len(groups) > 1 else factor.codes
        # Every key of a single factor is observed.
        is_observed = np.full(len(groups) * key_count, len(groups) == 1)
        if len(groups) > 1:
            is_observed[combined_codes] = True
        check_group_count(tuple(factors), int(is_observed.sum()))
        code_by_group = {
            (*groups[code // key_count], factor.keys[code % key_count]): code for code in np.flatnonzero(is_observed)
        }
        groups = sorted(code_by_group, key=get_group_sort_key)
        renumbered = np.zeros(len(is_observed), dtype=np.intp)
        renumbered[[code_by_group[group] for group in groups]] = np.arange(len(groups))
        codes = _renumber_codes(combined_codes, renumbered)
    codes.flags.writeable = False
    return codes, groups


def get_group_sort_key(group: Group) -> list[tuple[bool, bool, Any]]:
    """Return the sort key of a group: natural order, with the lowest bin first and the unknown group last.

    Distinct groups must never tie, because sums and rank statistics are sorted separately and matched by position.
    """
    return [
        (value is None, not (value or "").startswith("under "), get_natural_sort_key(value or "")) for value in group
    ]


def find_matching_groups(by: Grouping, groups: Sequence[Group], reference: Mapping[str, Any]) -> list[int]:
    """Return the indices of the `groups` that have the `reference` value in every column that it names."""
    matches = list(range(len(groups)))
    for column_index, column in enumerate(by):
        if column not in reference:
            continue
        candidates = sorted({groups[index][column_index] or "" for index in matches})
        matches = [
            index for index in matches if normalize_key(groups[index][column_index]) == normalize_key(reference[column])
        ]
        if not matches:
            raise InputError(
                f"the reference {quote_value(reference[column])} is not a group of {format_grouping_name(by)}. "
                f"{suggest_names(str(reference[column]), candidates)}"
            )
    return matches


def normalize_group(group: Iterable[str | None]) -> Group:
    """Convert a group's displayed or stored values to the normalized keys by which it is matched."""
    return tuple(map(normalize_key, group))


def get_display_names(groups: Iterable[Group], spelling_counts: Iterable[Counter[str]]) -> list[Group]:
    """Replace the keys in `groups` with their most common spellings. `spelling_counts` has one counter per column."""
    spellings = [get_most_common_spellings(counts) for counts in spelling_counts]
    return [tuple(names[value_key] for names, value_key in zip(spellings, group, strict=True)) for group in groups]
