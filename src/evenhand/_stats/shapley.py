"""Shapley decomposition of a difference between two groups' means, by permutation sampling on pairs of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide
from evenhand._utils.progress import track_progress

_MIN_DRAW_COUNT = 8_000
_DRAWS_PER_BATCH = 10_000
# A relative change below this is floating-point error.
_RELATIVE_TOLERANCE = 1e-13

# Evaluates rows that mix two rows' features. Its arguments are the group's row indices, the reference's row indices,
# and a mask of shape (n_draws, n_features) that is True where the feature comes from the group's row.
ValueFunction = Callable[[IntArray, IntArray, BoolArray], FloatArray]


class GroupSample(NamedTuple):
    """One group's sample.

    Attributes:
        rows: Row indices.
        weights: The rows' weights, normalized to sum to 1.
        clusters: The rows' cluster ids, or their row indices if there are no clusters.
    """

    rows: IntArray
    weights: FloatArray
    clusters: IntArray


@dataclass(frozen=True)
class ShapleyEstimate:
    """Each feature's contribution to the difference. Arrays have shape (n_features,)."""

    estimate: FloatArray
    variance: FloatArray
    df: FloatArray
    draw_count: int

    def compute_margin(self, alpha: float) -> FloatArray:
        """Compute the half-width of each contribution's two-sided Student's t interval."""
        return np.asarray(stdtrit(self.df, 1 - alpha / 2) * np.sqrt(self.variance))


def estimate_shapley_values(
    value_function: ValueFunction,
    group: GroupSample,
    reference: GroupSample,
    feature_count: int,
    rng: np.random.Generator,
) -> ShapleyEstimate:
    """Estimate each feature's Shapley value for the mean of `group` minus the mean of `reference`."""
    round_count = math.ceil(_MIN_DRAW_COUNT / (len(group.rows) + len(reference.rows)))
    pairings = [_draw_row_pairs(group.weights, reference.weights, rng) for _ in range(round_count)]
    group_indices, reference_indices, pair_weights = map(np.concatenate, zip(*pairings, strict=True))
    draw_count = len(pair_weights)

    group_totals = np.zeros((len(group.rows), feature_count))
    reference_totals = np.zeros((len(reference.rows), feature_count))
    for start in track_progress(range(0, draw_count, _DRAWS_PER_BATCH), "Estimating Shapley values"):
        batch = slice(start, start + _DRAWS_PER_BATCH)
        group_rows, reference_rows = group.rows[group_indices[batch]], reference.rows[reference_indices[batch]]
        contributions = _sample_contributions(value_function, group_rows, reference_rows, feature_count, rng)
        weighted_contributions = contributions * pair_weights[batch, None] / round_count
        np.add.at(group_totals, group_indices[batch], weighted_contributions)
        np.add.at(reference_totals, reference_indices[batch], weighted_contributions)

    estimate = group_totals.sum(axis=0)
    variance, df = _estimate_variance([group, reference], [group_totals, reference_totals], estimate)
    return ShapleyEstimate(estimate, variance, df, draw_count)


def _draw_row_pairs(
    group_weights: FloatArray, reference_weights: FloatArray, rng: np.random.Generator
) -> tuple[IntArray, IntArray, FloatArray]:
    """Draw a random coupling of two weighted samples.

    Each sample is shuffled and divides [0, 1] into segments as long as its rows' weights. Rows whose segments overlap
    form a pair, weighted by the length of the overlap, so every row contributes exactly its own weight.

    Returns:
        Each pair's index into `group_weights`, its index into `reference_weights`, and its weight.
    """
    group_order, group_ends = _shuffle_segments(group_weights, rng)
    reference_order, reference_ends = _shuffle_segments(reference_weights, rng)
    breakpoints = np.union1d(group_ends, reference_ends)
    group_indices = group_order[np.searchsorted(group_ends, breakpoints)]
    reference_indices = reference_order[np.searchsorted(reference_ends, breakpoints)]
    return group_indices, reference_indices, np.diff(breakpoints, prepend=0)


def _shuffle_segments(weights: FloatArray, rng: np.random.Generator) -> tuple[IntArray, FloatArray]:
    """Return a random permutation, and the normalized cumulative weights in that order."""
    order = rng.permutation(len(weights))
    cumulative_weights = np.cumsum(weights[order])
    return order, cumulative_weights / cumulative_weights[-1]


def _sample_contributions(
    value_function: ValueFunction,
    group_rows: IntArray,
    reference_rows: IntArray,
    feature_count: int,
    rng: np.random.Generator,
) -> FloatArray:
    """Replace each reference row's features with its paired row's, one at a time in random order.

    Returns:
        The change in value that each replacement causes, of shape (n_draws, n_features).
    """
    feature_ranks = rng.permuted(np.tile(np.arange(feature_count), (len(group_rows), 1)), axis=1)
    values = np.column_stack(
        [value_function(group_rows, reference_rows, feature_ranks < step) for step in range(feature_count + 1)]
    )
    changes = np.diff(values, axis=1)
    changes[np.abs(changes) < _RELATIVE_TOLERANCE * np.abs(values[:, 1:])] = 0
    return np.take_along_axis(changes, feature_ranks, axis=1)


def _estimate_variance(
    samples: list[GroupSample], row_totals: list[FloatArray], estimate: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Estimate the variance of a two-sample U-statistic, and its Welch degrees of freedom.

    Each row's mean contribution includes its Monte Carlo error, so the variance does too. A small sample can miss the
    rare rows with the most influence, so each sample gets two pseudo-rows, whose influence is that of the rows that
    dominate the variance in either sample.
    """
    cluster_ids = np.union1d(*(sample.clusters for sample in samples))
    influence = np.zeros((2, len(cluster_ids), len(estimate)))
    effective_n = np.zeros((2, 1))
    for index, (sample, totals) in enumerate(zip(samples, row_totals, strict=True)):
        cluster_indices = np.searchsorted(cluster_ids, sample.clusters)
        np.add.at(influence[index], cluster_indices, totals - sample.weights[:, None] * estimate)
        effective_n[index] = max(1 / np.square(np.bincount(cluster_indices, sample.weights)).sum(), 2)
    influence *= np.sqrt(effective_n / (effective_n - 1))[..., None]

    sample_variances = np.square(influence).sum(axis=1)
    # The mean squared influence, with each cluster weighted by its contribution to the variance.
    dominant_squared_influence = np.nan_to_num(divide((influence**4).sum(axis=1), sample_variances))
    pseudo_row_variances = 2 * (dominant_squared_influence * effective_n**2).max(axis=0) / effective_n**2
    total_variances = sample_variances + pseudo_row_variances
    df = divide(total_variances.sum(axis=0) ** 2, (total_variances**2 / (effective_n - 1)).sum(axis=0))
    variance = np.square(influence.sum(axis=0)).sum(axis=0) + pseudo_row_variances.sum(axis=0)
    return variance, np.nan_to_num(df, nan=1)
