"""Measures of a classifier's decisions: confusion-matrix rates, F1, balanced accuracy and the odds gaps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from evenhand._measures.base import GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.rates import (
    CONSTANT_DECISION_REASON,
    Confusion,
    RateEstimator,
    compute_row_confusion,
    define_rate,
    get_constant_decision,
    transform_proportion,
)
from evenhand._measures.reasons import select_most_restrictive
from evenhand._stats.intervals import (
    Interval,
    MeanOfProportions,
    PairEstimate,
    ProportionEstimate,
    SizeBounds,
    compute_absolute_interval,
)
from evenhand._utils.arrays import FloatArray, IntArray, divide

_POSITIVE_ROWS = "rows with a positive label"
_NEGATIVE_ROWS = "rows with a negative label"

# Measures that are a ratio of two row counts, so that without weights they can be formatted as "2 of 5".
COUNT_RATIO_MEASURES = (
    *("base_rate", "selection_rate", "favourable_rate", "accuracy", "precision", "negative_predictive_value"),
    *("true_positive_rate", "false_positive_rate", "specificity", "false_negative_rate"),
    *("underdiagnosis", "interval_coverage", "set_coverage", "referred"),
)
# For rates conditional on the label: the incorrect decision that the worse-off group receives more often.
INCORRECT_DECISION_BY_RATE = {
    "false_positive_rate": 1,
    "specificity": 1,
    "true_positive_rate": 0,
    "false_negative_rate": 0,
}
# The same, extended to the rates that are conditional on the decision.
ERROR_DIRECTION_BY_RATE = INCORRECT_DECISION_BY_RATE | {"precision": 1, "negative_predictive_value": 0}

BASE_RATE = define_rate(
    "base_rate",
    "The proportion of rows with a positive label",
    lambda counts: (counts.tp + counts.fn, counts.labelled),
    better=None,
    tested_forms=(),
    uses_decisions_only=False,
    per_member=False,
    reports_benefit=False,
)
SELECTION_RATE = define_rate(
    "selection_rate",
    "The proportion of rows with a positive decision",
    lambda counts: (counts.selected, counts.total),
    better=None,
    follows_favourable=True,
    requirements=(),
    denominator_name="rows",
)


def _estimate_favourable_rate(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
    return SELECTION_RATE.estimator(SELECTION_RATE, sums, model, sums.layout.favourable)


def _compute_favourable_row_terms(output: ModelOutput) -> tuple[FloatArray, FloatArray]:
    counts = compute_row_confusion(output, output.layout.favourable or 0)
    return counts.selected, counts.total


FAVOURABLE_RATE = replace(
    SELECTION_RATE,
    name="favourable_rate",
    label="favourable rate",
    description="The proportion of rows with the favourable decision",
    better="higher",
    follows_favourable=False,
    estimator=_estimate_favourable_rate,
    row_terms=_compute_favourable_row_terms,
    requirements=("favourable",),
    per_class=False,
    reports_benefit=False,
)
TRUE_POSITIVE_RATE = define_rate(
    "true_positive_rate",
    "TP / (TP + FN): the proportion of positive labels with a positive decision (recall, sensitivity)",
    lambda counts: (counts.tp, counts.tp + counts.fn),
    better="higher",
    denominator_name=_POSITIVE_ROWS,
    requires_true_positives=True,
)
FALSE_POSITIVE_RATE = define_rate(
    "false_positive_rate",
    "FP / (FP + TN): the proportion of negative labels with a positive decision",
    lambda counts: (counts.fp, counts.fp + counts.tn),
    better="lower",
    denominator_name=_NEGATIVE_ROWS,
)
ACCURACY = define_rate(
    "accuracy",
    "The proportion of decisions that are correct",
    lambda counts: (counts.correct, counts.labelled),
    better="higher",
    per_class=False,
)
FALSE_NEGATIVE_RATE = define_rate(
    "false_negative_rate",
    "FN / (TP + FN): the proportion of positive labels with a negative decision",
    lambda counts: (counts.fn, counts.tp + counts.fn),
    better="lower",
    denominator_name=_POSITIVE_ROWS,
    requires_true_positives=True,
)
PRECISION = define_rate(
    "precision",
    "TP / (TP + FP): the proportion of positive decisions that are correct",
    lambda counts: (counts.tp, counts.tp + counts.fp),
    better="higher",
    denominator_name="labelled rows with a positive decision",
    conditions_on_decision=True,
    requires_true_positives=True,
)
NEGATIVE_PREDICTIVE_VALUE = define_rate(
    "negative_predictive_value",
    "TN / (TN + FN): the proportion of negative decisions that are correct",
    lambda counts: (counts.tn, counts.tn + counts.fn),
    better="higher",
    denominator_name="labelled rows with a negative decision",
    conditions_on_decision=True,
)
SPECIFICITY = define_rate(
    "specificity",
    "TN / (FP + TN): the proportion of negative labels with a negative decision",
    lambda counts: (counts.tn, counts.fp + counts.tn),
    better="higher",
    denominator_name=_NEGATIVE_ROWS,
)


def _get_jaccard_terms(counts: Confusion) -> tuple[FloatArray, FloatArray]:
    return counts.tp, counts.tp + counts.fp + counts.fn


def _estimate_f1(measure: MeasureSpec, sums: GroupSums, model: Model, target: int | None) -> MeasureEstimate:
    """Estimate F1 as 2J / (1 + J), where the Jaccard index J is a proportion."""
    estimate_jaccard = RateEstimator(_get_jaccard_terms, requires_true_positives=True)
    result = estimate_jaccard(measure, sums, model, target)
    return transform_proportion(result, lambda jaccard: 2 * jaccard / (1 + jaccard), lambda f1: f1 / (2 - f1))


F1 = replace(
    PRECISION,
    name="f1",
    label="F1 score",
    description="The harmonic mean of precision and the true positive rate",
    unit="number",
    estimator=_estimate_f1,
    row_terms=lambda output: _get_jaccard_terms(compute_row_confusion(output)),
    denominator_name="rows with a positive label or decision",
    conditions_on_decision=False,
    rate_terms=lambda counts: (2 * counts.tp, 2 * counts.tp + counts.fp + counts.fn),
    reports_benefit=False,
)


def compute_balanced_row_terms(values: FloatArray, output: ModelOutput) -> tuple[FloatArray, FloatArray]:
    """Return the row terms of a mean of `values` in which every label has the same total weight."""
    # Shift the labels by one, so that unlabelled rows have index 0, and weight 0.
    shifted_labels = output.rows.label_codes + 1
    label_counts = np.bincount(shifted_labels, minlength=2)[1:]
    label_weights = np.append(0, 1 / np.maximum(label_counts, 1))
    weights = label_weights[shifted_labels]
    return values * weights, weights


def _estimate_balanced_accuracy(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
    recalls = [sums.estimate(TRUE_POSITIVE_RATE, model, target) for target in range(sums.layout.class_count)]
    replicates = np.mean([recall.replicates for recall in recalls], axis=0)
    base_estimates = [recall.estimate.base for recall in recalls]
    proportions = [base for base in base_estimates if isinstance(base, ProportionEstimate)]
    estimate = MeanOfProportions(proportions, replicates if sums.layout.clustered else None)

    min_cluster_counts = sums.count_clusters(sums.weight[:, :-1], sums.row_counts[:, :-1]).min(axis=1)
    reasons = sums.get_sample_size_reasons(measure, estimate.value, min_cluster_counts, exact=True)
    if get_constant_decision(sums, model) is not None:
        reasons = [reason or CONSTANT_DECISION_REASON for reason in reasons]
    squared_row_effects = [divide(1, proportion.effective_n) ** 2 for proportion in proportions]
    return MeasureEstimate(
        estimate=estimate,
        member_values=np.mean([recall.member_values for recall in recalls], axis=0),
        n=np.sum([recall.n for recall in recalls], axis=0),
        reasons=reasons,
        replicates=replicates,
        df=np.min([recall.df for recall in recalls], axis=0),
        effective_n=divide(len(proportions), np.sqrt(np.sum(squared_row_effects, axis=0))),
    )


BALANCED_ACCURACY = MeasureSpec(
    name="balanced_accuracy",
    label="balanced accuracy",
    description="The mean of the per-class recalls",
    unit="share",
    better="higher",
    statistics=TRUE_POSITIVE_RATE.statistics,
    estimator=_estimate_balanced_accuracy,
    row_terms=lambda output: compute_balanced_row_terms(compute_row_confusion(output).correct, output),
    denominator_name="rows of some label",
    uses_decisions_only=True,
    per_member=True,
    reports_benefit=True,
)


@dataclass
class _CombinedGap(PairEstimate):
    """The maximum or the mean of several rates' absolute differences, averaged over runs and members."""

    rates: Sequence[MeasureEstimate]
    # Either `np.max` or `np.mean`.
    combine: Callable[..., FloatArray]
    is_absolute = True

    def compute_unmatched_fraction(self, i: IntArray, j: IntArray) -> FloatArray:
        return np.max([rate.estimate.compute_unmatched_fraction(i, j) for rate in self.rates], axis=0)

    def compute_size_bounds(self, form: str, alpha: float) -> SizeBounds | None:
        """Apply the triangle inequality: a gap is at most the sum of its two groups' distances from any centre."""
        distances, lows, margins = [], [], []
        for rate in self.rates:
            if (brackets := rate.estimate.compute_brackets(form, alpha / len(self.rates))) is None:
                return None
            (value, inner_low, inner_high), (_, outer_low, outer_high) = brackets
            centre = np.median(np.nan_to_num(rate.member_values), axis=0)
            distances.append(np.abs(rate.member_values - centre))
            midpoint = float(centre.mean())
            lows.append(np.maximum(inner_low - midpoint, midpoint - inner_high))
            margins.append(np.maximum(value - outer_low, outer_high - value))
        distance = self.combine(distances, axis=0).mean(axis=(1, 2))
        bounds = np.array([distance, np.max(lows, axis=0), distance + self.combine(margins, axis=0)])
        return SizeBounds(bounds, bounds)

    def compute_difference(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        bonferroni_alpha = alpha / len(self.rates)
        intervals = [
            compute_absolute_interval(rate.estimate.compute_difference(i, j, bonferroni_alpha)) for rate in self.rates
        ]
        gap_of_means, low, high = self.combine(np.stack(intervals, axis=1), axis=1)
        if not self.rates[0].member_values.size:
            return Interval(gap_of_means, low, high)
        member_gaps = self.combine(
            [np.abs(rate.member_values[i] - rate.member_values[j]) for rate in self.rates], axis=0
        )
        mean_gap = member_gaps.mean(axis=(1, 2))
        # The limits bound the gap of the mean rates, which is at most the mean gap, so the upper limit is shifted.
        return Interval(mean_gap, low, high + np.maximum(mean_gap - gap_of_means, 0))


def _estimate_odds_gap(
    combine: Callable[..., FloatArray], measure: MeasureSpec, sums: GroupSums, model: Model, target: int | None
) -> MeasureEstimate:
    tpr, fpr = (sums.estimate(rate, model, target) for rate in measure.base_measures)
    reasons = list(map(select_most_restrictive, tpr.reasons, fpr.reasons, strict=True))
    return MeasureEstimate(_CombinedGap([tpr, fpr], combine), np.empty(0), np.minimum(tpr.n, fpr.n), reasons)


EQUALIZED_ODDS = MeasureSpec(
    name="equalized_odds",
    label="equalized odds gap",
    description="The larger of the absolute differences in true and in false positive rate",
    unit="share",
    better=None,
    statistics=TRUE_POSITIVE_RATE.statistics,
    estimator=partial(_estimate_odds_gap, np.max),
    gap_form="difference",
    base_measures=(TRUE_POSITIVE_RATE, FALSE_POSITIVE_RATE),
    tested_forms=("difference",),
    per_class=True,
    uses_decisions_only=True,
    per_member=True,
)
AVERAGE_ODDS = replace(
    EQUALIZED_ODDS,
    name="average_odds",
    label="average odds gap",
    description="The mean of the absolute differences in true and in false positive rate",
    estimator=partial(_estimate_odds_gap, np.mean),
    reports_benefit=True,
)
