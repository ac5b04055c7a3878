"""Find the few pairs of groups that can be extreme, so that the intervals of the other pairs need not be computed."""

from collections.abc import Iterable

import numpy as np

from evenhand._stats.intervals import Estimate, Interval, compute_absolute_interval
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray

# With fewer groups, computing every pair's interval is faster than screening.
MIN_GROUPS_TO_SCREEN = 40
# The search for the largest gap starts from this many groups with the highest value of each bound.
_SEEDS_PER_BOUND = 5
# Screening keeps a pair that misses a criterion by less than this, which exceeds any rounding error.
_SCREENING_TOLERANCE = 1e-6

# Per-group values x and y, and a minimum. Groups (i, j) meet it if x[i] - y[j] is at least the minimum.
type Criterion = tuple[FloatArray, FloatArray, float]


def enumerate_pairs(groups: IntArray) -> tuple[IntArray, IntArray]:
    """Return the two group indices of every unordered pair, with the smaller index first."""
    first, second = np.nonzero(groups[:, None] < groups)
    return groups[first], groups[second]


def sort_pairs(i: IntArray, j: IntArray, group_count: int) -> tuple[IntArray, IntArray]:
    """Return the distinct unordered pairs of two different groups among (i, j), in the order of `enumerate_pairs`."""
    is_pair = np.zeros(group_count**2, dtype=bool)
    is_pair[np.minimum(i, j) * group_count + np.maximum(i, j)] = i != j
    return np.divmod(np.flatnonzero(is_pair), group_count)


def screen_pairs(groups: IntArray, is_kept: BoolArray, criteria: Iterable[Criterion]) -> tuple[IntArray, IntArray]:
    """Return the pairs of `enumerate_pairs` that have a group with `is_kept`, or meet a criterion in either order.

    `groups` is ascending. `is_kept` and the criteria cover all groups, including those that are not in `groups`.
    """
    kept, screened = groups[is_kept[groups]], groups[~is_kept[groups]]
    firsts, seconds = [np.repeat(kept, len(groups))], [np.tile(groups, len(kept))]
    for x, y, minimum in criteria:
        ascending = screened[np.argsort(y[screened])]
        max_y = x[screened] - minimum + _SCREENING_TOLERANCE
        counts = np.where(np.isnan(max_y), 0, np.searchsorted(y[ascending], max_y, side="right"))
        firsts.append(np.repeat(screened, counts))
        seconds.append(ascending[np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)])
    return sort_pairs(np.concatenate(firsts), np.concatenate(seconds), len(is_kept))


def compute_extreme_gap(estimate: Estimate, form: str, groups: IntArray, alpha: float) -> tuple[Interval, IntArray]:
    """Compute the largest difference or the smallest ratio between any two `groups`.

    Returns:
        Its interval, of length 1 and Bonferroni-adjusted over all pairs, and its two groups, of shape (2, 1).
    """
    alpha /= len(groups) * (len(groups) - 1) // 2

    def reduce_pairs(i: IntArray, j: IntArray) -> tuple[Interval, IntArray]:
        if not estimate.is_absolute:
            # The larger value goes first in a difference, and the smaller in a ratio.
            is_swapped = (estimate.value[i] < estimate.value[j]) == (form == "difference")
            i, j = np.where(is_swapped, j, i), np.where(is_swapped, i, j)
        gaps = estimate.compute_gap(form, i, j, alpha)
        interval, index = (
            _compute_min_ratio_interval(gaps)
            if form == "ratio"
            else _compute_max_interval(compute_absolute_interval(gaps))
        )
        return interval, np.array([[i[index]], [j[index]]], dtype=np.intp)

    bounds = estimate.compute_size_bounds(form, alpha) if len(groups) >= MIN_GROUPS_TO_SCREEN else None
    if bounds is None or not (is_bounded := np.isfinite(np.array(bounds)).all(axis=(0, 1)))[groups].sum() > 1:
        return reduce_pairs(*enumerate_pairs(groups))
    bounded = groups[is_bounded[groups]]
    seeds = np.unique(bounded[np.concatenate(bounds)[:, bounded].argsort(axis=1)[:, -_SEEDS_PER_BOUND:]])
    # Only a pair that can equal the seeds' largest gap, lower limit or upper limit can change the result.
    sizes = np.ravel(reduce_pairs(*enumerate_pairs(seeds))[0])
    with np.errstate(divide="ignore"):
        sizes = -np.log(sizes[[0, 2, 1]]) if form == "ratio" else sizes
    return reduce_pairs(*screen_pairs(groups, ~is_bounded, zip(bounds.first, -bounds.second, sizes, strict=True)))


def _compute_max_interval(intervals: Interval) -> tuple[Interval, int]:
    """Return an interval of length 1 for the maximum, and the index of the largest estimate. NaNs are ignored."""
    # Rounding keeps floating-point error from breaking ties.
    max_index = int(np.fmax(intervals.estimate, -np.inf).round(12).argmax())
    return Interval(*np.fmax.reduce(intervals, axis=1, keepdims=True)), max_index


def _compute_min_ratio_interval(ratios: Interval) -> tuple[Interval, int]:
    """Return an interval of length 1 for the minimum ratio, and the index of the smallest estimate.

    Every estimate in `ratios` must be at most 1. A pair's true ratio may be above 1, so its reciprocal, whose lower
    limit is 1 / high, is also a candidate for the minimum.
    """
    with np.errstate(divide="ignore"):
        low = np.minimum(ratios.low, 1 / ratios.high)
    high = np.minimum(ratios.high, 1)
    sign: FloatArray = np.where(np.isnan(ratios.estimate), np.nan, -1.0)
    negated, min_index = _compute_max_interval(Interval(-ratios.estimate, high * sign, low * sign))
    return Interval(-negated.estimate, -negated.high, -negated.low), min_index


def compute_ratio_to_highest(estimate: Estimate, groups: IntArray, alpha: float) -> tuple[FloatArray, FloatArray]:
    """Compute the confidence limits of the ratio of each of `groups` to the highest of them.

    That ratio is the minimum of the ratios to all groups, so the limits hold whichever group truly has the highest.
    """
    limits = np.ones((2, len(groups)))
    for side, level in enumerate((alpha, alpha / max(len(groups) - 1, 1))):
        is_candidate = groups[:, None] != groups
        if len(groups) >= MIN_GROUPS_TO_SCREEN and (brackets := estimate.compute_brackets("ratio", level)):
            inner, outer = (interval.take(groups) for interval in brackets)
            is_unbounded = brackets.is_unbounded[groups]
            is_bounded = is_candidate & ~is_unbounded & ~is_unbounded[:, None]
            ends = (
                ((outer.low, outer.high), (inner.low, inner.high)),
                ((inner.high, inner.low), (outer.high, outer.low)),
            )
            with np.errstate(invalid="ignore"):
                smallest, largest = (x[:, None] - y for x, y in ends[side])
            cutoff = largest.min(axis=1, keepdims=True, where=is_bounded, initial=np.inf) + _SCREENING_TOLERANCE
            is_candidate &= ~is_bounded | (smallest <= cutoff)
        i, j = np.nonzero(is_candidate)
        np.fmin.at(limits[side], i, estimate.compute_ratio(groups[i], groups[j], level)[1 + side])
    return limits[0], limits[1]
