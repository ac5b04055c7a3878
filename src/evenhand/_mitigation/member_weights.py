"""Baselines that weight the members, and so need no group at decision time."""

import numpy as np

from evenhand._mitigation.sample import Sample
from evenhand._utils.arrays import FloatArray

_WEIGHTING_COUNT = 2_000
_TEMPERATURES = 10.0 ** np.arange(2, -6.5, -0.5)
_MAX_BATCH_SCORES = 4_000_000


def sample_dirichlet_weights(member_count: int, seed: int) -> FloatArray:
    """Return weight vectors: each member alone, and then uniform draws from the simplex."""
    draws = np.random.default_rng(seed).dirichlet(np.ones(member_count), max(_WEIGHTING_COUNT - member_count, 0))
    return np.vstack([np.eye(member_count), draws])


def compute_fairness_weights(gaps: FloatArray) -> FloatArray:
    """Weight the members by softmax(-gap / τ), with one weight vector for each temperature τ."""
    weights = np.exp((gaps.min() - gaps) / _TEMPERATURES[:, None])
    return weights / weights.sum(axis=1, keepdims=True)


def sum_weighted_selections(
    weightings: FloatArray, member_scores: FloatArray, sample: Sample, threshold: float
) -> FloatArray:
    """Sum the rows whose weighted mean score is above `threshold`, as (n_weightings, n_groups, 2 labels)."""
    selected = np.zeros((len(weightings), sample.totals.size))
    batch_size = max(_MAX_BATCH_SCORES // len(weightings), 1)
    for cell in np.flatnonzero(sample.totals):
        indices = np.flatnonzero(sample.cell_codes == cell)
        for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
            is_selected = weightings @ member_scores[:, batch] > threshold
            if sample.weights is None:
                selected[:, cell] += np.count_nonzero(is_selected, axis=1)
            else:
                selected[:, cell] += is_selected @ sample.weights[batch]
    return selected.reshape(len(weightings), -1, 2)
