"""Candidate thresholds on each group's ROC curve, with confidence margins for their rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
lazy from scipy.optimize import isotonic_regression

from evenhand._data.hashing import BUCKET_COUNT
from evenhand._mitigation.sample import Sample, compute_rates
from evenhand._stats import jackknife
from evenhand._stats.intervals import compute_critical_value, compute_wilson_interval
from evenhand._utils.arrays import FloatArray, IntArray, divide
from evenhand._utils.parallel import map_in_threads

# Scores within this relative difference are tied: means of the same values can differ by their order of summation.
_TIE_TOLERANCE = 1e-13
_DENSE_THRESHOLD_COUNT = 1_000
_LABEL_FREE_THRESHOLD_COUNT = 200

# "hull": the vertices of the ROC convex hull, which are optimal in-sample and so optimistically biased.
# "spaced": a few evenly spaced points, for requirements that must hold in the population at a confidence level.
# "dense": points all along the curve, for when thresholds may not be mixed.
type CandidateKind = Literal["hull", "spaced", "dense"]


@dataclass
class OperatingPoints:
    """One group's candidate thresholds, in order from selecting no row to selecting every row.

    Threshold i can be any value in [max_rejected_scores[i], min_accepted_scores[i]). The three rates are the
    false positive rate, the true positive rate and the selection rate.
    """

    max_rejected_scores: FloatArray
    min_accepted_scores: FloatArray
    # Of shape (n_thresholds, 2 labels): the selected weight. The last row is the group's total.
    selected: FloatArray
    # Of shape (n_thresholds, 3): each rate's effective sample size and degrees of freedom.
    effective_n: FloatArray
    df: FloatArray | None

    @property
    def rates(self) -> FloatArray:
        return np.nan_to_num(compute_rates(self.selected, self.selected[-1]))

    def compute_margins(
        self, quantities: FloatArray, alpha: float, size_factor: float = 1, *, is_additive: bool = False
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the upper and lower confidence margins, each of shape (n_thresholds, n_quantities).

        The first and last thresholds have exact rates, and so no margin.

        Args:
            quantities: Coefficients on the rates, of shape (n_quantities, 3).
            alpha: The one-sided error rate.
            size_factor: Compute the margins for this multiple of the sample size.
            is_additive: Add the rates' margins, instead of combining them in quadrature.
        """
        rates = self.rates
        _, low, high = compute_wilson_interval(
            rates, np.maximum(self.effective_n * size_factor, 1e-9), compute_critical_value(2 * alpha, self.df)
        )
        low[[0, -1]] = high[[0, -1]] = rates[[0, -1]]

        def combine_margins(if_positive: FloatArray, if_negative: FloatArray) -> FloatArray:
            margins = np.where(quantities > 0, if_positive[:, None], if_negative[:, None])
            terms = np.abs(quantities) * margins
            return terms.sum(axis=-1) if is_additive else np.sqrt((terms**2).sum(axis=-1))

        return combine_margins(high - rates, rates - low), combine_margins(rates - low, high - rates)


class _RankedGroup:
    """One group's entries of a sample, by descending score."""

    def __init__(self, sample: Sample, group_index: int) -> None:
        self.sample = sample
        self.indices, self.label_counts = sample.ranked_indices[group_index], sample.row_counts[group_index]
        self.scores, self.labels = sample.scores[self.indices], sample.labels[self.indices]
        self.weights = np.ones(len(self.indices)) if sample.weights is None else sample.weights[self.indices]

    def compute_candidates(self, kinds: Sequence[CandidateKind]) -> list[OperatingPoints]:
        """Compute the operating points of each of `kinds`. No threshold separates tied scores."""
        scores = self.scores
        tie_starts = np.flatnonzero(np.append(True, scores[:-1] - scores[1:] > _TIE_TOLERANCE * np.abs(scores[1:])))
        positive, total = self.weights * self.labels, self.weights
        if len(tie_starts) < len(scores):
            positive, total = np.add.reduceat(positive, tie_starts), np.add.reduceat(total, tie_starts)
        return [self.compute_points(tie_starts[self._select_candidates(kind, positive, total)]) for kind in kinds]

    def _select_candidates(self, kind: CandidateKind, positive: FloatArray, total: FloatArray) -> IntArray:
        """Return indices into the distinct scores, given the `positive` and `total` weight of each."""
        if self.sample.soft_labels is not None:
            # Soft labels rise with the score, so every threshold is on the hull. Use quantiles.
            return _space_evenly(total, _DENSE_THRESHOLD_COUNT if kind == "dense" else _LABEL_FREE_THRESHOLD_COUNT)
        if kind == "spaced":
            arc_lengths = np.add(*(weights / max(weights.sum(), 1e-300) for weights in (positive, total - positive)))
            return _space_evenly(arc_lengths, round(2 * max(float(self.label_counts.min()), 1.0) ** (1 / 3)) + 1)
        # The hull's edges are the blocks of scores that isotonic regression pools.
        hull: IntArray = isotonic_regression(positive / total, weights=total, increasing=False).blocks[:-1]
        if kind == "hull":
            return hull
        if len(total) > _DENSE_THRESHOLD_COUNT:
            return np.union1d(hull, _space_evenly(total, _DENSE_THRESHOLD_COUNT))
        return np.union1d(hull, np.arange(len(total)))

    def compute_points(self, top_counts: IntArray) -> OperatingPoints:
        """Compute the points that select the top `top_counts` entries (ascending from 0), and then all entries."""
        sample, indices = self.sample, self.indices
        bucket_count = 1 if sample.buckets is None else BUCKET_COUNT
        segments = np.repeat(np.arange(1, len(top_counts) + 1), np.diff(top_counts, append=len(indices)))
        codes = (segments * 2 + self.labels) * bucket_count
        if sample.buckets is not None:
            codes += sample.buckets[indices]
        segment_weights = np.bincount(codes, self.weights, (len(top_counts) + 1) * 2 * bucket_count)
        selected_by_bucket = segment_weights.reshape(-1, 2, bucket_count).cumsum(axis=0)
        effective_n, df = self._compute_effective_n(selected_by_bucket)

        min_scores = self.scores if sample.min_scores is None else sample.min_scores[indices]
        max_rejected = np.append(np.append(self.scores, -np.inf)[top_counts], -np.inf)
        min_accepted = np.append(np.inf, min_scores[np.append(top_counts[1:], 0) - 1])
        selected = selected_by_bucket.sum(axis=-1)
        if sample.soft_labels is not None:
            cumulative_positive = np.append(0, np.cumsum(self.weights * sample.soft_labels[indices]))
            positive = cumulative_positive[np.append(top_counts, len(indices))]
            selected = np.column_stack([selected.sum(axis=1) - positive, positive])
        return OperatingPoints(max_rejected, min_accepted, selected, effective_n, df)

    def _compute_effective_n(self, selected: FloatArray) -> tuple[FloatArray, FloatArray | None]:
        """Return each rate's effective size and degrees of freedom, from (threshold, label, bucket) weights."""
        sample = self.sample
        row_counts = np.broadcast_to(np.append(self.label_counts, self.label_counts.sum()), (len(selected), 3))
        if sample.buckets is None:
            return row_counts, None
        numerators = np.concatenate([selected, selected.sum(axis=1, keepdims=True)], axis=1)
        denominators = numerators[-1]
        rates, deviations = jackknife.compute_ratio_and_shifts(numerators, denominators)
        jackknife_n, df = jackknife.compute_effective_sample_size(
            rates, jackknife.compute_replicates(deviations), denominators
        )
        effective_n = np.nan_to_num(jackknife_n if sample.is_clustered else np.minimum(jackknife_n, row_counts))
        if sample.weights is not None:
            # Allow for one unsampled row of either label with the group's maximum weight.
            max_weights = self.weights if sample.max_weights is None else sample.max_weights[self.indices]
            unsampled_fraction = divide(max_weights.max(initial=0), denominators.sum(axis=-1))
            extra_variance = divide(unsampled_fraction**2, np.fmax(rates * (1 - rates), unsampled_fraction))
            effective_n = np.nan_to_num(divide(1, divide(1, effective_n) + extra_variance))
        return effective_n, df


def _space_evenly(lengths: FloatArray, count: int) -> IntArray:
    """Return up to `count` indices that are evenly spaced along the cumulative sum of `lengths`."""
    starts = np.cumsum(lengths) - lengths
    return np.unique(np.minimum(np.searchsorted(starts, np.arange(count) * lengths.sum() / count), len(starts) - 1))


def compute_operating_points(sample: Sample, kinds: Sequence[CandidateKind]) -> list[list[OperatingPoints]]:
    """Compute the candidate thresholds, indexed by kind and then by group."""
    # Sort before the threads start, so that they share the cached result.
    group_indices = list(range(len(sample.ranked_indices)))
    by_group = map_in_threads(lambda index: _RankedGroup(sample, index).compute_candidates(kinds), group_indices)
    return [list(points) for points in zip(*by_group, strict=True)]


def compute_points_at_threshold(sample: Sample, threshold: float) -> list[OperatingPoints]:
    """Compute three operating points for each group: selecting no row, using `threshold`, and selecting every row."""
    groups = [_RankedGroup(sample, index) for index in range(len(sample.groups))]
    return [group.compute_points(np.array([0, (group.scores > threshold).sum()])) for group in groups]


def sum_weights_above(sample: Sample, ranked_indices: IntArray, thresholds: FloatArray) -> FloatArray:
    """Sum the weight above each threshold, as (n_thresholds, 2 labels). `ranked_indices` is by descending score."""
    weights = np.ones(len(ranked_indices)) if sample.weights is None else sample.weights[ranked_indices]
    positive = weights * sample.targets[ranked_indices]
    top_counts = np.searchsorted(-sample.scores[ranked_indices], -thresholds)
    return np.column_stack([np.append(0, np.cumsum(column))[top_counts] for column in (weights - positive, positive)])


def round_threshold(max_rejected: float, min_accepted: float) -> float:
    """Return the number with the fewest significant digits in the middle half of the range between the two scores."""
    midpoint = max_rejected / 2 + min_accepted / 2
    for digits in range(1, 18):
        rounded = float(f"{midpoint:.{digits}g}")
        if abs(rounded - midpoint) <= (min_accepted - max_rejected) / 4:
            return rounded
    return max_rejected


def convert_mixture_to_steps(points: OperatingPoints, mixture: FloatArray) -> tuple[float, list[tuple[float, float]]]:
    """Convert a distribution over thresholds to a step function from score to selection probability.

    Returns:
        The probability at the lowest scores, and each (threshold, probability above it) in ascending order.
    """
    weights = np.where(mixture > 1e-10, mixture, 0)[::-1]
    probabilities = np.round(divide(np.cumsum(weights), weights.sum()), 12)[::-1]
    steps = []
    for index in range(len(mixture) - 2, 0, -1):
        if mixture[index] > 1e-10:
            scores = float(points.max_rejected_scores[index]), float(points.min_accepted_scores[index])
            steps.append((round_threshold(*scores), float(probabilities[index])))
    return float(probabilities[-1]), steps
