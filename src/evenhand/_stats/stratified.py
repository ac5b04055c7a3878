"""Direct standardization: comparing two groups after averaging each over strata with the same pooled weights."""

from dataclasses import dataclass, replace

import numpy as np

from evenhand._stats import jackknife
from evenhand._stats.intervals import Estimate, Interval, PairEstimate, ProportionEstimate, widen_interval
from evenhand._stats.t_intervals import MeanEstimate, VarianceComponent
from evenhand._utils.arrays import FloatArray, IntArray, divide

# A cell with fewer rows gets at least the variance that its group's per-row variance implies.
_MIN_ROWS_PER_CELL = 5


@dataclass
class StratifiedEstimate(PairEstimate):
    """Pairwise gaps, each standardized over the strata that contain both groups of the pair.

    A cell is one group within one stratum.

    Attributes:
        values: Each cell's estimate, or NaN if it has no rows, of shape (n_groups, n_strata).
        cell_sizes: Each cell's sample size, of shape (n_groups, n_strata).
        replicates: Each cell's jackknife replicates, of shape (n_groups, n_strata, n_buckets).
        cell_weights: The weight of the measure's denominator in each cell, of shape (n_groups, n_strata).
        stratum_weights: The weight of the measure's denominator over all groups, of shape (n_strata,).
        bucket_weights: The weight of all rows, of shape (n_strata, n_buckets).
        unstratified: The unstratified estimate.
        unstratified_variance: The variance of the unstratified estimate, of shape (n_groups,).
        df: The degrees of freedom of that variance.
        clustered: Whether the rows have clusters.
    """

    values: FloatArray
    cell_sizes: FloatArray
    replicates: FloatArray
    cell_weights: FloatArray
    stratum_weights: FloatArray
    bucket_weights: FloatArray
    unstratified: Estimate
    unstratified_variance: FloatArray
    df: FloatArray
    clustered: bool

    def compute_dropped_fraction(self, i: IntArray, j: IntArray) -> FloatArray:
        """Compute, for each pair, the fraction of the pooled weight in strata that lack one of its groups."""
        return np.maximum(1 - divide(self._get_common_weights(i, j).sum(axis=1), self.stratum_weights.sum()), 0)

    def compute_unmatched_fraction(self, i: IntArray, j: IntArray) -> FloatArray:
        is_dropped = self._get_common_weights(i, j) == 0

        def compute_fraction(groups: IntArray) -> FloatArray:
            return divide((self.cell_weights[groups] * is_dropped).sum(axis=1), self.cell_weights[groups].sum(axis=1))

        return np.fmax(compute_fraction(i), compute_fraction(j))

    def get_pair_values(self, i: IntArray, j: IntArray) -> tuple[FloatArray, FloatArray]:
        weights = self._get_common_weights(i, j)

        def compute_mean(groups: IntArray) -> FloatArray:
            return divide((weights * np.nan_to_num(self.values[groups])).sum(axis=1), weights.sum(axis=1))

        return compute_mean(i), compute_mean(j)

    def estimate_pair_means(self, i: IntArray, j: IntArray) -> tuple[MeanEstimate, FloatArray]:
        """Estimate the standardized mean of both groups of each pair, including the error of the stratum weights.

        Returns:
            The estimate and its effective sample sizes, of length 2 * n_pairs: the groups `i`, then the groups `j`.
        """
        groups, value = np.append(i, j), np.append(*self.get_pair_values(i, j))
        weights = np.tile(self._normalize_common_weights(i, j), (2, 1))
        replicates, small_cell_variance, kish_n = self._compute_sampling_errors(groups, weights)
        if replicates.shape[1] == self.bucket_weights.shape[1]:
            deviations = np.nan_to_num(self.values[groups] - value[:, None])
            replicates += self._compute_weight_replicates(weights * deviations)
        return self._build_mean_estimate(groups, value, replicates, small_cell_variance), kish_n

    def compute_gap(self, form: str, i: IntArray, j: IntArray, alpha: float) -> Interval:
        weights = self._normalize_common_weights(i, j)
        first, second = self.get_pair_values(i, j)
        groups, value = np.append(i, j), np.append(first, second)
        estimate = self._estimate_with_fixed_weights(groups, np.vstack([weights, weights]), value)
        pair_indices = np.arange(len(i))
        interval = estimate.compute_gap(form, pair_indices, len(i) + pair_indices, alpha)

        # The stratum weights are estimates too, which adds variance where the gap differs between strata.
        if form == "ratio":
            deviations = divide(self.values[i], first[:, None]) - divide(self.values[j], second[:, None])
        else:
            deviations = self.values[i] - self.values[j] - (first - second)[:, None]
        if form == "standardised_difference" and isinstance(self.unstratified, MeanEstimate):
            deviations = divide(deviations, self.unstratified.deviation[0])
        deviations = np.nan_to_num(deviations, posinf=0, neginf=0)
        jackknife_variance = (self._compute_weight_replicates(weights * deviations) ** 2).sum(axis=1)
        multinomial_variance = divide(
            (weights * deviations**2).sum(axis=1), (weights > 0) @ self.cell_sizes.sum(axis=0)
        )
        weight_variance = np.fmax(jackknife_variance, multinomial_variance)
        return widen_interval(interval, weight_variance, alpha, log_scale=form == "ratio")

    def compute_difference(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        return self.compute_gap("difference", i, j, alpha)

    def _get_common_weights(self, i: IntArray, j: IntArray) -> FloatArray:
        """Return unnormalized stratum weights of shape (n_pairs, n_strata), with 0 where either group is absent."""
        return np.where(np.isnan(self.values[i] + self.values[j]), 0, self.stratum_weights)

    def _normalize_common_weights(self, i: IntArray, j: IntArray) -> FloatArray:
        weights = self._get_common_weights(i, j)
        return np.nan_to_num(divide(weights, weights.sum(axis=1, keepdims=True)))

    def _compute_weight_replicates(self, weighted_deviations: FloatArray) -> FloatArray:
        """Compute the jackknife replicates that are due to estimating the stratum weights.

        `weighted_deviations`, of shape (n_means, n_strata), is each stratum's weight times its deviation from the mean.
        """
        bucket_fractions = np.nan_to_num(divide(self.bucket_weights, self.bucket_weights.sum(axis=1, keepdims=True)))
        return jackknife.compute_replicates(-weighted_deviations @ bucket_fractions)

    def _compute_sampling_errors(
        self, groups: IntArray, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Compute the sampling error of standardized means, for fixed `weights` of shape (len(groups), n_strata).

        Returns:
            Each mean's jackknife replicates, the additional variance of its undersized cells, and its Kish effective
            sample size.
        """
        replicates = np.empty((len(groups), self.replicates.shape[-1]))
        for group in np.unique(groups):
            replicates[groups == group] = weights[groups == group] @ self.replicates[group]

        per_row_variance = self.unstratified_variance * self.cell_sizes.sum(axis=1)
        implied_variance = np.nan_to_num(divide(per_row_variance[:, None], self.cell_sizes), posinf=0)
        variance_deficit = np.maximum(implied_variance - (self.replicates**2).sum(axis=-1), 0)
        variance_deficit = np.where(self.cell_sizes < _MIN_ROWS_PER_CELL, variance_deficit, 0)
        small_cell_variance = (weights**2 * variance_deficit[groups]).sum(axis=1)

        included_cell_sizes = np.where(weights > 0, self.cell_sizes[groups], np.nan)
        kish_n = divide(1, np.nansum(divide(weights**2, included_cell_sizes), axis=1))
        return replicates, small_cell_variance, kish_n

    def _build_mean_estimate(
        self, groups: IntArray, value: FloatArray, replicates: FloatArray, small_cell_variance: FloatArray
    ) -> MeanEstimate:
        components = [
            VarianceComponent(replicates, self.df[groups], self.clustered),
            VarianceComponent(np.sqrt(small_cell_variance)[:, None], self.df[groups], is_shared=False),
        ]
        if not isinstance(self.unstratified, MeanEstimate):
            return MeanEstimate(value, components)
        # Only the first component, the sampling of rows, depends on the stratification.
        for component in self.unstratified.components[1:]:
            components.append(replace(component, replicates=component.replicates[groups], df=component.df[groups]))
        skewness = None if self.unstratified.skewness is None else self.unstratified.skewness[groups]
        return replace(self.unstratified, value=value, components=components, skewness=skewness)

    def _estimate_with_fixed_weights(self, groups: IntArray, weights: FloatArray, value: FloatArray) -> Estimate:
        """Build the estimate of the standardized means `value`, treating the stratum weights as known."""
        replicates, small_cell_variance, kish_n = self._compute_sampling_errors(groups, weights)
        if not isinstance(self.unstratified, ProportionEstimate):
            return self._build_mean_estimate(groups, value, replicates, small_cell_variance)

        variance = (replicates**2).sum(axis=1) + small_cell_variance
        bernoulli_variance = value * (1 - value)
        effective_n = np.where(variance > 1e-24, divide(bernoulli_variance, variance), kish_n)
        # Strata that nearly determine the decision leave little variance, so allow for a few unsampled exceptions.
        correction = divide(1, kish_n**2 * np.maximum(bernoulli_variance, divide(1, kish_n)))
        effective_n = divide(1, divide(1, effective_n) + correction)
        df = self.df[groups] if self.unstratified.df is None else self.unstratified.df[groups]

        # The largest row weight is a greater fraction of the included strata than of the entire group.
        cell_weights = self.cell_weights[groups]
        included_fraction = divide((cell_weights * (weights > 0)).sum(axis=1), cell_weights.sum(axis=1))
        max_weight_fraction = np.broadcast_to(self.unstratified.max_weight_fraction, len(self.df))[groups]
        max_weight_fraction = np.nan_to_num(divide(max_weight_fraction, included_fraction), posinf=0)
        shared_replicates = replicates if self.clustered else None
        return ProportionEstimate(value, effective_n, df, shared_replicates, max_weight_fraction)
