"""The delete-one-bucket jackknife. Rows are hashed into buckets, which are the last axis of every array."""

import numpy as np

from evenhand._utils.arrays import FloatArray, IntArray, divide

# The number of all-event pseudo-buckets that are added to the variance. Tuned in benchmarks/coverage.py.
_PSEUDO_BUCKET_COUNT = 1.5
# An effective event count below this is treated as a single event.
_SINGLE_EVENT_THRESHOLD = 1.5
# A rate is bounded, so one dominant cluster leaves its variance less uncertain than Satterthwaite's formula says.
_MIN_SATTERTHWAITE_DF = 4


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def compute_ratio_and_shifts(numerator: FloatArray, denominator: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute a ratio of totals from per-bucket sums.

    Returns:
        The ratio, of shape (...), and its change when each bucket is left out, of shape (..., n_buckets).
    """
    numerator_total = numerator.sum(axis=-1, keepdims=True)
    denominator_total = denominator.sum(axis=-1, keepdims=True)
    value = numerator_total / denominator_total
    shifts = value * denominator
    shifts -= numerator
    shifts /= denominator_total - denominator
    shifts[~np.isfinite(shifts)] = 0
    return value[..., 0], shifts


def compute_replicates(shifts: FloatArray) -> FloatArray:
    """Center and scale leave-one-out values so that their sum of squares is the jackknife variance."""
    bucket_count = shifts.shape[-1]
    replicates: FloatArray = shifts - shifts.sum(axis=-1, keepdims=True) / bucket_count
    replicates *= ((bucket_count - 1) / bucket_count) ** 0.5
    return replicates


def compute_kish_size(weights: FloatArray) -> FloatArray:
    """Compute Kish's effective sample size, (Σw)² / Σw², over the last axis."""
    return np.fmax(divide(weights.sum(axis=-1) ** 2, (weights**2).sum(axis=-1)), 0)


def compute_effective_sample_size(
    rate: FloatArray, rate_replicates: FloatArray, bucket_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute the effective sample size, p(1 − p) / variance, of a weighted or clustered rate.

    Where the variance is 0, as at a rate of 0 or 1, Kish's effective size of `bucket_weights` is used. A sample with
    few buckets, or with unequal weights, tends to miss the heaviest ones, so the variance is inflated as if by
    `_PSEUDO_BUCKET_COUNT` more buckets that contain only events.

    Returns:
        The effective sample size, and its Satterthwaite degrees of freedom.
    """
    variance = (rate_replicates**2).sum(axis=-1)
    has_variance = variance > 1e-24
    kish_n = compute_kish_size(bucket_weights)
    effective_n = np.where(has_variance, divide(rate * (1 - rate), variance), kish_n)
    effective_n = divide(1, divide(1, effective_n) + divide(_PSEUDO_BUCKET_COUNT, kish_n**2))

    # A single event contributes all the variance, but must not give fewer degrees of freedom than zero events do.
    is_single_event = np.minimum(rate, 1 - rate) * effective_n < _SINGLE_EVENT_THRESHOLD
    satterthwaite_df = np.minimum(kish_n, np.maximum(compute_kish_size(rate_replicates**2), _MIN_SATTERTHWAITE_DF))
    df = np.where(has_variance & ~is_single_event, satterthwaite_df, kish_n)
    nonempty_bucket_count = (bucket_weights > 0).sum(axis=-1)
    return effective_n, np.minimum(nonempty_bucket_count - 1.0, df)


def compute_covariance(group_replicates: FloatArray, i: IntArray, j: IntArray) -> FloatArray:
    """Compute the covariance of each pair of groups (i, j), from replicates of shape (n_groups, n_buckets)."""
    if len(i) <= 8 * len(group_replicates):
        return np.einsum("pb,pb->p", group_replicates[i], group_replicates[j])
    # With many more pairs than groups, the full covariance matrix is cheaper.
    return (group_replicates @ group_replicates.T)[i, j]
