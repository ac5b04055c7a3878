"""`MonitoredCheck`: one check followed over the periods by a sequential test, on the observed rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand._analysis.disparity import find_reversed_pairs
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.group_comparisons import GroupComparison
from evenhand._analysis.series import Series
from evenhand._analysis.verdicts import build_verdict_cells, get_limits, get_pair_reasons, to_additive_scale
from evenhand._measures.base import MIN_CLUSTERS
from evenhand._measures.classification import FAVOURABLE_RATE
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._schema.tables import AlarmRow, CumulativeRow, PeriodRow, VerdictCells
from evenhand._stats.intervals import ProportionEstimate, compute_critical_value
from evenhand._stats.sequential import (
    EFFECT_SIZES,
    compute_binomial_log_e_values,
    compute_normal_log_e_values,
    detect_alarms,
)
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide, to_json_number
from evenhand._utils.text import format_group_name

# A z-score is derived from the interval at this level, so that it reflects the interval's skew.
_Z_SCORE_ALPHA = 0.01
# A ratio's z-score is used if the smaller group can expect this many events, or half as many at a common rate.
_MIN_EXPECTED_EVENTS, _COMMON_RATE = 10, 0.25
# This fraction of the error rate is reserved for groups that appear later, and as much for the default ratio.
_RESERVED_FRACTION = 0.1
# Periods with these reasons still update the e-process: skipping zero-event periods would be a selection bias.
_UPDATING_REASONS = (
    ReasonCode.CONSTANT_DECISIONS,
    ReasonCode.NO_TRUE_POSITIVES,
    ReasonCode.LABELS_MISSING_BY_DECISION,
)


@dataclass
class MonitoredCheck:
    """Arrays have the axes (period, side, pair). A side is a tolerance limit that can be crossed: 0 lower, 1 upper.

    Attributes:
        cumulative: The check on all periods together.
        series: The estimates of each period.
    """

    cumulative: GroupComparison
    series: Series

    def __post_init__(self) -> None:
        first_periods = self.series.first_periods
        self.i, self.j = self.cumulative.list_pairs(np.flatnonzero(first_periods < len(self.series.names)))
        # The period from which each pair is monitored.
        self.starts: IntArray = np.maximum(first_periods[self.i], first_periods[self.j])
        self.sides = np.flatnonzero(
            np.isfinite(get_limits(self.cumulative.check, self.cumulative.better_direction))
        ).tolist()
        self.limits = self.cumulative.get_pair_limits(self.j)
        self.periods = [self._compare(estimates) for estimates in self.series.periods]

    def _compare(self, estimates: GroupEstimates) -> GroupComparison:
        return replace(self.cumulative, estimates=estimates)

    @property
    def is_default_ratio(self) -> bool:
        return self.cumulative.measure is FAVOURABLE_RATE and self.cumulative.finding != "check"

    @cached_property
    def denominators(self) -> FloatArray:
        """Each group's cumulative rows in the measure's denominator, before each period and after the last."""
        row_counts = self.series.align_groups([comparison.estimate.n for comparison in self.periods])
        return np.cumsum(np.vstack([np.zeros_like(row_counts[0]), row_counts]), axis=0)

    @cached_property
    def evidence(self) -> FloatArray:
        """The log-likelihood ratios, as (period, side, pair, effect size).

        A pair's periods are pooled until both of its denominators suffice, and then count as one. Ranks are not pooled.
        """
        evidence = np.zeros((len(self.periods), len(self.sides), len(self.i), len(EFFECT_SIZES)))
        pending_since, totals = self.starts.copy(), np.zeros((2, len(self.i)))
        for period, comparison in enumerate(self.periods):
            if self.cumulative.measure.requires_ranks:
                pending_since = np.maximum(pending_since, period)
            for first in np.unique(pending_since[pending_since <= period]).tolist():
                row_counts = self.denominators[period + 1] - self.denominators[first]
                has_enough_rows = np.minimum(row_counts[self.i], row_counts[self.j]) >= MIN_CLUSTERS
                if not len(pairs := np.flatnonzero((pending_since == first) & has_enough_rows)):
                    continue
                pooled = comparison if first == period else self._compare(self.series.pool_range(first, period))
                i, j = self.series.find_indices(pooled.estimates)[[self.i[pairs], self.j[pairs]]]
                if (is_updated := _find_updated_pairs(pooled, i, j)).any():
                    pairs = pairs[is_updated]
                    by_side, totals[:, pairs] = _compute_evidence(
                        pooled, i[is_updated], j[is_updated], self.limits[:, pairs], totals[:, pairs]
                    )
                    evidence[period][:, pairs] = by_side[self.sides]
                    pending_since[pairs] = period + 1
        return evidence

    def detect_alarms(self, horizon: int, alphas: FloatArray, independent_periods: int | None) -> BoolArray:
        """Return whether each alarm has been raised, given the error rate of a side that starts in each period."""
        return detect_alarms(self.evidence, horizon, alphas[self.starts], independent_periods)

    def _describe_pair(self, group: int, reference: int, cells: VerdictCells) -> CumulativeRow:
        cumulative_estimates = self.cumulative.estimates
        row: CumulativeRow = {
            **cumulative_estimates.build_subject_cells(self.cumulative.measure.name, group),
            "reference": cumulative_estimates.names[reference],
            "form": self.cumulative.form,
            "class": self.cumulative.class_name,
            **cells,
        }
        return cumulative_estimates.add_output_name(row)

    def list_alarm_rows(self, is_raised: BoolArray) -> Iterator[AlarmRow]:
        """Yield a row for each alarm, with its gap over the periods that raised it, standardised by period."""
        series, cumulative_estimates, by_range = (
            self.series,
            self.cumulative.estimates,
            dict[tuple[int, int], GroupComparison](),
        )
        for side, pair in np.argwhere(is_raised[-1]).tolist():
            first = period = int(is_raised[:, side, pair].argmax())
            while first > self.starts[pair] and self.evidence[first - 1, side, pair, 1] >= 0:
                first -= 1
            while first < period and not self.periods[first].estimate.n.any():
                first += 1
            if (first, period) not in by_range:
                by_range[first, period] = self._compare(series.standardise(range(first, period + 1)))
            comparison, i, j = by_range[first, period], self.i[[pair]], self.j[[pair]]
            limit_low, limit_high = self.limits[:, pair]
            if find_reversed_pairs(comparison, i, j)[0]:
                i, j = j, i
                limit_low, limit_high = (
                    (1 / limit_high, 1 / limit_low) if comparison.form == "ratio" else (limit_low, limit_high)
                )
            (value,), (reference_value,) = comparison.estimate.estimate.get_pair_values(i, j)
            yield {
                **cumulative_estimates.build_subject_cells(comparison.measure.name, i[0]),
                "reference": cumulative_estimates.names[j[0]],
                "form": comparison.form,
                "class": comparison.class_name,
                "output": cumulative_estimates.output,
                "period": series.names[period],
                "since": series.names[first],
                "value": to_json_number(value),
                "reference_value": to_json_number(reference_value),
                "estimate": to_json_number(
                    comparison.estimate.estimate.compute_gap(comparison.form, i, j, _Z_SCORE_ALPHA).estimate[0]
                ),
                "limit_low": to_json_number(limit_low),
                "limit_high": to_json_number(limit_high),
                "worse_off": cumulative_estimates.names[i[0]]
                if comparison.better_direction and not comparison.is_favourable_error
                else None,
            }

    def list_cumulative_rows(self, alpha: float) -> Iterator[CumulativeRow]:
        """Yield each pair's gap over all periods, standardised by period."""
        i, j = self.cumulative.list_pairs(self.cumulative.estimates.compared)
        standardised = _build_cells(
            self._compare(self.series.standardised), i, j, self.cumulative.get_pair_limits(j), alpha
        )
        for group, reference, cells in zip(i, j, standardised, strict=True):
            yield self._describe_pair(group, reference, cells)

    def list_period_rows(self, is_raised: BoolArray, alpha: float) -> Iterator[PeriodRow]:
        """Yield each pair's gap in each period since it has been monitored."""
        names = self.cumulative.estimates.names
        for period, (name, comparison) in enumerate(zip(self.series.names, self.periods, strict=True)):
            indices = self.series.find_indices(comparison.estimates)
            present = np.flatnonzero((indices[self.i] >= 0) & (indices[self.j] >= 0))
            cells = _build_cells(
                comparison, indices[self.i[present]], indices[self.j[present]], self.limits[:, present], alpha
            )
            by_pair = dict(zip(present.tolist(), cells, strict=True))
            row_counts = self.denominators[period + 1] - self.denominators[period]
            for pair in np.flatnonzero(self.starts <= period).tolist():
                group, reference = self.i[pair], self.j[pair]
                if pair not in by_pair:
                    absent = format_group_name(names[group if indices[group] < 0 else reference])
                    reason = str(Reason(ReasonCode.NO_ROWS, {"rows": "rows"}, subject=absent))
                    by_pair[pair] = VerdictCells(
                        estimate=None, low=None, high=None, verdict="not_assessable", reason=reason
                    )
                yield {
                    "period": name,
                    **self._describe_pair(group, reference, by_pair[pair]),
                    "alarm": bool(is_raised[period, :, pair].any()),
                    "n": round(row_counts[group] + row_counts[reference]),
                }


def _build_cells(
    comparison: GroupComparison, i: IntArray, j: IntArray, limits: FloatArray, alpha: float
) -> list[VerdictCells]:
    """Return the pointwise interval and verdict of some pairs."""
    interval = comparison.estimate.estimate.compute_gap(comparison.form, i, j, alpha)
    reasons = get_pair_reasons(comparison.estimates.names, comparison.estimate.reasons, i, j)
    is_applicable = comparison.estimates.is_applicable(comparison.measure)
    worst_case = comparison.compute_worst_case(i, j).widen(interval, comparison.form) if is_applicable else None
    return build_verdict_cells(interval, reasons, comparison.check, comparison.better_direction, worst_case, limits)


def _find_updated_pairs(comparison: GroupComparison, i: IntArray, j: IntArray) -> BoolArray:
    """Return a mask of the pairs that update the e-process."""
    is_valid = np.array([reason is None or reason.code in _UPDATING_REASONS for reason in comparison.estimate.reasons])
    has_common_stratum = comparison.estimate.estimate.compute_unmatched_fraction(i, j) < 1 - 1e-9
    return np.asarray(is_valid[i] & is_valid[j] & has_common_stratum)


def _compute_evidence(
    comparison: GroupComparison, i: IntArray, j: IntArray, limits: FloatArray, totals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the (side, pair, effect size) evidence that gaps are outside the limits, and the updated `totals`.

    `totals` has each pair's events and rows so far. Where they show that events are rare, an exact test is used.
    """
    # A side with no limit is not monitored, so any finite number serves.
    limits = np.where(np.isfinite(limits), limits, 1)
    evidence = compute_normal_log_e_values(_compute_z_scores(comparison, i, j, limits))
    estimate = comparison.estimate.estimate
    if comparison.form != "ratio" or not isinstance(estimate, ProportionEstimate):
        return evidence, totals
    rows = np.where(estimate.has_few_events, divide(1, estimate.max_row_influence), estimate.effective_n)
    events, (limit_low, limit_high) = estimate.value * rows, limits
    totals = totals + np.array([events[i] + events[j], rows[i] + rows[j]])
    rate = totals[0] / totals[1]
    min_events = np.where(rate < _COMMON_RATE, _MIN_EXPECTED_EVENTS, _MIN_EXPECTED_EVENTS / 2)
    smaller_row_counts: FloatArray = np.minimum(rows[i], rows[j])
    is_rare = rate * smaller_row_counts < min_events
    exact = [
        compute_binomial_log_e_values(events[j], events[i], rows[j] / (rows[j] + limit_low * rows[i])),
        compute_binomial_log_e_values(events[i], events[j], limit_high * rows[i] / (limit_high * rows[i] + rows[j])),
    ]
    return np.where(is_rare[:, None], exact, evidence), totals


def _compute_z_scores(comparison: GroupComparison, i: IntArray, j: IntArray, limits: FloatArray) -> FloatArray:
    """Return the (side, pair) number of standard errors by which each gap is beyond each limit."""
    interval = comparison.estimate.estimate.compute_gap(comparison.form, i, j, _Z_SCORE_ALPHA)
    estimate, low, high = to_additive_scale(comparison.form, np.array(interval))
    limit_low, limit_high = to_additive_scale(comparison.form, limits)
    with np.errstate(invalid="ignore"):
        z = np.array([divide(limit_low - estimate, high - estimate), divide(estimate - limit_high, estimate - low)])
        # A ratio of 0 has no logarithm, so it is measured on its own scale, and an infinite one by its inverse.
        z = np.where(np.isneginf(estimate), [[1], [-1]] * divide(limits, interval.high), z)
        z = np.where(np.isposinf(estimate), [[-1], [1]] * divide(interval.low, limits), z)
    return compute_critical_value(_Z_SCORE_ALPHA) * z


def allocate_error_rates(checks: Sequence[MonitoredCheck], alpha: float) -> list[FloatArray]:
    """Return, for each check, the error rate of one side of a pair that is monitored from each period on.

    The pairs of the first period share all but the reserves, and the k-th later batch gets 1 / (k (k + 1)) of one
    reserve. The default ratios share the other reserve in the same way.
    """
    period_count, rates = len(checks[0].series.names), {}
    fractions = {
        False: (1 - 2 * _RESERVED_FRACTION, _RESERVED_FRACTION),
        True: (_RESERVED_FRACTION / 2, _RESERVED_FRACTION / 2),
    }
    for is_default_ratio, (first_fraction, later_fraction) in fractions.items():
        side_counts = np.zeros(period_count)
        for check in checks:
            if check.is_default_ratio == is_default_ratio:
                side_counts += np.bincount(check.starts, minlength=period_count) * len(check.sides)
        batch = np.cumsum(side_counts > 0) - 1
        batch_fractions = np.where(batch <= 0, first_fraction, divide(later_fraction, batch * (batch + 1)))
        rates[is_default_ratio] = alpha * batch_fractions / np.maximum(side_counts, 1)
    return [rates[check.is_default_ratio] for check in checks]
