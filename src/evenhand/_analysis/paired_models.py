"""Two models on the same rows: the change in each gap and in performance, with paired intervals.

A gap's size is not differentiable at 0, so its growth is bounded through four linear quantities: |new| − |old| is
above the margin exactly if, for one sign s, both s·new − old and s·new + old are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand._analysis.contrasts import estimate_paired_sum, find_skewed_groups
from evenhand._analysis.disparity import (
    DisparityTest,
    build_pair_tests,
    find_pair_reasons,
    find_reversed_pairs,
    list_unassessable_tests,
    select_deciding_intervals,
    select_pair_per_group,
)
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.group_comparisons import GroupComparison
from evenhand._analysis.strata import StandardisedEstimates, expand_pair_estimates
from evenhand._analysis.verdicts import (
    AS_CHANGE,
    NOT_ASSESSABLE,
    VERDICTS,
    WITHIN,
    build_estimate_cells,
    disallow_exceeds_verdict,
    get_pair_reasons,
    to_additive_scale,
)
from evenhand._measures.base import MeasureEstimate
from evenhand._measures.counterfactual import ANSWER_SHIFT
from evenhand._measures.reasons import Reason, ReasonCode, select_most_restrictive
from evenhand._schema.check import ChangeVerdict, ToleranceBounds
from evenhand._schema.tables import DifferenceRow, ModelChangeRow
from evenhand._stats.intervals import Interval, SampleThresholdEstimate
from evenhand._stats.t_intervals import MeanEstimate, VarianceComponent, compute_between_run_component
from evenhand._utils.arrays import FloatArray, IntArray, divide, to_json_number


@dataclass(frozen=True)
class _Term:
    """A function of one model's value for each group: its value, and its slope for the delta method."""

    estimate: MeasureEstimate
    value: FloatArray
    slope: FloatArray

    @classmethod
    def from_estimate(cls, estimate: MeasureEstimate, form: str, factor: float) -> _Term:
        """Put the values, times `factor`, on the scale where gaps of this form are differences."""
        value = estimate.estimate.value
        if form != "ratio":
            return cls(estimate, factor * value, np.full(len(value), factor))
        # Continuity correction: a rate of 0 is replaced by 0.5 / effective_n.
        half_row = np.nan if estimate.effective_n is None else divide(0.5, estimate.effective_n)
        value = np.where(value > 0, value, half_row)
        return cls(estimate, factor * np.log(value), factor / value)


def _sum_terms(terms: Sequence[_Term], *, shared: bool) -> list[MeanEstimate]:
    """Add two terms. With a fitted threshold, there is one sum with it held fixed and one with it refitted."""
    estimates = [term.estimate for term in terms]
    # The change in each term if one row's binary outcome flips.
    flip_sizes = [
        np.abs(divide(term.slope, term.estimate.effective_n)) for term in terms if term.estimate.effective_n is not None
    ]
    components = [
        VarianceComponent(component.replicates * term.slope[:, None], component.df, component.is_shared)
        for term in terms
        if isinstance(base := term.estimate.estimate.base, MeanEstimate)
        for component in base.components[1:]
        # A comparison is conditional on the fitted members, so their training variance is excluded.
        if not component.gaps_only
    ]
    # The models are trained independently, so their runs are not paired.
    run_values = [
        term.estimate.member_values.mean(axis=2) * term.slope[:, None]
        for term in terms
        if term.estimate.member_values.ndim == 3
    ]
    components += [compute_between_run_component(values) for values in run_values if values.shape[1] > 1]
    variants = [[estimate.replicates for estimate in estimates]]
    if any(isinstance(estimate.estimate, SampleThresholdEstimate) for estimate in estimates):
        variants.append(
            [
                estimate.estimate.moving
                if isinstance(estimate.estimate, SampleThresholdEstimate)
                else estimate.replicates
                for estimate in estimates
            ]
        )
    # A group with no weight has infinite terms of opposite signs, whose sum is undefined.
    with np.errstate(invalid="ignore"):
        value = terms[0].value + terms[1].value
    df = np.minimum(estimates[0].df, estimates[1].df)
    flip_size, skewed_groups = np.max(flip_sizes, axis=0) if flip_sizes else None, find_skewed_groups(*estimates)
    scaled = (
        [replicates * term.slope[:, None] for replicates, term in zip(variant, terms, strict=True)]
        for variant in variants
    )
    return [
        estimate_paired_sum(value, variant, df, flip_size, components, is_shared=shared, skewed_groups=skewed_groups)
        for variant in scaled
    ]


def _add_intervals(weights: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Sum weighted intervals by interval arithmetic, for estimates whose covariance is unknown."""
    parts = [
        (weight * interval.estimate, *np.sort([weight * interval.low, weight * interval.high], axis=0))
        for weight, interval in zip(weights, intervals, strict=True)
        if weight
    ]
    return Interval(*np.sum(parts, axis=0))


def _compute_interval_hull(intervals: Sequence[Interval]) -> Interval:
    estimates, lows, highs = np.stack(intervals, axis=1)
    return Interval(estimates[0], lows.min(axis=0), highs.max(axis=0))


def get_one_sided_alpha(alpha: float, family_size: float) -> float:
    """Return the two-sided alpha that gives simultaneous lower limits. It is never above `alpha`."""
    return min(2 * alpha / family_size, alpha)


def classify_change(test: DisparityTest) -> ChangeVerdict:
    """Convert the verdict of a test of gap growth or performance loss to a `ChangeVerdict`.

    It is `better` if its interval is below the negated margin, and a gap has not changed sign and grown.
    """
    form = test.comparison.form
    if test.verdict != "within" or test.kind == "gap":
        return AS_CHANGE[test.verdict]
    high, margin, before, after = to_additive_scale(
        form, np.array([test.high, test.limits[1], test.before, test.after])
    )
    return "better" if high < -margin and (test.kind == "loss" or abs(after) < abs(before)) else "no_worse"


@dataclass
class PairedComparison:
    """One check on a baseline and on a challenger. With no grouping, it compares overall performance.

    Attributes:
        old: The check on the baseline.
        new: The check on the challenger.
        names: The two models' names.
    """

    old: GroupComparison
    new: GroupComparison
    names: tuple[str, str]

    @property
    def estimates(self) -> GroupEstimates:
        return self.old.estimates

    @cached_property
    def reasons(self) -> list[Reason | None]:
        """Why each group has no verdict. A change has no exact interval, so an undersized group is never "worse"."""
        reason_pairs = zip(self.old.estimate.reasons, self.new.estimate.reasons, strict=True)
        return [disallow_exceeds_verdict(select_most_restrictive(*reasons)) for reasons in reason_pairs]

    @cached_property
    def pairs(self) -> tuple[IntArray, IntArray]:
        return self.old.list_pairs(np.array([group for group in self.estimates.compared if not self.reasons[group]]))

    @cached_property
    def _scale(self) -> float:
        """The divisor of both models' gaps: for a standardised difference, the baseline's standard deviation."""
        if self.old.form != "standardised_difference":
            return 1.0
        estimate = self.old.without_strata().estimate.estimate.base
        assert isinstance(estimate, MeanEstimate)
        return estimate.deviation[0] or np.nan

    def compute_gaps(self, i: IntArray, j: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the baseline's gaps and the challenger's."""
        values = (comparison.estimate.estimate.get_pair_values(i, j) for comparison in (self.old, self.new))
        before, after = (
            divide(*pair) if self.old.form == "ratio" else np.subtract(*pair) / self._scale for pair in values
        )
        return before, after

    def _combine_gaps(self, new_weight: float, old_weight: float, i: IntArray, j: IntArray, alpha: float) -> Interval:
        """Return the interval of a weighted sum of the two models' gaps, on the additive scale."""
        comparisons, weights, form = (self.new, self.old), (new_weight, old_weight), self.old.form
        if self.old.measure is ANSWER_SHIFT:
            # The delta method does not apply, as a square root is not differentiable at 0.
            return _add_intervals(
                weights,
                [comparison.estimate.estimate.compute_difference(i, j, alpha / 2) for comparison in comparisons],
            )
        is_standardised, terms = isinstance(self.estimates, StandardisedEstimates), []
        for comparison, weight in zip(comparisons, weights, strict=True):
            estimate, first, second = expand_pair_estimates(comparison.estimate, i, j)
            if is_standardised:
                # Standardised values are not kept for each run, so the raw ones give the variance between runs.
                estimate = replace(
                    estimate, member_values=comparison.without_strata().estimate.member_values[np.append(i, j)]
                )
            terms.append(_Term.from_estimate(estimate, form, weight / self._scale))
        # The weights of the strata are common to both groups of a pair.
        sums = _sum_terms(terms, shared=self.estimates.layout.clustered or is_standardised)
        interval = _compute_interval_hull([total.compute_difference(first, second, alpha) for total in sums])
        has_zero = (
            np.array([comparison.estimate.estimate.get_pair_values(i, j) for comparison in comparisons]) == 0
        ).any(axis=(0, 1))
        if form != "ratio" or not has_zero.any():
            return interval
        # A rate of 0 has a very wide interval on the log scale. Its exact limits bound the ratio more closely.
        with np.errstate(divide="ignore", invalid="ignore"):
            exact = [
                Interval(*np.log(comparison.estimate.estimate.compute_gap(form, i, j, alpha / 2)))
                for comparison in comparisons
            ]
            _, low, high = _add_intervals(weights, exact)
        bounds = np.where(has_zero, [np.fmax(low, interval.low), np.fmin(high, interval.high)], interval[1:])
        return Interval(interval.estimate, *bounds)

    def compute_group_changes(self, form: str, sign: int, alpha: float) -> Interval:
        """Return the interval of each group's own change, times `sign`, on the additive scale of `form`."""
        if self.old.measure is ANSWER_SHIFT:
            return _add_intervals(
                (sign, -sign),
                [comparison.estimate.estimate.compute_interval(alpha / 2) for comparison in (self.new, self.old)],
            )
        terms = [
            _Term.from_estimate(self.new.estimate, form, sign),
            _Term.from_estimate(self.old.estimate, form, -sign),
        ]
        return _compute_interval_hull([total.compute_interval(alpha) for total in _sum_terms(terms, shared=False)])

    def compute_growth(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        """Return the interval of the growth in each gap's size, on the additive scale."""
        before = to_additive_scale(self.old.form, self.compute_gaps(i, j)[0])
        signs = old_signs = [1, -1]
        if self.old.check.against == "reference" and self.old.better_direction is not None:
            # Only the side on which a group is worse off counts, and a gap on the other side has the size 0.
            signs = [1 if self.old.better_direction == "lower" else -1]
            old_signs = [*signs, 0]
        by_sign = [np.min([self._combine_gaps(sign, -old, i, j, alpha) for old in old_signs], axis=0) for sign in signs]
        growth = np.max(by_sign, axis=0)
        # A one-sided gap cannot shrink by more than its size.
        return Interval(*(np.maximum(growth, -np.maximum(signs[0] * before, 0)) if len(signs) == 1 else growth))

    def _decide(
        self, pointwise: Interval, adjusted: Interval, i: IntArray, j: IntArray, margin: float
    ) -> tuple[Interval, IntArray, ToleranceBounds]:
        """Return the deciding intervals of a growth or a loss, their verdict indices, and the limits.

        The intervals are given on the additive scale. For a ratio they are returned as factors.
        """
        form = self.old.form
        widening = sum(
            comparison.compute_worst_case(i, j).compute_widening(form) for comparison in (self.old, self.new)
        )
        pointwise, widened = (
            Interval(bounds.estimate, bounds.low - widening, bounds.high + widening) for bounds in (pointwise, adjusted)
        )
        interval, verdicts = select_deciding_intervals(pointwise, adjusted, widened, (-np.inf, margin))
        if form != "ratio":
            return interval, verdicts, (-np.inf, margin)
        with np.errstate(over="ignore"):
            return Interval(*np.exp(interval)), verdicts, (-np.inf, float(np.exp(margin)))

    def _build_growth_tests(
        self, i: IntArray, j: IntArray, margin: float, alpha: float, family_size: float, *, per_group: bool
    ) -> list[DisparityTest]:
        """Return the rows of the pairs (i, j): all of them, or each group's most severe."""
        adjusted_alpha, (before, after) = get_one_sided_alpha(alpha, family_size), self.compute_gaps(i, j)
        pointwise = self.compute_growth(i, j, alpha)
        adjusted = pointwise if adjusted_alpha == alpha else self.compute_growth(i, j, adjusted_alpha)
        is_undefined = np.isnan(before) | np.isnan(after)
        pointwise, adjusted = (Interval(*np.where(is_undefined, np.nan, bounds)) for bounds in (pointwise, adjusted))
        interval, verdicts, limits = self._decide(pointwise, adjusted, i, j, margin)
        is_reversed = find_reversed_pairs(self.new, i, j) & per_group
        group_indices = np.where(is_reversed, j, i)
        rows = select_pair_per_group(group_indices, verdicts, interval.estimate) if per_group else np.arange(len(i))
        pairs, verdicts = np.array([i[rows], j[rows]]), verdicts[rows]
        reasons = find_pair_reasons(self.new, pairs, verdicts)
        for index in np.flatnonzero(np.isnan(before[rows])):
            (reasons[index],) = find_pair_reasons(self.old, pairs[:, [index]], verdicts[[index]])
        return build_pair_tests(
            self.new,
            pairs,
            interval.take(rows),
            limits,
            is_reversed[rows],
            model=self.names[1],
            growth=np.array([before[rows], after[rows]]),
            confidence=(1 - np.where(verdicts == WITHIN, alpha, adjusted_alpha)).tolist(),
            reason=reasons,
        )

    def run_growth_tests(self, margin: float, alpha: float, family_size: int) -> list[DisparityTest]:
        """Return each group's row in the table of tests: the growth of its gaps, against the margin."""
        limits = (-np.inf, float(np.exp(margin)) if self.old.form == "ratio" else margin)
        unassessable = list_unassessable_tests(self.new, self.reasons, self.names[1], limits)
        i, j = self.pairs
        tests = self._build_growth_tests(i, j, margin, alpha, family_size, per_group=True) if len(i) else ()
        return [*tests, *(replace(test, kind="growth") for test in unassessable)]

    def run_loss_test(self, margin: float, alpha: float, family_size: int) -> DisparityTest:
        """Return the row of an overall measure: how far the challenger's performance falls, against the margin."""
        form, overall = self.old.form, np.zeros(1, dtype=np.intp)
        test = DisparityTest(
            comparison=self.new,
            kind="loss",
            model=self.names[1],
            group=[],
            value=self.new.estimate.estimate.value[0],
            n=self.new.estimate.n[0],
            limits=(-np.inf, float(np.exp(margin)) if form == "ratio" else margin),
            reason=self.reasons[0],
            before=self.old.estimate.estimate.value[0],
            after=self.new.estimate.estimate.value[0],
        )
        if test.reason is not None:
            return test
        sign, adjusted_alpha = 1 if self.old.measure.better == "lower" else -1, alpha / family_size
        pointwise, adjusted = (self.compute_group_changes(form, sign, level) for level in (alpha, adjusted_alpha))
        ((estimate,), (low,), (high,)), (verdict,), _ = self._decide(pointwise, adjusted, overall, overall, margin)
        confidence = 1 - (alpha if verdict == WITHIN else adjusted_alpha)
        (reason,) = find_pair_reasons(self.new, np.array([overall, overall]), np.array([verdict]))
        return replace(test, estimate=estimate, low=low, high=high, confidence=confidence, reason=reason)

    def _describe_change(
        self, group: int, before: float, after: float, change: Interval, index: int, reason: Reason | None
    ) -> ModelChangeRow:
        is_withheld = reason is not None and reason.code is ReasonCode.LABELS_MISSING_BY_DECISION
        row: ModelChangeRow = {
            **self.estimates.build_subject_cells(self.old.measure.name, group),
            "class": self.old.class_name,
            "baseline": self.names[0],
            "model": self.names[1],
            "before": None if is_withheld else to_json_number(before),
            "after": None if is_withheld else to_json_number(after),
            **build_estimate_cells(change.take(np.array([index])), [reason])[0],
        }
        return self.estimates.add_output_name(row)

    def list_difference_rows(self, margin: float, alpha: float) -> Iterator[DifferenceRow]:
        """Yield the change in each group's gap from the reference, with a pointwise verdict."""
        (i, j), form = self.estimates.list_reference_pairs(), self.old.form
        if not (len(i) and self.estimates.is_applicable(self.old.measure)):
            return
        (before, after), change = self.compute_gaps(i, j), self._combine_gaps(1, -1, i, j, alpha)
        if form == "ratio":
            with np.errstate(invalid="ignore", over="ignore"):
                # The limits are on the log scale, where a ratio of 0 is undefined.
                start = np.where((before > 0) & (after > 0), before, np.nan)
                change = Interval(after - before, *(start * np.expm1(limit) for limit in change[1:]))
        reasons = get_pair_reasons(self.estimates.names, self.reasons, i, j)
        for index, test in enumerate(self._build_growth_tests(i, j, margin, alpha, 1, per_group=False)):
            reason = reasons[index] or (test.reason if test.verdict == VERDICTS[NOT_ASSESSABLE] else None)
            yield {
                **self._describe_change(i[index], before[index], after[index], change, index, reason),
                "reference": self.estimates.names[j[index]],
                "form": form,
                "verdict": "not_assessable" if reason else classify_change(test),
            }

    def list_change_rows(self, alpha: float) -> Iterator[ModelChangeRow]:
        """Yield each group's own change, without strata."""
        if not self.estimates.is_applicable(self.old.measure):
            if not self.estimates.by:
                yield self._describe_change(0, np.nan, np.nan, Interval(*np.full((3, 1), np.nan)), 0, self.reasons[0])
            return
        raw = PairedComparison(self.old.without_strata(), self.new.without_strata(), self.names)
        change = raw.compute_group_changes("difference", 1, alpha)
        values = zip(raw.old.estimate.estimate.value, raw.new.estimate.estimate.value, strict=True)
        for group, (before, after) in enumerate(values):
            yield self._describe_change(group, before, after, change, group, raw.reasons[group])
