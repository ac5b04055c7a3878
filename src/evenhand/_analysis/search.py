"""Select the most different subgroups on the search split, and test them on the held-out split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from evenhand._analysis.disparity import DisparityTest, build_pair_tests, run_tests
from evenhand._analysis.group_comparisons import GroupComparison
from evenhand._analysis.identifiers import reject_identifier
from evenhand._data.classes import UNLABELLED
from evenhand._data.groups import factorise_groups, get_most_common_spellings
from evenhand._data.rows import Rows
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.values import as_numbers
from evenhand._measures.base import MIN_CLUSTERS, MeasureSpec
from evenhand._measures.layout import Layout
from evenhand._measures.models import ENSEMBLE, MEMBERS, ModelOutput
from evenhand._measures.per_row import compute_ensemble_decisions
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._measures.tasks import get_run_outputs
from evenhand._schema.tables import Condition, UnassessedRow
from evenhand._sources.source import EvaluationKey, PartitionData
from evenhand._stats.intervals import Interval
from evenhand._stats.missing_data import detect_selective_labels
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide
from evenhand._utils.exceptions import InputError

# Each extra condition must raise the z-score by this much, because more candidates give higher scores by chance.
_PENALTY_PER_CONDITION = 0.5


class Subgroup(NamedTuple):
    """Conditions `column == value`, by index and code, and the sign of the subgroup's difference from the rest."""

    columns: tuple[int, ...]
    values: tuple[int, ...]
    sign: int

    def match_rows(self, codes: Sequence[IntArray]) -> BoolArray:
        """Return a mask of the rows that meet every condition."""
        return np.logical_and.reduce(
            [codes[column] == value for column, value in zip(self.columns, self.values, strict=True)]
        )


def count_candidates(level_counts: Sequence[int], depth: int) -> int:
    """Count the subgroups with up to `depth` conditions, by elementary symmetric polynomials of `level_counts`."""
    sums = [1] + [0] * depth
    for count in level_counts:
        sums = [1, *(sums[size] + sums[size - 1] * count for size in range(1, depth + 1))]
    return sum(sums[1:])


def compute_row_terms(
    data: ScoredRows, layout: Layout, measure: MeasureSpec, *, is_gain: bool
) -> tuple[FloatArray, FloatArray]:
    """Return each row's weighted numerator and denominator, summed over runs, of the measure or its ensemble gain."""
    assert measure.row_terms is not None
    total = np.zeros((2, len(data)))
    for run in range(layout.run_count):
        members = get_run_outputs(data, run)
        terms = measure.row_terms(ModelOutput[Any](ENSEMBLE, members, data.rows, layout))
        total += terms
        if is_gain:
            numerators, denominators = measure.row_terms(ModelOutput[Any](MEMBERS, members, data.rows, layout))
            total[0] -= numerators + (terms[1] - denominators) * divide(numerators.sum(), denominators.sum())
    numerators, denominators = total * (1 if data.rows.weights is None else data.rows.weights)
    return numerators, denominators


def select_subgroups(
    codes: Sequence[IntArray],
    level_counts: Sequence[int],
    terms: tuple[FloatArray, FloatArray],
    *,
    depth: int,
    signs: Sequence[int],
    min_rows: float,
    max_count: int,
) -> list[Subgroup]:
    """Greedily select subgroups, each on the rows outside the earlier ones so that it is no near-duplicate.

    Args:
        codes: Each column's code for each row.
        level_counts: Each column's number of values.
        terms: Each row's numerator and denominator of the measure.
        depth: The maximum number of conditions in a subgroup.
        signs: The directions to search: 1 for higher values than the rest, and -1 for lower.
        min_rows: The minimum number of rows both inside and outside a subgroup.
        max_count: The maximum number of subgroups.
    """
    remaining, subgroups = terms[1] > 0, list[Subgroup]()
    while len(subgroups) < max_count and remaining.any():
        remaining_codes = [column_codes[remaining].astype(np.intp) for column_codes in codes]
        best = _select_best_subgroup(
            remaining_codes, level_counts, terms[0][remaining], terms[1][remaining], depth, signs, min_rows
        )
        if best is None:
            break
        subgroups.append(best)
        remaining &= ~best.match_rows(codes)
    return subgroups


def _select_best_subgroup(
    codes: Sequence[IntArray],
    level_counts: Sequence[int],
    numerators: FloatArray,
    denominators: FloatArray,
    depth: int,
    signs: Sequence[int],
    min_rows: float,
) -> Subgroup | None:
    """Return the subgroup whose summed residuals have the highest penalised z-score."""
    residuals, total_rows = numerators - denominators * numerators.sum() / denominators.sum(), len(numerators)
    deviation, best, best_score = residuals.std(), None, -np.inf
    for size in range(1, depth + 1):
        for columns in combinations(range(len(codes)), size):
            index, shape = codes[columns[0]], [level_counts[column] for column in columns]
            for column in columns[1:]:
                index = index * level_counts[column] + codes[column]
            row_counts, sums = (np.bincount(index, weights, math.prod(shape)) for weights in (None, residuals))
            z = np.nan_to_num(
                divide(sums, deviation * np.sqrt(row_counts * (1 - row_counts / total_rows))), posinf=0, neginf=0
            )
            # Round so that ties go to the first candidate, whatever floating-point error the row order causes.
            z = z.round(8)
            for sign in signs:
                scores = np.where(
                    (row_counts >= min_rows) & (total_rows - row_counts >= min_rows),
                    sign * z - _PENALTY_PER_CONDITION * size,
                    -np.inf,
                )
                if scores.max() > best_score:
                    values = tuple(map(int, np.unravel_index(scores.argmax(), shape)))
                    best, best_score = Subgroup(columns, values, sign), scores.max()
    return best


def run_subgroup_test(comparison: GroupComparison, sign: int, alpha: float, family_size: float) -> DisparityTest:
    """Test the subgroup (group "1") against the rest (group "0"), one-sided in the direction of `sign`."""
    limits, model = ((-np.inf, 0.0) if sign > 0 else (0.0, np.inf)), comparison.model.name
    if not {("0",), ("1",)} <= set(comparison.estimates.keys):
        reason = Reason(ReasonCode.NO_ROWS, {"rows": "held-out rows"})
        return DisparityTest(comparison=comparison, model=model, group=[], limits=limits, reason=reason)
    estimates = comparison.estimates.replace_reference(0, np.arange(len(comparison.estimates)) > 1)
    one_sided = replace(comparison, estimates=estimates, direction="lower" if sign > 0 else "higher")
    test = run_tests(one_sided, alpha, family_size)[0]
    if test.reference is None:
        pair, undefined = np.array([[1], [0]]), Interval(*np.full((3, 1), np.nan))
        (test,) = build_pair_tests(
            one_sided, pair, undefined, limits, np.array([False]), model=model, reason=[test.reason]
        )
    return replace(test, reason=test.reason and replace(test.reason, subject=""))


# A numeric column with more distinct values than this is binned at its quartiles.
_MAX_UNBINNED_VALUES = 8


@dataclass(frozen=True)
class ColumnEncoding:
    """The integer encoding of one column: a value's code is its index in `keys`, after binning at any `edges`."""

    column: str
    edges: Sequence[float] | None
    keys: list[str | None]
    names: list[str | None]

    @classmethod
    def from_rows(cls, searched: Rows, column: str, distinct: pl.Series) -> ColumnEncoding:
        """Fit the encoding on the `searched` rows. `distinct` has the column's distinct values over all rows."""
        edges = searched.bins.get(column)
        if edges is None and distinct.n_unique() > _MAX_UNBINNED_VALUES:
            edges = _compute_quartile_edges(searched.groups[column])
        if edges is None:
            reject_identifier(column, searched.groups[column].drop_nulls().unique_counts().to_list())
        values = pl.concat([searched.groups[column].to_frame(), distinct.to_frame()], how="vertical_relaxed")
        factor = factorise_groups(values.to_series(), edges)
        display_names = get_most_common_spellings(factor.spelling_counts)
        return cls(column, edges, factor.keys, [display_names[key] for key in factor.keys])

    def encode(self, rows: Rows) -> IntArray:
        """Return each row's code. Values that are not in `keys` get the code `len(keys)`."""
        factor = factorise_groups(rows.groups[self.column], self.edges)
        indices = {key: index for index, key in enumerate(self.keys)}
        return np.array([indices.get(key, len(indices)) for key in factor.keys], dtype=np.uint8).take(factor.codes)


def _compute_quartile_edges(column: pl.Series) -> tuple[float, ...] | None:
    """Return rounded quartiles as bin edges, or None if the column has no finite numbers."""
    try:
        numbers = as_numbers(column, column.name)
    except InputError:
        return None
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        return None
    quartiles = np.quantile(numbers, [0.25, 0.5, 0.75], method="inverted_cdf")
    # If most rows have the minimum, as is common with 0, the first edge separates it from the other values.
    quartiles = np.maximum(quartiles, numbers[numbers > numbers.min()].min(initial=numbers.max()))
    scale = float(np.ptp(quartiles)) or abs(float(quartiles[0])) or 1
    digits = 2 - math.floor(math.log10(scale))
    return tuple(sorted({round(float(edge), digits) for edge in quartiles}))


def decode_conditions(subgroup: Subgroup, codings: Sequence[ColumnEncoding]) -> list[Condition]:
    """Decode a subgroup's conditions to column names and values."""
    pairs = zip(subgroup.columns, subgroup.values, strict=True)
    return [{"column": codings[column].column, "value": codings[column].names[value]} for column, value in pairs]


def mark_subgroups(
    codings: Sequence[ColumnEncoding], chosen: Mapping[EvaluationKey, Sequence[Subgroup]], partition: PartitionData
) -> PartitionData:
    """Replace the group columns with two indicator columns for each subgroup: 1 inside it, and 0 outside.

    `whole_{index}` is the plain indicator. `apart_{index}` is the same, except that the rows of earlier subgroups are
    2, so that a test can exclude them. A label with fewer subgroups than another is padded with empty ones.
    """
    rows, max_subgroup_count = next(iter(partition.values())).rows, max(1, *map(len, chosen.values()))
    used_columns = {column for subgroups in chosen.values() for subgroup in subgroups for column in subgroup.columns}
    codes = [
        coding.encode(rows) if index in used_columns else np.empty(0, np.uint8) for index, coding in enumerate(codings)
    ]
    empty_mask: BoolArray = np.zeros(len(rows), dtype=bool)
    result = {}
    for key, subgroups in chosen.items():
        columns, in_earlier = dict[str, IntArray](), empty_mask
        for index in range(max_subgroup_count):
            in_subgroup = subgroups[index].match_rows(codes) if index < len(subgroups) else empty_mask
            columns[f"whole_{index}"] = in_subgroup.view(np.int8)
            columns[f"apart_{index}"] = np.where(in_earlier, np.int8(2), in_subgroup.view(np.int8))
            in_earlier = in_earlier | in_subgroup
        result[key] = partition[key].with_groups(pl.DataFrame(columns))
    return result


def list_unsearchable_values(
    searched: ScoredRows,
    output: str | None,
    measure: MeasureSpec,
    codings: Sequence[ColumnEncoding],
    codes: Sequence[IntArray],
    denominators: FloatArray,
    min_rows: float,
) -> Iterator[UnassessedRow]:
    """Yield an `unassessed` row for each column value with too few rows to be selected, or with selective labels."""
    rows, class_count = searched.rows, len(searched.rows.classes)
    labelled, weights = rows.label_codes != UNLABELLED, np.ones(len(rows)) if rows.weights is None else rows.weights
    decisions = compute_ensemble_decisions(searched)[0] if class_count > 1 else np.zeros(len(rows), np.intp)
    # If weights depend on the decision, the decision with the largest mean weight is the most undersampled.
    max_mean_weight = np.nanmax(divide(np.bincount(decisions, weights), np.bincount(decisions, weights > 0)))
    needs_representative_labels = (
        "labels" in measure.requirements
        and not measure.conditions_on_decision
        and class_count > 1
        and not searched.pooled_outputs
    )
    for coding, column_codes in zip(codings, codes, strict=True):
        value_count = len(coding.keys)
        is_undersized = np.bincount(column_codes[denominators > 0], minlength=value_count) < min_rows
        if rows.weights is not None:
            is_undersized |= (
                np.bincount(column_codes, weights * (denominators > 0), value_count) < MIN_CLUSTERS * max_mean_weight
            )
        has_selective_labels = np.zeros(value_count, dtype=bool)
        if needs_representative_labels and labelled.any() and not labelled.all():
            cells = column_codes.astype(np.intp) * class_count + decisions
            sums = [
                np.bincount(cells, row_weights * mask, value_count * class_count)
                for row_weights in (weights > 0, weights)
                for mask in (labelled, 1)
            ]
            has_selective_labels = detect_selective_labels(
                *np.reshape(sums, (2, 2, value_count, class_count)).transpose(0, 2, 3, 1)
            )
        for value in np.flatnonzero(is_undersized | has_selective_labels):
            reason = str(
                Reason(
                    ReasonCode.LABELS_MISSING_BY_DECISION
                    if has_selective_labels[value]
                    else ReasonCode.TOO_FEW_TO_SEARCH
                )
            )
            row = {"measure": measure.name, "by": [coding.column], "group": [coding.names[value]], "reason": reason}
            yield build_unassessed_row(row | ({"output": output} if output or searched.pooled_outputs else {}))


def build_unassessed_row(row: Mapping[str, Any]) -> UnassessedRow:
    """Convert a table row that has a `reason` to a row of the `unassessed` table."""
    cells: Any = {name: row[name] for name in ("measure", "by", "group", "reason", "output") if name in row}
    return {"class": None, "model": ENSEMBLE.name, "periods": None} | cells
