"""Ranking measures: AUROC and average precision.

AUROC is computed from placement values (DeLong et al. 1988). A row's placement is the weighted proportion of the
opposite label's rows against which it is ranked correctly. AUROC is the mean placement of either label, and the
variance of the placements gives its standard error.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from evenhand._measures.base import GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.classification import TRUE_POSITIVE_RATE, compute_balanced_row_terms
from evenhand._measures.models import ENSEMBLE, Model, ModelOutput
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._stats import jackknife
from evenhand._stats.intervals import AucEstimate, Estimate, PointEstimate, ProportionEstimate
from evenhand._utils.arrays import FloatArray, divide

_SMALLEST_FLOAT = np.finfo(np.float64).tiny
# Evenly spaced values of the sum of an ROC curve's two rates. The offset keeps rounding error from changing the index
# of a position that coincides with a point.
_ROC_POSITIONS = np.linspace(0, 2, 60)[1:] - 1e-9
# With fewer positives, the upward bias of average precision exceeds what its interval allows for.
_MIN_POSITIVES = 25
_FEW_POSITIVES_REASON = Reason(
    ReasonCode.TOO_FEW_ROWS, {"minimum": _MIN_POSITIVES, "rows": "rows or clusters with a positive label"}
)


@dataclass
class RankStatistics:
    """The rank statistics of one grouping, for one class against the rest."""

    # AUROC, of shape (group, run, 1 + member): the ensemble, and then each member.
    aurocs: FloatArray
    # The change in mean AUROC when each bucket is left out, of shape (group, 2, bucket). The axis of length 2 holds the
    # ensemble's mean over runs, and then the members'.
    auroc_shifts: FloatArray
    # An upper bound on the error in those two means from binning the scores, of shape (group, 2).
    error_bounds: FloatArray
    # Each group's ROC curve, from `compute_roc_points`.
    roc_curves: list[FloatArray]
    # The ensemble's average precision, of shape (group, run).
    average_precisions: FloatArray
    # The change in its mean over runs when each bucket is left out, of shape (group, bucket).
    average_precision_shifts: FloatArray


@dataclass
class RankHistogram:
    """Weights of shape (..., label, level): negative then positive rows, by increasing score.

    Attributes:
        weights: The weight at each level.
        weights_above: The weight at or above each level, from which every ranking metric follows.
    """

    weights: FloatArray
    weights_above: FloatArray

    @classmethod
    def from_weights(cls, weights: FloatArray) -> RankHistogram:
        weights_above = np.empty(weights.shape)
        np.cumsum(weights[..., ::-1], axis=-1, out=weights_above[..., ::-1])
        return cls(weights, weights_above)

    def __getitem__(self, index: Any) -> RankHistogram:
        return RankHistogram(self.weights[index], self.weights_above[index])

    @property
    def label_totals(self) -> FloatArray:
        """The weight of each label, of shape (..., label)."""
        return self.weights_above[..., 0]

    @cached_property
    def placements(self) -> FloatArray:
        """The placement value of each cell, counting ties as half."""
        opposite_totals = self.label_totals[..., ::-1, None]
        placements = self.weights[..., ::-1, :] * -0.5
        placements += self.weights_above[..., ::-1, :]
        placements /= np.where(opposite_totals > 0, opposite_totals, 1)
        # This is the proportion that scores higher. A positive row is ranked correctly against those that score lower.
        np.subtract(1, placements[..., 1, :], out=placements[..., 1, :])
        return placements

    def compute_auroc(self) -> FloatArray:
        """Compute AUROC as the mean placement of the positive rows. It is NaN if either label is absent."""
        positive = self.weights[..., 1, :]
        # Both sums add in the same order, so a perfect ranking gives exactly 1.
        mean_placement = divide((positive * self.placements[..., 1, :]).sum(axis=-1), positive.sum(axis=-1))
        return np.where(self.label_totals[..., 0] > 0, mean_placement, np.nan)

    def compute_average_precision(self) -> tuple[FloatArray, FloatArray]:
        """Compute the average precision, and its derivative with respect to the weight in each cell."""
        positive, true_positives = self.weights[..., 1, :], self.weights_above[..., 1, :]
        selected = true_positives + self.weights_above[..., 0, :]
        # Where no row is selected there is no true positive either, so any positive divisor gives 0.
        selected.clip(_SMALLEST_FLOAT, np.inf, out=selected)
        positive_fraction = positive / selected
        precision = np.divide(true_positives, selected, out=selected)
        value = divide(np.einsum("...l,...l->...", positive, precision), true_positives[..., 0])

        # A row at some level changes the precision at that level and at every lower one. The arithmetic is in place.
        influence = np.empty(self.weights.shape)
        negative_influence, positive_influence = influence[..., 0, :], influence[..., 1, :]
        np.cumsum(positive_fraction, axis=-1, out=positive_influence)
        np.cumsum(np.multiply(positive_fraction, precision, out=positive_fraction), axis=-1, out=negative_influence)
        np.negative(negative_influence, out=negative_influence)
        positive_influence += precision
        positive_influence += negative_influence
        positive_influence -= value[..., None]
        positive_total = true_positives[..., None, :1]
        influence /= np.where(positive_total > 0, positive_total, np.nan)
        return value, influence

    def compute_binning_error_bound(self) -> FloatArray:
        """Compute an upper bound on the error in AUROC from treating the rows in each bin as tied."""
        tied_weight = np.einsum("...l,...l->...", self.weights[..., 0, :], self.weights[..., 1, :])
        return divide(tied_weight / 2, self.label_totals.prod(axis=-1))

    def compute_roc_points(self) -> FloatArray:
        """Compute the false and true positive rates of a (label, level) histogram, as an array of shape (2, point).

        Only the points on either side of `_ROC_POSITIONS` are returned, and none if either label is absent.
        """
        if not self.label_totals.all():
            return np.empty((2, 0))
        # A level's point selects the rows at or above it. The curve starts at the point that selects none.
        negated_positions = np.einsum("k,kl->l", -1 / self.label_totals, self.weights_above)
        next_levels = negated_positions.searchsorted(-_ROC_POSITIONS, "right")
        is_returned = np.zeros(len(negated_positions) + 1, dtype=bool)
        is_returned.put([next_levels - 1, next_levels], True, mode="clip")
        rates = self.weights_above[:, np.flatnonzero(is_returned[:-1])[::-1]] / self.label_totals[:, None]
        return np.concatenate([np.zeros((2, 1)), rates], axis=1)


def _compute_placement_row_terms(output: ModelOutput) -> tuple[FloatArray, FloatArray]:
    """Return each row's placement among all the rows, as label-balanced row terms.

    A uniform shift of a subgroup's scores raises one label's placements and lowers the other's, so it largely cancels.
    """
    labels = output.rows.label_codes
    _, levels = np.unique(output.outputs.scores[0], return_inverse=True)
    histogram = np.array([np.bincount(levels, labels == label) for label in (0, 1)])
    return compute_balanced_row_terms(RankHistogram.from_weights(histogram).placements[labels, levels], output)


def _estimate_auroc(measure: MeasureSpec, sums: GroupSums, model: Model, target: int | None) -> MeasureEstimate:
    assert target is not None
    ranks: RankStatistics = sums.ranks[target]
    model_index = 0 if model.averaged else 1
    member_values = ranks.aurocs[:, :, :1] if model.averaged else ranks.aurocs[:, :, 1:]
    value = member_values.mean(axis=(1, 2))
    replicates = jackknife.compute_replicates(ranks.auroc_shifts[:, model_index])

    weights, row_counts = sums.weight[:, :-1], sums.row_counts[:, :-1]
    is_other_class = np.arange(sums.layout.class_count) != target
    positive_counts = sums.count_clusters(weights[:, target], row_counts[:, target])
    negative_counts = sums.count_clusters(
        weights[:, is_other_class].sum(axis=1), row_counts[:, is_other_class].sum(axis=1)
    )
    minority_counts = np.minimum(positive_counts, negative_counts)

    cluster_replicates = replicates if sums.layout.clustered else None
    estimate: Estimate = AucEstimate(value, (replicates**2).sum(axis=1), minority_counts, cluster_replicates)
    if np.isnan(replicates).all():
        estimate = PointEstimate(value)
    return MeasureEstimate(
        estimate=estimate,
        member_values=member_values,
        n=row_counts.sum(axis=1),
        reasons=sums.get_sample_size_reasons(measure, value, minority_counts),
        replicates=replicates,
        df=minority_counts - 1,
        effective_n=sums.estimate(TRUE_POSITIVE_RATE, ENSEMBLE, target).effective_n,
        error_bound=ranks.error_bounds[:, model_index],
    )


AUROC = MeasureSpec(
    name="auroc",
    label="AUROC",
    description="The probability that a positive row scores above a negative one, with ties counted as half",
    unit="number",
    better="higher",
    statistics=TRUE_POSITIVE_RATE.statistics,
    estimator=_estimate_auroc,
    row_terms=_compute_placement_row_terms,
    denominator_name="rows of some label",
    tested_forms=("difference",),
    per_class=True,
    requires_ranks=True,
    per_member=True,
    reports_benefit=True,
)


def _estimate_average_precision(
    measure: MeasureSpec, sums: GroupSums, model: Model, target: int | None
) -> MeasureEstimate:
    assert target is not None
    ranks: RankStatistics = sums.ranks[target]
    value = ranks.average_precisions.mean(axis=1)
    replicates = jackknife.compute_replicates(ranks.average_precision_shifts)
    positive_counts = sums.count_clusters(sums.weight[:, target], sums.row_counts[:, target])
    df = positive_counts - 1

    # The Wilson interval uses the sample size that the jackknife variance implies. That is capped near the number of
    # positives, and the cap loosens as they become numerous.
    variance = (replicates**2).sum(axis=1)
    implied_size = np.where(variance > 1e-24, divide(value * (1 - value), variance), positive_counts)
    sample_size = np.fmin(implied_size, positive_counts * (1 + positive_counts / 100))
    estimate: Estimate = ProportionEstimate(value, sample_size, df, replicates if sums.layout.clustered else None)
    if np.isnan(replicates).all():
        estimate = PointEstimate(value)

    minority_counts = sums.estimate(AUROC, model, target).df + 1
    reasons = sums.get_sample_size_reasons(measure, value, np.minimum(positive_counts, minority_counts))
    for group in np.flatnonzero(positive_counts < _MIN_POSITIVES):
        reasons[group] = reasons[group] or _FEW_POSITIVES_REASON
    row_counts = sums.row_counts[:, :-1].sum(axis=1)
    return MeasureEstimate(estimate, ranks.average_precisions[..., None], row_counts, reasons, replicates, df)


AVERAGE_PRECISION = replace(
    AUROC,
    name="average_precision",
    label="average precision",
    description="The mean, over the positive rows, of the precision among the rows with an equal or higher score",
    estimator=_estimate_average_precision,
    per_member=False,
    reports_benefit=False,
)
