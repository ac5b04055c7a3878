"""Tests for selective labels: whether the probability that a row has a label depends on its decision.

The last axis of every input holds two sums: over the labelled rows, and over all rows. Their ratio is the label rate.
"""

import numpy as np

from evenhand._stats.intervals import Interval, ProportionEstimate
from evenhand._utils.arrays import BoolArray, FloatArray, divide

# Label rates differ if their ratio is significantly below this.
_MIN_LABEL_RATE_RATIO = 0.9
# The significance level is strict, because a false positive withholds verdicts.
_MISSINGNESS_ALPHA = 0.01
# Sample weights correct for missing labels if the decisions' weighted label rates have a ratio above this.
_MIN_WEIGHTED_LABEL_RATE_RATIO = 0.8


def detect_selective_labels(row_counts: FloatArray, weights: FloatArray) -> BoolArray:
    """Test, in each group, whether the label rate depends on the decision.

    A group that has missing labels, and whose own test is inconclusive, takes the result of the pooled test.

    Args:
        row_counts: Row counts, of shape (n_groups, n_decisions, 2).
        weights: Sums of sample weights, of the same shape.

    Returns:
        A mask of shape (n_groups,).
    """
    row_counts, weights = _append_pooled_group(row_counts), _append_pooled_group(weights)
    labelled_counts, total_counts = row_counts[..., 0], row_counts[..., 1]

    ratio = _compute_min_label_rate_ratio(row_counts)
    is_selective = (ratio.high < _MIN_LABEL_RATE_RATIO) | _detect_fully_labelled_decision(row_counts)
    has_similar_rates = ratio.low >= _MIN_LABEL_RATE_RATIO
    has_missing_labels = (labelled_counts < total_counts - 0.5).any(axis=1)
    is_selective |= is_selective[-1] & ~has_similar_rates & has_missing_labels

    weighted_rates = divide(weights[..., 0], total_counts)
    min_rate, max_rate = np.fmin.reduce(weighted_rates, axis=1), np.fmax.reduce(weighted_rates, axis=1)
    is_balanced = min_rate > _MIN_WEIGHTED_LABEL_RATE_RATIO * max_rate
    is_weighted = not np.allclose(row_counts, weights)
    is_corrected = is_weighted & (is_balanced | is_balanced[-1])
    return (is_selective & ~is_corrected)[:-1]


def _append_pooled_group(sums: FloatArray) -> FloatArray:
    return np.concatenate([sums, sums.sum(axis=0, keepdims=True)])


def _detect_fully_labelled_decision(row_counts: FloatArray) -> BoolArray:
    """Find the groups in which a decision has no missing label, although that is improbable at the group's label rate.

    This detects selective labels for a decision that is too rare for the ratio test to be significant.
    """
    labelled_counts, total_counts = row_counts[..., 0], row_counts[..., 1]
    label_rate = divide(labelled_counts.sum(axis=1, keepdims=True), total_counts.sum(axis=1, keepdims=True))
    is_fully_labelled = labelled_counts > total_counts - 0.5
    is_significant = label_rate**total_counts < _MISSINGNESS_ALPHA / max(len(row_counts) - 1, 1)
    return np.asarray((is_fully_labelled & is_significant).any(axis=1) & (label_rate[:, 0] < _MIN_LABEL_RATE_RATIO))


def _compute_min_label_rate_ratio(row_counts: FloatArray) -> Interval:
    """Compute each group's ratio of the label rate with the lowest upper limit to that with the highest lower limit."""
    group_count, decision_count = row_counts.shape[:2]
    alpha = _MISSINGNESS_ALPHA / (group_count * (decision_count - 1))
    labelled_counts, total_counts = row_counts[..., 0].ravel(), row_counts[..., 1].ravel()
    label_rates = ProportionEstimate(divide(labelled_counts, total_counts), total_counts)
    interval = label_rates.compute_interval(alpha)
    lowest_decision = np.nan_to_num(interval.high, nan=2).reshape(group_count, decision_count).argmin(axis=1)
    highest_decision = np.nan_to_num(interval.low, nan=-1).reshape(group_count, decision_count).argmax(axis=1)
    offsets = np.arange(group_count) * decision_count
    return label_rates.compute_ratio(offsets + lowest_decision, offsets + highest_decision, alpha)
