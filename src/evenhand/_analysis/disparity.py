"""`DisparityTest`, a row of the table of tests, and the selection of each group's row among its pairs.

`exceeds` needs one pair outside the limits by intervals that hold over the whole family (Bonferroni). `within` needs
every pair inside them, which is an intersection-union test and needs no adjustment (Berger 1982).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from evenhand._analysis.group_comparisons import GroupComparison
from evenhand._analysis.verdicts import (
    EXCEEDS,
    INCONCLUSIVE,
    NOT_ASSESSABLE,
    VERDICTS,
    WITHIN,
    Limits,
    classify_intervals,
    compute_excess,
    get_limits,
    get_pair_reasons,
    snap_to_limits,
    to_additive_scale,
)
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._schema.check import ToleranceBounds, Verdict
from evenhand._schema.tables import GroupNames, TestRow, UnassessedRow
from evenhand._stats.intervals import Interval
from evenhand._stats.pairs import MIN_GROUPS_TO_SCREEN, Criterion, screen_pairs, sort_pairs
from evenhand._stats.t_intervals import MeanEstimate
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide, to_json_number


@dataclass(frozen=True, kw_only=True)
class DisparityTest:
    """One row of the table of tests. NaN is undefined, and an infinite limit is unbounded.

    Attributes:
        comparison: What was tested.
        kind: What `estimate` is: a gap, the growth of a gap's size from a baseline model, or a loss in performance.
        model: The name of the model that was tested.
        group: The group that is worse off, or has the lower value if the measure has no better direction. Against
            a reference, it is the non-reference group. If one group is too small for "within", it is that group.
        reference: The other group, or None if `group` cannot be assessed.
        confidence: The level of the interval from `low` to `high`, which decides the verdict.
        reason: Why the row is not assessable, or why its interval was widened.
        excludes_parity: Whether the gap's Bonferroni-adjusted interval excludes a difference of 0 or a ratio of 1.
            That interval may differ from (`low`, `high`).
        before: For a growth, a loss or a gain from ensembling: the gap or the performance of the baseline or of the
            members. `after` is that of the tested model.
        finding: The code of the finding that summarizes it, if not the comparison's.
        by: For a subgroup, the columns of its conditions. Its reference is then all other rows.
    """

    comparison: GroupComparison
    kind: Literal["gap", "growth", "loss"] = "gap"
    model: str
    group: GroupNames
    reference: GroupNames | None = None
    value: float = np.nan
    reference_value: float = np.nan
    n: float = 0
    reference_n: float = np.nan
    estimate: float = np.nan
    low: float = np.nan
    high: float = np.nan
    confidence: float = np.nan
    limits: ToleranceBounds
    reason: Reason | None = None
    excludes_parity: bool = False
    before: float = np.nan
    after: float = np.nan
    finding: str | None = None
    by: list[str] | None = None

    @cached_property
    def verdict(self) -> Verdict:
        """The verdict, which depends on the interval and the limits alone."""
        return VERDICTS[classify_intervals(self.low, self.high, self.limits).item()]

    @property
    def is_unassessed(self) -> bool:
        """Whether the data could not have shown `within`, whatever the gap."""
        is_undersized = self.reason is not None and self.reason.can_exceed
        return self.verdict == "not_assessable" or (self.verdict == "inconclusive" and is_undersized)

    def to_row(self) -> TestRow:
        """Return the row as it is stored."""
        comparison = self.comparison
        return {
            "measure": comparison.name,
            "form": comparison.form,
            "by": self.by or list(comparison.estimates.by),
            "class": comparison.class_name,
            "output": comparison.estimates.output,
            "model": self.model,
            "stratum": comparison.stratum,
            "periods": comparison.periods,
            "group": self.group,
            "reference": self.reference,
            "value": to_json_number(self.value),
            "reference_value": to_json_number(self.reference_value),
            "n": round(self.n),
            "reference_n": None if np.isnan(self.reference_n) else round(self.reference_n),
            "estimate": to_json_number(self.estimate),
            "low": to_json_number(self.low),
            "high": to_json_number(self.high),
            "confidence": to_json_number(self.confidence),
            "limit_low": to_json_number(self.limits[0]),
            "limit_high": to_json_number(self.limits[1]),
            "verdict": self.verdict,
            "reason_code": self.reason.code.value if self.reason else None,
            "required": comparison.required,
            "reason": str(self.reason) if self.reason else None,
            "kind": self.kind,
            "finding": self.finding or comparison.finding,
            "check": comparison.check.name,
            "before": to_json_number(self.before),
            "after": to_json_number(self.after),
        }


def list_unassessed_rows(tests: Sequence[DisparityTest]) -> list[UnassessedRow]:
    """Return the `unassessed` table: the required tests whose verdict could not be "within", whatever the gap."""
    return [
        test.comparison.estimates.add_output_name(
            UnassessedRow(
                {
                    "measure": test.comparison.name,
                    "by": list(test.comparison.estimates.by),
                    "group": test.group,
                    "class": test.comparison.class_name,
                    "model": test.model,
                    "periods": test.comparison.periods,
                    "reason": str(test.reason and replace(test.reason, subject="")),
                }
            )
        )
        for test in tests
        if test.is_unassessed and test.comparison.required
    ]


def list_unassessable_tests(
    comparison: GroupComparison, reasons: Sequence[Reason | None], model: str, limits: ToleranceBounds
) -> Iterator[DisparityTest]:
    """Yield a row for each compared group that has no interval, given each group's `reasons`."""
    estimates, groups = comparison.estimates, comparison.estimates.compared.tolist()
    if len(groups) < 2:
        groups, reasons = groups or range(len(estimates)), [Reason(ReasonCode.NO_OTHER_GROUP)] * len(estimates)
    for group in groups:
        if (reason := reasons[group]) and not reason.can_exceed:
            row_count = comparison.estimate.n[group]
            yield DisparityTest(
                comparison=comparison,
                model=model,
                group=estimates.names[group],
                n=row_count,
                limits=limits,
                reason=reason,
            )


def find_reversed_pairs(comparison: GroupComparison, i: IntArray, j: IntArray) -> BoolArray:
    """Return a mask of the pairs whose second group is the worse off, and so belongs first in a row."""
    if comparison.check.against == "reference":
        return np.zeros(len(i), dtype=bool)
    first, second = comparison.estimate.estimate.get_pair_values(i, j)
    # A user's check is of the error rate itself, regardless of whether the error is favourable.
    is_inverted = comparison.is_favourable_error and comparison.finding != "check"
    is_higher_worse = (
        comparison.better_direction is not None and (comparison.better_direction == "lower") != is_inverted
    )
    return np.asarray(first < second if is_higher_worse else first > second)


def select_pair_per_group(group_indices: IntArray, verdicts: IntArray, sizes: FloatArray) -> IntArray:
    """Return the index of each group's pair with the most severe verdict, with ties broken by the largest size."""
    order = np.lexsort((-np.fmax(sizes.round(12), -np.inf), verdicts))
    first_indices = np.unique(group_indices[order], return_index=True)[1]
    return order[np.sort(first_indices)]


def _invert_gaps(form: str, gaps: FloatArray) -> FloatArray:
    """Return gaps or limits with their two groups swapped."""
    return divide(1, gaps).round(14) if form == "ratio" else -gaps


def _widen_undersized_pairs(interval: Interval, is_undersized: BoolArray, form: str, limits: FloatArray) -> Interval:
    """Make one confidence limit of each undersized pair infinite, so that its verdict cannot be "within"."""
    is_below_parity = to_additive_scale(form, interval.estimate) < 0
    drops_low = is_below_parity if np.isfinite(limits).all() else np.isfinite(limits[0])
    low = np.where(is_undersized & drops_low, -np.inf, interval.low)
    high = np.where(is_undersized & np.logical_not(drops_low), np.inf, interval.high)
    return Interval(interval.estimate, low, high)


def select_deciding_intervals(
    pointwise: Interval, observed: Interval, widened: Interval, limits: Limits
) -> tuple[Interval, IntArray]:
    """Return the interval that each row shows, and its index in `VERDICTS`.

    Args:
        pointwise: The unadjusted intervals, widened for missing data. They decide `within`.
        observed: The adjusted intervals on the observed rows. They decide `exceeds`.
        widened: The adjusted intervals, widened for missing data, which every other row shows.
        limits: The tolerance limits.
    """
    pointwise, observed, widened = (snap_to_limits(interval, limits) for interval in (pointwise, observed, widened))
    is_within = classify_intervals(pointwise.low, pointwise.high, limits) == WITHIN
    exceeds = classify_intervals(observed.low, observed.high, limits) == EXCEEDS
    estimate, *bounds = np.where(is_within, pointwise, np.where(exceeds, observed, widened))
    verdicts = classify_intervals(bounds[0], bounds[1], limits)
    return Interval(estimate, *np.where(verdicts == NOT_ASSESSABLE, np.nan, bounds)), verdicts


def _decide_pairs(
    comparison: GroupComparison, pairs: IntArray, alpha: float, adjusted_alpha: float
) -> tuple[Interval, IntArray, BoolArray]:
    """Return each pair's deciding interval, its verdict index, and whether its adjusted interval excludes parity."""
    (i, j), form, estimate = pairs, comparison.form, comparison.estimate
    limits, worst_case = comparison.get_pair_limits(j), comparison.compute_worst_case(i, j)
    has_reason = np.array([reason is not None for reason in estimate.reasons])
    is_undersized = has_reason[i] | has_reason[j]

    def compute_interval(level: float) -> Interval:
        interval = estimate.estimate.compute_gap(form, i, j, level)
        # 0 / 0, or no common stratum.
        interval = Interval(interval.estimate, *np.where(np.isnan(interval.estimate), np.nan, interval[1:]))
        return _widen_undersized_pairs(interval, is_undersized, form, limits) if has_reason.any() else interval

    observed = compute_interval(adjusted_alpha)
    pointwise = worst_case.widen(compute_interval(alpha), form)
    widened, parity = worst_case.widen(observed, form), 1 if form == "ratio" else 0
    interval, verdicts = select_deciding_intervals(pointwise, observed, widened, limits)
    return interval, verdicts, (verdicts == EXCEEDS) | (widened.low > parity) | (widened.high < parity)


def find_pair_reasons(comparison: GroupComparison, pairs: IntArray, verdicts: IntArray) -> list[Reason | None]:
    """Return why each of some (2, pair) groups has no interval, or why its interval was widened."""
    (i, j), estimate, raw = pairs, comparison.estimate, comparison.without_strata().estimate.estimate
    reasons = get_pair_reasons(comparison.estimates.names, estimate.reasons, i, j)
    for index in np.flatnonzero(estimate.estimate.compute_unmatched_fraction(i, j) > 1 - 1e-9).tolist():
        reasons[index] = Reason(ReasonCode.NO_COMMON_STRATUM)
    if all(reasons):
        return reasons
    worst_case = comparison.compute_worst_case(i, j)
    member_fractions = raw.compute_member_fraction(i, j) if isinstance(raw, MeanEstimate) else np.zeros(len(i))
    for index, verdict in enumerate(verdicts.tolist()):
        if reasons[index]:
            continue
        if cause := worst_case.get_cause(index):
            reasons[index] = Reason(ReasonCode.OBSERVED_ROWS if verdict == EXCEEDS else cause)
        elif verdict == NOT_ASSESSABLE:
            is_zero = not np.any(estimate.estimate.get_pair_values(i[[index]], j[[index]]))
            is_zero_by_zero = comparison.form == "ratio" and is_zero
            reasons[index] = Reason(ReasonCode.DIVISION_BY_ZERO if is_zero_by_zero else ReasonCode.NO_INTERVAL)
        elif member_fractions[index] > 0.5:
            reasons[index] = Reason(ReasonCode.MEMBER_VARIANCE)
    return reasons


def build_pair_tests(
    comparison: GroupComparison,
    pairs: IntArray,
    interval: Interval,
    limits: Limits,
    is_reversed: BoolArray,
    *,
    model: str,
    growth: FloatArray | None = None,
    **columns: Sequence[Any],
) -> list[DisparityTest]:
    """Return a row for each of some (2, pair) groups.

    Args:
        comparison: The check and the estimates.
        pairs: The groups, in the order that `interval` and `limits` compare them.
        interval: The deciding intervals.
        limits: The tolerance limits.
        is_reversed: A mask of the pairs whose row has the two groups swapped.
        model: The model's name in the rows.
        growth: If `interval` is that of the growth of each gap, the gaps before and after, of shape (2, pair).
        columns: Other fields of `DisparityTest`, each with a value for every pair.
    """
    estimates, estimate, form = comparison.estimates, comparison.estimate, comparison.form
    changes = np.full(pairs.shape, np.nan) if growth is None else growth
    if growth is None and comparison.baseline is not None:
        by_model = (
            estimates.estimate(comparison.measure, compared, comparison.target).estimate
            for compared in (comparison.baseline, comparison.model)
        )
        changes = np.array([np.subtract(*compared.get_pair_values(*pairs)) for compared in by_model])
    values, gaps = np.array(estimate.estimate.get_pair_values(*pairs)), np.array(interval)
    # Each pair's confidence limits and tolerance limits, with axes (kind of limit, side, pair).
    bounds = np.array([gaps[1:], np.broadcast_to(np.reshape(limits, (2, -1)), pairs.shape)])
    if is_reversed.any():
        pairs, values = np.where(is_reversed, pairs[::-1], pairs), np.where(is_reversed, values[::-1], values)
        changes = np.where(is_reversed, _invert_gaps(form, changes), changes)
        if growth is None and not estimate.estimate.is_absolute:
            # The inverse of an unbounded limit of a ratio is unbounded too.
            inverse = np.where(np.isinf(bounds), -bounds, _invert_gaps(form, bounds))[:, ::-1]
            bounds = np.where(is_reversed, inverse, bounds)
            gaps = np.where(is_reversed, _invert_gaps(form, gaps), gaps)
    names = ("value", "reference_value", "n", "reference_n", "estimate", "low", "high", "before", "after")
    columns |= dict(
        zip(names, np.concatenate([values, estimate.n[pairs], gaps[:1], bounds[0], changes]).tolist(), strict=True)
    )
    columns["group"], columns["reference"] = ([estimates.names[group] for group in side] for side in pairs.tolist())
    columns["limits"] = list(zip(*bounds[1].tolist(), strict=True))
    kind: Literal["gap", "growth"] = "gap" if growth is None else "growth"
    return [
        DisparityTest(comparison=comparison, kind=kind, model=model, **dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    ]


def _find_first_groups(comparison: GroupComparison, pairs: IntArray, verdicts: IntArray) -> IntArray:
    """Return the group whose row each pair can be: the worse off, unless the other prevents a verdict.

    That is the undersized group or, in a pair with no interval, the group that has more such pairs. The other group's
    row then does not depend on that pair.
    """
    reasons, has_no_interval = comparison.estimate.reasons, verdicts == NOT_ASSESSABLE
    is_reversed = find_reversed_pairs(comparison, *pairs)
    if comparison.check.against != "reference" and (any(reasons) or has_no_interval.any()):
        pair_counts = np.bincount(pairs[:, has_no_interval].ravel(), minlength=len(reasons))
        is_undersized = np.array([reason is not None for reason in reasons])
        first, second = len(reasons) * is_undersized[pairs] + has_no_interval * pair_counts[pairs]
        is_reversed = np.where((first != second) & (verdicts != EXCEEDS), second > first, is_reversed)
    return np.where(is_reversed, pairs[1], pairs[0])


def _list_candidate_pairs(comparison: GroupComparison, alpha: float, adjusted_alpha: float) -> IntArray:
    """Return (2, pair) groups that include each group's most severe pair. With few groups, they are all pairs."""
    groups, estimate, form = comparison.groups, comparison.estimate.estimate, comparison.form
    if (
        len(groups) < MIN_GROUPS_TO_SCREEN
        or comparison.check.against == "reference"
        or comparison.estimates.can_have_missing_rows
        or not (adjusted := estimate.compute_brackets(form, adjusted_alpha))
        or not (pointwise := estimate.compute_brackets(form, alpha))
    ):
        return np.array(comparison.pairs)

    def list_pairs(is_kept: BoolArray, *criteria: Criterion) -> IntArray:
        return np.array(comparison.put_reference_second(*screen_pairs(groups, is_kept, criteria)))

    # A group's largest gap is with the highest or the lowest group, among the undersized groups or among the others,
    # or it is with the reference group, as limits are directed.
    (value, low, high), is_kept = adjusted.inner, adjusted.is_unbounded | pointwise.is_unbounded
    is_kept[comparison.estimates.reference] = True
    is_undersized = np.array([reason is not None for reason in comparison.estimate.reasons])
    bounded = groups[~is_kept[groups]]
    for subset in filter(len, (bounded[is_undersized[bounded]], bounded[~is_undersized[bounded]])):
        is_kept[subset] = (value[subset] <= value[subset].min() + 1e-9) | (value[subset] >= value[subset].max() - 1e-9)
    min_limit = np.abs(to_additive_scale(form, np.array(get_limits(comparison.check, None)))).min()
    pairs = list_pairs(is_kept, (low, high, min_limit))

    # No other pair can exceed, so it matters only to a group whose largest gap is within, or is another group's row.
    interval, verdicts, _ = _decide_pairs(comparison, pairs, alpha, adjusted_alpha)
    first_groups = _find_first_groups(comparison, pairs, verdicts)
    excess = compute_excess(comparison.form, interval.estimate, comparison.get_pair_limits(pairs[1]))
    largest = select_pair_per_group(first_groups, 1 * (verdicts == NOT_ASSESSABLE), excess)
    is_incomplete, is_exceeding = np.zeros((2, len(is_kept)), dtype=bool)
    is_exceeding[pairs[:, verdicts == EXCEEDS]] = True
    is_incomplete[first_groups[largest[verdicts[largest] == WITHIN]]] = True
    is_incomplete |= is_undersized & is_exceeding
    if not is_incomplete.any():
        return pairs
    others = list_pairs(is_undersized, (pointwise.outer.high, pointwise.outer.low, min_limit))
    others = others[:, is_incomplete[_find_first_groups(comparison, others, np.full(others.shape[1], INCONCLUSIVE))]]
    first, second = np.hstack([pairs, others])
    return np.array(comparison.put_reference_second(*sort_pairs(first, second, len(is_kept))))


def run_tests(
    comparison: GroupComparison, alpha: float, family_size: float, model: str | None = None
) -> list[DisparityTest]:
    """Return the rows of one comparison: each group's most severe pair among the groups that are better off.

    Args:
        comparison: The check and the estimates.
        alpha: One minus the confidence level.
        family_size: The Bonferroni divisor of `alpha`, for every row that is not within.
        model: The model's name in the rows. Default: that of `comparison.model`.
    """
    model = model or comparison.model.name
    limits, reasons = get_limits(comparison.check, comparison.better_direction), comparison.estimate.reasons
    unassessable = list(list_unassessable_tests(comparison, reasons, model, limits))
    if not comparison.pair_count:
        return unassessable
    adjusted_alpha = alpha / max(family_size, 1)
    pairs = _list_candidate_pairs(comparison, alpha, adjusted_alpha)
    interval, verdicts, excludes_parity = _decide_pairs(comparison, pairs, alpha, adjusted_alpha)
    first_groups = _find_first_groups(comparison, pairs, verdicts)
    excess = compute_excess(comparison.form, interval.estimate, comparison.get_pair_limits(pairs[1]))
    rows = select_pair_per_group(first_groups, verdicts, excess)
    pairs, verdicts = pairs[:, rows], verdicts[rows]
    tests = build_pair_tests(
        comparison,
        pairs,
        interval.take(rows),
        comparison.get_pair_limits(pairs[1]),
        first_groups[rows] != pairs[0],
        model=model,
        confidence=(1 - np.where(verdicts == WITHIN, alpha, adjusted_alpha)).tolist(),
        reason=find_pair_reasons(comparison, pairs, verdicts),
        excludes_parity=excludes_parity[rows].tolist(),
    )
    return [*tests, *unassessable]
