"""Worst-case (Manski) bounds for rows that are missing differentially. Uniform missingness is ignored.

Four kinds of missing data widen a gap's interval in the same way: unlabelled rows, rows whose group is unknown and
excluded, strata that lack one of the two groups, and incomplete counterfactual pairs. Each kind gives the most that
the missing rows could move each group's value. `within` must hold after those shifts.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from evenhand._measures.base import CORRECT, INCORRECT, GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.models import ENSEMBLE, Model
from evenhand._measures.rates import DECISION_WEIGHTS, Confusion, get_decision_row_counts
from evenhand._measures.reasons import ReasonCode
from evenhand._measures.response import sum_response_cells
from evenhand._stats.intervals import Interval, compute_wilson_interval
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide

# The normal quantile of the response rates' Wilson limits.
_RESPONSE_Z = np.array(2.5)
# A measure that declares no bounds cannot be "within" if more than this fraction of a group's rows is missing.
MAX_MISSING_FRACTION = 0.05
# An estimate is not shown if its bounds span more than this fraction of its range.
MAX_BOUND_SPAN = 0.5


class Shift(NamedTuple):
    """The most that missing rows could lower and raise some values. Infinity means that there is no bound."""

    down: FloatArray
    up: FloatArray


@dataclass(frozen=True)
class WorstCase:
    """The shifts of some pairs' values, of shape (2, pair), for each kind of missing data that is present."""

    shifts: dict[ReasonCode, Shift]
    # (2, pair): the observed values.
    values: FloatArray

    def widen(self, interval: Interval, form: str) -> Interval:
        """Move each confidence limit to where the least favourable missing rows would put it."""
        if not self.shifts:
            return interval
        down, up = np.sum(list(self.shifts.values()), axis=0)
        with np.errstate(invalid="ignore"):
            if form == "ratio":
                denominator = self.values[1]
                low = np.fmax(divide(interval.low * denominator - down[0], denominator + up[1]), 0)
                high = divide(interval.high * denominator + up[0], np.maximum(denominator - down[1], 0))
                high = np.where(np.isnan(high), np.inf, high)
            else:
                low = interval.low - down[0] - up[1]
                high = interval.high + up[0] + down[1]
        is_shifted = (down + up).any(axis=0) & ~np.isnan(interval.low)
        return Interval(interval.estimate, *np.where(is_shifted, [low, high], interval[1:]))

    def compute_widening(self, form: str) -> FloatArray:
        """Return the most that each gap could move either way, on the additive scale."""
        gaps = divide(*self.values) if form == "ratio" else np.zeros(self.values.shape[1])
        _, low, high = self.widen(Interval(gaps, gaps, gaps), form)
        if form == "ratio":
            with np.errstate(divide="ignore"):
                low, high = np.log([divide(low, gaps), divide(high, gaps)])
        return np.nan_to_num(np.fmax(high, -low), nan=0, posinf=np.inf)

    def get_cause(self, pair: int) -> ReasonCode | None:
        """Return the kind of missing data that widens a pair's interval most, if any does."""
        sizes = {code: (shift.down + shift.up)[:, pair].sum() for code, shift in self.shifts.items()}
        return max((code for code, size in sizes.items() if size > 0), key=sizes.__getitem__, default=None)


def _compute_shortfall(low: FloatArray, high: FloatArray, axis: tuple[int, ...]) -> FloatArray:
    """Return the fraction of each cell that is missing differentially, from the limits of its response rate.

    Differences in response that cannot be observed are taken to be as large as the observed ones.
    """
    best = low.max(axis=axis, keepdims=True)
    spread = np.maximum(best - high.min(axis=axis, keepdims=True), 0)
    return np.maximum(np.minimum(best + spread, 1) - high, 0)


def _compute_wilson_limits(rate: FloatArray, row_count: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the limits of response rates. An empty cell gets 0 and 1."""
    _, low, high = compute_wilson_interval(rate, row_count, _RESPONSE_Z)
    return np.nan_to_num(low, nan=0), np.nan_to_num(high, nan=1)


def _compute_label_response(cells: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the limits of each cell's response rate, and its full weight, from the sums of `sum_response_cells`.

    The rate is the labelled fraction of the cell's weight, unless the weights could be inverse-probability weights:
    the labelled rows' mean weight is significantly higher, by at most the inverse label rate. The full weight is then
    that of all the rows at the unlabelled rows' mean weight, so that correct weights give a rate of 1, and the limits
    include the sampling error of the mean weights.
    """
    rows, weights, squares = np.moveaxis(cells, (-1, -2), (0, 1))
    row_count, total_weight = rows.sum(axis=0), weights.sum(axis=0)
    labelled_mean, missing_mean = divide(weights, rows)
    relative_variance = np.nan_to_num(divide(squares, weights**2) - divide(1, rows)).clip(min=0).sum(axis=0)
    margin = np.exp(_RESPONSE_Z * np.sqrt(relative_variance))
    weight_ratio = divide(labelled_mean, missing_mean * margin)
    lowest_row_rate, _ = _compute_wilson_limits(divide(rows[0], row_count), row_count)
    is_reweighted = (weight_ratio > 1) & (weight_ratio <= divide(1, lowest_row_rate))
    full_weight = np.where(is_reweighted, row_count * missing_mean, total_weight)
    effective_count = np.where(is_reweighted, row_count, np.nan_to_num(divide(total_weight**2, squares.sum(axis=0))))
    low, high = _compute_wilson_limits(np.minimum(divide(weights[0], full_weight), 1), effective_count)
    margin = np.where(is_reweighted, margin, 1)
    return low / margin, np.minimum(high * margin, 1), full_weight


def _get_label_response(sums: GroupSums, model: Model) -> tuple[FloatArray, FloatArray, FloatArray]:
    return sums.memoize(
        (_compute_label_response, model.name), lambda: _compute_label_response(sum_response_cells(sums, model))
    )


def has_unlabelled_rows(sums: GroupSums) -> bool:
    """Return whether labels were provided and some rows may lack theirs."""
    layout = sums.layout
    return layout.has_labels and sums.memoize(
        has_unlabelled_rows, lambda: bool(layout.pooled_label_count or sums.row_counts[:, -1].any())
    )


def compute_unlabelled_weight(sums: GroupSums, model: Model, pairs: IntArray) -> FloatArray | None:
    """Return the weight that lacks labels differentially, or None if all rows have labels or none has.

    Args:
        sums: The sums of one grouping.
        model: The model whose decisions define the cells.
        pairs: Group indices, of shape (2, pair).

    Returns:
        An array of shape (2, pair, decision). With several labels, it is the maximum over labels.
    """
    if not has_unlabelled_rows(sums):
        return None
    low, high, full_weight = _get_label_response(sums, model)
    missing = (_compute_shortfall(low[pairs], high[pairs], axis=(0, 3)) * full_weight[pairs]).max(axis=2)
    return missing if missing.any() else None


def _compute_ungrouped_weight(sums: GroupSums, model: Model, is_missing_group: BoolArray) -> FloatArray:
    """Return the weight that lacks a group differentially, in each (decision, outcome) cell."""
    if sums.layout.is_regression:
        rows, weights = np.moveaxis(sum_response_cells(sums, model)[:, 0, ..., :2], -1, 0)
    else:
        model = model if sums.has_statistic(DECISION_WEIGHTS, model) else ENSEMBLE
        rows = get_decision_row_counts(sums, model).mean(axis=(1, 2))
        weights = sums.get_sums(DECISION_WEIGHTS, model).sum(axis=-1).mean(axis=(1, 2))
    rate = divide(weights[~is_missing_group].sum(axis=0), weights.sum(axis=0))
    return _compute_shortfall(*_compute_wilson_limits(rate, rows.sum(axis=0)), axis=(0, 1)) * weights.sum(axis=0)


def _bound_by_fraction(fraction: FloatArray, values: FloatArray, *, is_proportion: bool) -> Shift:
    """Return the shifts of values that omit a `fraction` of their rows."""
    if is_proportion:
        return Shift(np.nan_to_num(fraction * values), np.nan_to_num(fraction * (1 - values)))
    shift = np.where(fraction > MAX_MISSING_FRACTION, np.inf, 0.0)
    return Shift(shift, shift)


def _bound_rate(values: FloatArray, weights: FloatArray, additions: list[tuple[FloatArray, FloatArray]]) -> Shift:
    """Return the extreme shifts of rates, over some (numerator, denominator) additions to their weights."""
    changes = np.nan_to_num(
        [divide(numerator - values * denominator, weights + denominator) for numerator, denominator in additions]
    )
    return Shift(np.maximum(-changes.min(axis=0), 0), np.maximum(changes.max(axis=0), 0))


def _get_class_index(sums: GroupSums, measure: MeasureSpec, target: int | None) -> int:
    return (sums.layout.favourable if "favourable" in measure.requirements else target) or 0


def bound_missing_labels(
    sums: GroupSums, measure: MeasureSpec, model: Model, target: int | None, estimate: MeasureEstimate, pairs: IntArray
) -> Shift | None:
    """Return the shifts of some (2, pair) groups' values if the missing labels were the least favourable ones."""
    if not ("labels" in measure.requirements or estimate.depends_on_missing_labels):
        return None
    missing = compute_unlabelled_weight(sums, model, pairs)
    if missing is None:
        return None
    if not _has_rate_bounds(sums, measure, estimate):
        fraction = divide(missing.sum(axis=-1), sums.weight.sum(axis=(1, 2))[pairs])
        return _bound_by_fraction(fraction, fraction, is_proportion=False)
    return _bound_unlabelled_rate(measure, _get_class_index(sums, measure, target), estimate, pairs, missing)


def find_unidentified_rates(
    sums: GroupSums, measure: MeasureSpec, model: Model, target: int | None, estimate: MeasureEstimate
) -> BoolArray:
    """Return a mask of the groups whose rate depends more on missing labels than on observed ones.

    Its bounds then span most of the range from 0 to 1. Where most rows with some decision lack labels, the range is
    that from the nearer of 0 and 1, since a false positive rate of 0 is uninformative if no selected row has a label.
    """
    groups = np.arange(len(sums.weight))
    is_bounded = "labels" in measure.requirements and _has_rate_bounds(sums, measure, estimate)
    if not is_bounded or (missing := compute_unlabelled_weight(sums, model, np.array([groups, groups]))) is None:
        return np.zeros(len(groups), dtype=bool)
    is_mostly_missing = missing[0] > MAX_BOUND_SPAN * _get_label_response(sums, model)[2][:, 0]
    (down, up), (sparse_down, sparse_up) = (
        _bound_unlabelled_rate(measure, _get_class_index(sums, measure, target), estimate, groups, weights)
        for weights in (missing[0], missing[0] * is_mostly_missing)
    )
    values = estimate.estimate.value
    nearer_range = np.minimum(values + sparse_up, 1 - values + sparse_down)
    return np.asarray((down + up > MAX_BOUND_SPAN) | (sparse_down + sparse_up > MAX_BOUND_SPAN * nearer_range))


def _bound_unlabelled_rate(
    measure: MeasureSpec, class_index: int, estimate: MeasureEstimate, groups: IntArray, missing: FloatArray
) -> Shift:
    """Return the shifts of some groups' rates, from the `missing` weight of each group and decision."""
    assert measure.rate_terms is not None
    assert estimate.weight is not None
    selected = missing[..., class_index]
    rejected = missing.sum(axis=-1) - selected
    zero = np.zeros_like(selected)
    # A rate is a linear-fractional function of the counts, so its extremes are where each cell gets one label.
    additions = [
        measure.rate_terms(Confusion(tp, selected - tp, rejected - tn, tn, zero, tp + tn, selected + rejected, zero))
        for tp, tn in product((zero, selected), (zero, rejected))
    ]
    return _bound_rate(estimate.estimate.value[groups], estimate.weight[groups], additions)


def _has_rate_bounds(sums: GroupSums, measure: MeasureSpec, estimate: MeasureEstimate) -> bool:
    """A gain or other change in a rate has no weight, and so no bounds of its own."""
    return measure.rate_terms is not None and estimate.weight is not None and not sums.layout.pooled_label_count


def bound_missing_groups(
    sums: GroupSums,
    measure: MeasureSpec,
    model: Model,
    target: int | None,
    estimate: MeasureEstimate,
    pairs: IntArray,
    is_missing_group: BoolArray,
) -> Shift | None:
    """Return the shifts of some (2, pair) groups' values if the rows with an unknown group belonged to them."""
    if not is_missing_group.any() or not (missing := _compute_ungrouped_weight(sums, model, is_missing_group)).any():
        return None
    if not _has_rate_bounds(sums, measure, estimate):
        fraction = divide(missing.sum(), sums.weight.sum(axis=(1, 2))[pairs])
        return _bound_by_fraction(fraction, fraction, is_proportion=False)
    assert measure.rate_terms is not None
    assert estimate.weight is not None
    class_index = _get_class_index(sums, measure, target)
    selected, rejected = missing[class_index], np.delete(missing, class_index, axis=0).sum(axis=0)
    # With more than two classes, an incorrect decision for another class can be a false or a true negative.
    true_negatives = rejected[CORRECT] + (rejected[INCORRECT] if sums.layout.class_count > 2 else 0)
    correct, labelled = missing[:, CORRECT].sum(), missing[:, [INCORRECT, CORRECT]].sum()
    counts = (
        selected[CORRECT],
        selected[INCORRECT],
        rejected[INCORRECT],
        true_negatives,
        selected.sum(),
        correct,
        labelled,
    )
    numerator, denominator = measure.rate_terms(Confusion(*counts, missing.sum()))
    return _bound_rate(
        estimate.estimate.value[pairs],
        estimate.weight[pairs],
        [(numerator, numerator), (0 * numerator, denominator - numerator)],
    )


def bound_unmatched_rows(measure: MeasureSpec, estimate: MeasureEstimate, pairs: IntArray) -> dict[ReasonCode, Shift]:
    """Return the shifts for strata that lack one group of a pair, and for incomplete counterfactual pairs."""
    fractions = {ReasonCode.UNMATCHED_STRATA: np.tile(estimate.estimate.compute_unmatched_fraction(*pairs), (2, 1))}
    if estimate.incomplete_fraction is not None:
        fractions[ReasonCode.INCOMPLETE_PAIRS] = estimate.incomplete_fraction[pairs]
    is_proportion = measure.unit == "share" and estimate.weight is not None
    return {
        code: _bound_by_fraction(
            fraction, np.array(estimate.estimate.get_pair_values(*pairs)), is_proportion=is_proportion
        )
        for code, fraction in fractions.items()
        if (fraction > 0).any()
    }
