"""Confusion counts, and the estimator of rates derived from them, with Wilson score intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evenhand._data.classes import UNLABELLED
from evenhand._data.hashing import BUCKET_COUNT
from evenhand._measures.base import (
    CORRECT,
    INCORRECT,
    MAX_WEIGHT,
    MIN_CLUSTERS,
    NO_LABEL,
    OUTCOME_COUNT,
    Direction,
    GroupSums,
    MeasureEstimate,
    MeasureSpec,
    Statistic,
    encode_outcomes,
)
from evenhand._measures.chunks import Chunk, get_member_indices
from evenhand._measures.layout import Layout
from evenhand._measures.models import ENSEMBLE, Model, ModelOutput
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._stats import jackknife
from evenhand._stats.intervals import ProportionEstimate, TransformedEstimate
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, apply_weights, divide

# Weights are taken to depend on the decision if the mean weights of two decisions differ by more than this factor.
_MAX_MEAN_WEIGHT_RATIO = 5
CONSTANT_DECISION_REASON = Reason(ReasonCode.CONSTANT_DECISIONS)
NO_TRUE_POSITIVES_REASON = Reason(ReasonCode.NO_TRUE_POSITIVES)


def count_decisions(
    sums: FloatArray, chunk: Chunk, decisions: IntArray, values: FloatArray | None = None, *, by_bucket: bool = False
) -> None:
    """Add each row's value to `sums`, of shape (group, member, class, outcome[, bucket]), for each member."""

    def add_decisions(rows: Chunk, classes: IntArray, terms: FloatArray | None) -> None:
        indices = [get_member_indices(decisions), classes, encode_outcomes(rows, classes == rows.labels)]
        rows.add_at(sums, indices + [rows.buckets] * by_bucket, terms)

    segments = chunk.get_segments(by_bucket=by_bucket)
    if segments is None or chunk.layout.class_count > 2:
        add_decisions(chunk, decisions, values)
        return
    # With two classes, each segment adds to only two cells of each member.
    weights = apply_weights(values, chunk.weights)
    positive = segments.sum_values(decisions == 1, weights)
    negative = segments.lengths - positive if weights is None else segments.sum_values(decisions == 0, weights)
    for decision, totals in enumerate((negative, positive)):
        add_decisions(segments.first_rows, np.array([decision]), totals)


def _add_decision_weights(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    for decisions, probability in output.decisions:
        count_decisions(sums, chunk, decisions, probability, by_bucket=True)


def _add_decision_row_counts(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    for decisions, probability in output.decisions:
        count_decisions(sums, chunk.unweighted, decisions, probability)


def _get_decision_shape(layout: Layout, model: Model) -> tuple[int, ...]:
    return model.count_members(layout), layout.class_count, OUTCOME_COUNT


def _add_retained_weight(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    chunk.add_totals(sums, output.decisions[0].probability, by_label=True, by_bucket=True)


def _add_retained_row_counts(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    chunk.unweighted.add_totals(sums, output.decisions[0].probability, by_label=True)


DECISION_WEIGHTS = Statistic(
    "decision_counts", lambda layout, model: (*_get_decision_shape(layout, model), BUCKET_COUNT), _add_decision_weights
)
# Accumulated only for weighted rows. Otherwise it equals the decision weights summed over buckets.
DECISION_ROW_COUNTS = Statistic(
    "decided_rows",
    lambda layout, model: _get_decision_shape(layout, model) if layout.weighted else None,
    _add_decision_row_counts,
)
# The weight and row count, by label, of the rows that a model decides rather than defers to a human.
RETAINED_WEIGHT = Statistic(
    "kept_weight", lambda layout, _: (layout.label_axis_size, BUCKET_COUNT), _add_retained_weight
)
RETAINED_ROW_COUNTS = Statistic("kept_rows", lambda layout, _: (layout.label_axis_size,), _add_retained_row_counts)


class Confusion(NamedTuple):
    """One-vs-rest confusion counts, as sums of weights. The last three fields do not depend on the target class."""

    tp: FloatArray
    fp: FloatArray
    fn: FloatArray
    tn: FloatArray
    # Rows predicted as the target class, including unlabelled rows.
    selected: FloatArray
    correct: FloatArray
    labelled: FloatArray
    total: FloatArray


# Selects the numerator and the denominator of a rate.
RateTerms = Callable[[Confusion], tuple[FloatArray, FloatArray]]


def compute_confusion(decision_weights: FloatArray, label_weights: FloatArray, target: int) -> Confusion:
    """Compute the one-vs-rest confusion counts of the class `target`.

    Args:
        decision_weights: Of shape (group, run, member, class, outcome, bucket).
        label_weights: Of shape (group, run, label, bucket).
        target: The index of the class that is treated as positive.
    """
    labelled = label_weights[:, :, None, :-1].sum(axis=3)
    positive = label_weights[:, :, None, target]
    selected = decision_weights[:, :, :, target]
    tp, fp = selected[:, :, :, CORRECT], selected[:, :, :, INCORRECT]

    def subtract(total: FloatArray, subset: FloatArray) -> FloatArray:
        # Sums taken in different orders differ by rounding error, which must not be mistaken for a row.
        difference = total - subset
        return np.where(difference > 1e-11 * labelled, difference, 0.0)

    return Confusion(
        tp=tp,
        fp=fp,
        fn=subtract(positive, tp),
        tn=subtract(labelled - positive, fp),
        selected=tp + fp + selected[:, :, :, NO_LABEL],
        correct=decision_weights[:, :, :, :, CORRECT].sum(axis=3),
        labelled=labelled,
        total=label_weights[:, :, None].sum(axis=3),
    )


def compute_row_confusion(output: ModelOutput, target: int = 1) -> Confusion:
    """Compute each row's contribution to the confusion counts, averaged over members."""
    labels, decisions = output.rows.label_codes, output.outputs.decisions
    selected = (decisions == target).mean(axis=0)
    labelled = 1.0 * (labels != UNLABELLED)
    positive = labels == target
    negative = labelled - positive
    return Confusion(
        tp=selected * positive,
        fp=selected * negative,
        fn=(1 - selected) * positive,
        tn=(1 - selected) * negative,
        selected=selected,
        correct=(decisions == labels).mean(axis=0),
        labelled=labelled,
        total=np.ones_like(selected),
    )


def get_decision_row_counts(sums: GroupSums, model: Model) -> FloatArray:
    """Return the unweighted row counts, of shape (group, run, member, class, outcome)."""
    if sums.layout.weighted:
        return sums.get_sums(DECISION_ROW_COUNTS, model)
    return sums.memoize((DECISION_ROW_COUNTS, model.name), lambda: sums.get_sums(DECISION_WEIGHTS, model).sum(axis=-1))


def _count_decisions_by_repeat(sums: GroupSums, model: Model) -> FloatArray:
    """Return the row counts over all groups, runs and members, of shape (repeat, class, outcome)."""
    return np.asarray(sums.split_repeats(get_decision_row_counts(sums, model)).sum(axis=(1, 2, 3)))


def _find_constant_decisions(sums: GroupSums, model: Model) -> BoolArray:
    is_predicted = _count_decisions_by_repeat(sums, model).any(axis=2)
    return np.asarray((is_predicted.sum(axis=1) == 1) & (sums.row_counts.sum() > sums.repeat_count))


def _find_no_true_positives(sums: GroupSums, model: Model) -> BoolArray:
    has_positives = sums.layout.class_count == 2 and sums.row_counts[:, 1].sum() >= MIN_CLUSTERS * sums.repeat_count
    return np.asarray(has_positives & (_count_decisions_by_repeat(sums, model)[:, 1, CORRECT] == 0))


def get_constant_decision(sums: GroupSums, model: Model) -> int | None:
    """Return the class that `model` predicts for every row, or None if its decisions vary or there is one row."""
    is_constant = _find_constant_decisions(sums, model).item()
    return int(_count_decisions_by_repeat(sums, model)[0].sum(axis=1).argmax()) if is_constant else None


def has_no_true_positives(sums: GroupSums, model: Model) -> bool:
    """Return whether a binary `model` has no true positive in any group, despite `MIN_CLUSTERS` positive rows."""
    return bool(_find_no_true_positives(sums, model).item())


def _get_confusions(sums: GroupSums, model: Model, target: int) -> tuple[Confusion, Confusion]:
    """Return the weighted and the unweighted confusion counts of the class `target`."""
    cache: dict[int, tuple[Confusion, Confusion]] = sums.memoize((Confusion, model.name), dict)
    if target not in cache:
        if sums.layout.class_count > 2:
            # Keep only the latest class: all the classes' counts would need more memory than the accumulator.
            cache.clear()
        if sums.has_statistic(RETAINED_WEIGHT, model):
            label_weights, label_counts = (
                sums.get_sums(RETAINED_WEIGHT, model),
                sums.get_sums(RETAINED_ROW_COUNTS, model),
            )
        else:
            label_weights, label_counts = sums.weight[:, None], sums.row_counts[:, None]
        cache[target] = (
            compute_confusion(sums.get_sums(DECISION_WEIGHTS, model), label_weights, target),
            compute_confusion(get_decision_row_counts(sums, model)[..., None], label_counts[..., None], target),
        )
    return cache[target]


def _average_members(values: FloatArray) -> FloatArray:
    """Average an array of shape (group, run, member, ...) over runs and members. With one of each, return a view."""
    count = values.shape[1] * values.shape[2]
    return values[:, 0, 0] if count == 1 else values.sum(axis=(1, 2)) / count


def estimate_proportion(
    measure: MeasureSpec, sums: GroupSums, numerator: FloatArray, denominator: FloatArray, row_counts: FloatArray
) -> MeasureEstimate:
    """Estimate a proportion for each group. Weights and clusters reduce its effective sample size.

    Args:
        measure: The measure being estimated.
        sums: The statistics of the grouping.
        numerator: Weights of shape (group, run, member, bucket).
        denominator: Weights that broadcast to the same shape.
        row_counts: The number of rows in the denominator, of shape (group,).
    """
    layout = sums.layout
    member_values, shifts = jackknife.compute_ratio_and_shifts(numerator, denominator)
    member_values = np.where(member_values > 1 - 1e-12, 1.0, member_values)
    value = _average_members(member_values)
    replicates = jackknife.compute_replicates(_average_members(shifts))
    bucket_weights = _average_members(denominator)
    total_weight = bucket_weights.sum(axis=-1)

    estimate = ProportionEstimate(value, row_counts)
    if layout.clustered or layout.weighted:
        sample_size, sample_df = jackknife.compute_effective_sample_size(value, replicates, bucket_weights)
        if not layout.clustered:
            sample_size = np.minimum(sample_size, row_counts)
        estimate = ProportionEstimate(value, sample_size, sample_df, replicates if layout.clustered else None)
    if layout.weighted:
        estimate.max_weight_fraction = divide(_get_max_plausible_weights(sums), total_weight)

    reasons = sums.get_sample_size_reasons(measure, value, sums.count_clusters(bucket_weights, row_counts), exact=True)
    df = (bucket_weights > 0).sum(axis=-1) - 1.0
    effective_n = get_effective_n(estimate)
    return MeasureEstimate(
        estimate, member_values, row_counts, reasons, replicates, df, effective_n, weight=total_weight
    )


def get_effective_n(estimate: ProportionEstimate) -> FloatArray:
    """Return each group's effective sample size or, where events are rare, the inverse of one row's effect."""
    return np.where(estimate.has_few_events, divide(1, estimate.max_row_influence), estimate.effective_n)


def _get_max_plausible_weights(sums: GroupSums) -> FloatArray:
    """Return the largest weight that an unsampled row of each group could plausibly have.

    This is normally the group's largest observed weight. But if weights depend on the decision, a group's sample may
    contain none of the high-weight rows. So the overall maximum is used for a group in which some decision never
    occurs, or whose weights show no such dependence while another group's do.
    """
    max_weights = sums.get_sums(MAX_WEIGHT)
    if not sums.has_statistic(DECISION_WEIGHTS):
        return max_weights
    row_counts = get_decision_row_counts(sums, ENSEMBLE).sum(axis=(1, 2, 4))  # (group, class)
    mean_weights = divide(sums.get_sums(DECISION_WEIGHTS).sum(axis=(1, 2, 4, 5)), row_counts)
    largest_mean, smallest_mean = np.fmax.reduce(mean_weights, axis=1), np.fmin.reduce(mean_weights, axis=1)
    depends_on_decision = sums.split_repeats(largest_mean > _MAX_MEAN_WEIGHT_RATIO * smallest_mean)
    is_exception = depends_on_decision.any(axis=1, keepdims=True) & ~depends_on_decision
    use_overall_max = ~row_counts.all(axis=1) | is_exception.ravel()
    return np.where(use_overall_max, max_weights.max(), max_weights)


@dataclass(frozen=True)
class RateEstimator:
    """The estimator of a ratio of confusion counts."""

    get_terms: RateTerms
    # Whether the rate is trivially equal in all groups when the model has no true positive.
    requires_true_positives: bool

    def compute_shifts(self, sums: GroupSums, model: Model, target: int) -> FloatArray:
        """Compute the change in the rate when each bucket is left out, of shape (group, run, member, bucket)."""
        weights, _ = _get_confusions(sums, model, target)
        _, leave_one_out_shifts = jackknife.compute_ratio_and_shifts(*self.get_terms(weights))
        return leave_one_out_shifts

    def __call__(self, measure: MeasureSpec, sums: GroupSums, model: Model, target: int | None) -> MeasureEstimate:
        weights, counts = _get_confusions(sums, model, target or 0)
        numerator, denominator = self.get_terms(weights)
        _, denominator_counts = self.get_terms(counts)
        result = estimate_proportion(measure, sums, numerator, denominator, _average_members(denominator_counts)[:, 0])
        for is_relevant, find_repeats, extra_reason in (
            (measure.uses_decisions_only, _find_constant_decisions, CONSTANT_DECISION_REASON),
            (self.requires_true_positives, _find_no_true_positives, NO_TRUE_POSITIVES_REASON),
        ):
            is_affected = sums.memoize((find_repeats, model.name), partial(find_repeats, sums, model))
            if is_relevant and is_affected.any():
                for group in np.flatnonzero(is_affected.repeat(len(sums) // sums.repeat_count)):
                    result.reasons[group] = result.reasons[group] or extra_reason
        return result


def transform_proportion(
    result: MeasureEstimate, function: Callable[[FloatArray], FloatArray], inverse: Callable[[FloatArray], FloatArray]
) -> MeasureEstimate:
    """Apply a smooth, increasing `function` to an estimated proportion. Replicates are scaled by the delta method."""
    proportion = result.estimate
    assert isinstance(proportion, ProportionEstimate)
    member_values = function(result.member_values)
    slope = (function(proportion.value + 1e-6) - function(proportion.value - 1e-6)) / 2e-6
    recentred = replace(proportion, value=inverse(member_values.mean(axis=(1, 2))))
    return replace(
        result,
        estimate=TransformedEstimate(recentred, function),
        member_values=member_values,
        replicates=result.replicates * slope[:, None],
        effective_n=proportion.effective_n / slope,
    )


def define_rate(
    name: str,
    description: str,
    get_terms: RateTerms,
    *,
    better: Direction | None,
    requires_true_positives: bool = False,
    **overrides: Any,
) -> MeasureSpec:
    """Define a measure that is a ratio of confusion counts.

    Args:
        name: The measure's name in tables and checks.
        description: Its one-line definition.
        get_terms: Selects the numerator and the denominator from a `Confusion`.
        better: The direction in which a group is better off, if any.
        requires_true_positives: Whether the rate is not assessable when the model has no true positive.
        **overrides: Other fields of `MeasureSpec`.
    """
    spec = MeasureSpec(
        name=name,
        label=name.replace("_", " "),
        description=description,
        unit="share",
        better=better,
        statistics=(DECISION_WEIGHTS, DECISION_ROW_COUNTS),
        estimator=RateEstimator(get_terms, requires_true_positives),
        row_terms=lambda output: get_terms(compute_row_confusion(output)),
        rate_terms=get_terms,
        per_class=True,
        uses_decisions_only=True,
        per_member=True,
        reports_benefit=True,
    )
    return replace(spec, **overrides)
