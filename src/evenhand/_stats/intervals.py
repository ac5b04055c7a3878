"""Vectorized per-group estimates, with confidence intervals for each group and for pairwise differences and ratios.

Throughout, `alpha` is one minus the two-sided confidence level, and `i` and `j` are arrays of group indices of shape
(n_pairs,).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, expit, logit, ndtri, stdtrit

from evenhand._stats.jackknife import compute_covariance
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide

# With at most this many events or non-events, the Wilson interval undercovers at small alpha.
_MAX_EVENTS_FOR_EXACT_LIMITS = 10


class Interval(NamedTuple):
    """Point estimates and their confidence limits, as three arrays of the same shape."""

    estimate: FloatArray
    low: FloatArray
    high: FloatArray

    def take(self, indices: IntArray) -> Interval:
        """Select the intervals at `indices`."""
        return Interval(self.estimate[indices], self.low[indices], self.high[indices])


class Brackets(NamedTuple):
    """Per-group intervals that bound the confidence limits of every pair's gap. For ratios, they are on the log scale.

    The lower limit of groups (i, j) is between outer.low[i] - outer.high[j] and inner.low[i] - inner.high[j]. The upper
    limit is between inner.high[i] - inner.low[j] and outer.high[i] - outer.low[j].
    """

    inner: Interval
    outer: Interval

    @classmethod
    def from_margins(cls, value: FloatArray, inner: FloatArray, outer: FloatArray) -> Brackets:
        """Build the brackets from their lower and upper margins, each of shape (2, n_groups)."""
        with np.errstate(invalid="ignore"):
            return cls(*(Interval(value, value - lower, value + upper) for lower, upper in (inner, outer)))

    def to_log_scale(self) -> Brackets:
        with np.errstate(divide="ignore", invalid="ignore"):
            return Brackets(*(Interval(*np.log(interval)) for interval in self))

    @property
    def is_unbounded(self) -> BoolArray:
        """A mask of the groups for whose pairs the bounds do not hold."""
        return np.asarray(~np.isfinite(np.array(self)).all(axis=(0, 1)))


class SizeBounds(NamedTuple):
    """Upper bounds on the absolute gap of groups (i, j), and on its confidence limits: first[:, i] + second[:, j].

    Both arrays have shape (3, n_groups), in the order of `Interval`. Each bound holds in one of a pair's two orders, or
    else the value is 0, unless one of the groups has a bound that is not finite.
    """

    first: FloatArray
    second: FloatArray


def bound_quadrature_sums(margins: FloatArray) -> FloatArray:
    """Return f(margins), such that √(x² + y²) is at most f(x) + f(y), and equals it at the median margin.

    f is a Huber function plus a constant.
    """
    if not (is_positive := (margins > 0) & np.isfinite(margins)).any():
        return margins
    knot = np.sqrt(2) * np.median(margins[is_positive])
    return np.where(margins < knot, np.minimum(margins, knot) ** 2 / (2 * knot) + knot / 4, margins - knot / 4)


def compute_critical_value(alpha: float, df: FloatArray | None = None) -> FloatArray:
    """Compute the two-sided critical value of the normal distribution, or of Student's t if `df` is given."""
    if df is None:
        return np.asarray(-ndtri(alpha / 2))
    return np.asarray(-stdtrit(np.maximum(df, 1), alpha / 2))


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def compute_wilson_interval(rate: FloatArray, effective_n: FloatArray, z: FloatArray) -> Interval:
    """Compute the Wilson score interval of each proportion.

    Args:
        rate: Observed proportions.
        effective_n: Effective sample sizes, which are below the row counts under weights or clusters.
        z: The critical value.
    """
    shrinkage = z**2 / effective_n
    center = (rate + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(np.maximum(shrinkage * rate * (1 - rate), 0) + shrinkage**2 / 4) / (1 + shrinkage)
    low, high = np.maximum(center - half_width, 0), np.maximum(center + half_width, rate)
    return Interval(rate, np.minimum(low, rate), np.minimum(high, 1))


def _compute_exact_lower_limit(
    rate: FloatArray, effective_n: FloatArray, extra_weight: FloatArray, alpha: float
) -> FloatArray:
    """Compute a lower limit from a beta distribution, after adding one non-event row to the sample.

    `extra_weight` is that row's weight as a fraction of the total weight. With equal weights this is the
    Clopper-Pearson limit; with unequal weights it follows Fay and Feuer (1997).
    """
    non_event_weight = 1 - rate + extra_weight
    total_weight = 1 + extra_weight
    event_term = non_event_weight**2 * rate / effective_n
    non_event_term = rate**2 * ((1 - rate) / effective_n + extra_weight**2)
    variance = (event_term + non_event_term) / total_weight**4
    mean = rate / total_weight
    with np.errstate(divide="ignore", invalid="ignore"):
        concentration = mean * (1 - mean) / variance
        return np.where(rate > 0, betaincinv(mean * concentration, (1 - mean) * concentration, alpha / 2), 0.0)


def compute_absolute_interval(signed: Interval) -> Interval:
    """Convert an interval for x into an interval for |x|."""
    return Interval(
        np.abs(signed.estimate),
        np.maximum(np.maximum(signed.low, -signed.high), 0),
        np.maximum(np.abs(signed.low), np.abs(signed.high)),
    )


def widen_interval(interval: Interval, variance: FloatArray, alpha: float, *, log_scale: bool = False) -> Interval:
    """Add an independent `variance` to both sides of `interval`, in quadrature.

    With `log_scale`, `variance` is that of the logarithm. A variance that is not positive leaves the limits unchanged.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        center, low, high = np.log(interval) if log_scale else interval
        squared_margin = compute_critical_value(alpha) ** 2 * variance
        low = center - np.sqrt((center - low) ** 2 + squared_margin)
        high = center + np.sqrt((high - center) ** 2 + squared_margin)
        limits = np.exp([low, high]) if log_scale else np.array([low, high])
    low, high = np.where((variance > 0) & ~np.isnan(limits), limits, (interval.low, interval.high))
    return Interval(interval.estimate, low, high)


class Estimate(ABC):
    """One estimated value for each group, with confidence intervals.

    By default, pairwise intervals recover variances from each group's confidence limits (MOVER; Zou and Donner 2008).

    Attributes:
        value: Point estimates, of shape (n_groups,).
        shared_replicates: Jackknife replicates of shape (n_groups, n_buckets) if clusters can span groups, which
            correlates the groups' errors. None if the groups are independent.
        is_absolute: Whether differences are unsigned magnitudes.
    """

    value: FloatArray
    shared_replicates: FloatArray | None = None
    is_absolute = False

    @property
    def base(self) -> Estimate:
        """The underlying estimate, without any wrapper that widens its intervals."""
        return self

    @abstractmethod
    def compute_interval(self, alpha: float) -> Interval:
        """Compute each group's confidence interval."""

    @cached_property
    def _intervals(self) -> dict[float, Interval]:
        return {}

    def get_interval(self, alpha: float) -> Interval:
        """Return the cached result of `compute_interval`, which the caller must not modify."""
        if alpha not in self._intervals:
            self._intervals[alpha] = self.compute_interval(alpha)
        return self._intervals[alpha]

    def compute_brackets(self, form: str, alpha: float) -> Brackets | None:
        """Compute bounds on the limits that `compute_gap` gives, or return None if there are none.

        A subclass that overrides `compute_difference` or `compute_ratio` must override this too.
        """
        value, low, high = self.get_interval(alpha)
        margins = np.abs([value - low, high - value])
        # Margins x and y combine to at most x + y and, if the groups are independent, to at least (x + y) / √2.
        is_independent = self.shared_replicates is None
        outer = bound_quadrature_sums(margins) if is_independent and form != "ratio" else margins
        brackets = Brackets.from_margins(value, margins * is_independent / np.sqrt(2), outer)
        return brackets.to_log_scale() if form == "ratio" else brackets

    def compute_size_bounds(self, form: str, alpha: float) -> SizeBounds | None:
        """Compute bounds on the size of each gap, on the log scale for ratios, or return None if there are none."""
        if (brackets := self.compute_brackets(form, alpha)) is None:
            return None
        (value, inner_low, inner_high), (_, outer_low, outer_high) = brackets
        return SizeBounds(np.array([value, inner_low, outer_high]), -np.array([value, inner_high, outer_low]))

    def compute_gap(self, form: str, i: IntArray, j: IntArray, alpha: float) -> Interval:
        """Compute each pair's ratio if `form` is "ratio", and otherwise its difference."""
        if form == "ratio":
            return self.compute_ratio(i, j, alpha)
        return self.compute_difference(i, j, alpha)

    def get_pair_values(self, i: IntArray, j: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the two values that each pair's gap compares."""
        return self.value[i], self.value[j]

    def compute_unmatched_fraction(self, i: IntArray, j: IntArray) -> FloatArray:
        """Compute, for each pair, the largest fraction of either group that its gap excludes."""
        return np.zeros(len(i))

    def compute_difference(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        """Compute the confidence interval of value[i] - value[j]."""
        value, low, high = self.get_interval(alpha)
        lower, upper, correlation = value - low, high - value, self._compute_correlation(i, j)

        def combine_margins(x: FloatArray, y: FloatArray) -> FloatArray:
            variance = x**2 + y**2
            return np.sqrt(variance if correlation is None else np.maximum(variance - 2 * correlation * x * y, 0))

        difference = value[i] - value[j]
        lower_margin, upper_margin = combine_margins(lower[i], upper[j]), combine_margins(upper[i], lower[j])
        return Interval(difference, difference - lower_margin, difference + upper_margin)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def compute_ratio(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        """Compute the confidence interval of value[i] / value[j]."""
        intervals = self.get_interval(alpha)
        numerator, denominator = intervals.take(i), intervals.take(j)
        correlation = self._compute_correlation(i, j)
        return Interval(
            # Without rounding, (4/25) / (5/25) would be below 0.8.
            (numerator.estimate / denominator.estimate).round(14),
            _compute_ratio_lower_limit(numerator, denominator, correlation),
            1 / _compute_ratio_lower_limit(denominator, numerator, correlation),
        )

    def _compute_correlation(self, i: IntArray, j: IntArray) -> FloatArray | None:
        """Compute the correlation of each pair's errors, or return None if the groups are independent."""
        if self.shared_replicates is None:
            return None
        variance = (self.shared_replicates**2).sum(axis=1)
        correlation = divide(compute_covariance(self.shared_replicates, i, j), np.sqrt(variance[i] * variance[j]))
        return np.nan_to_num(correlation, posinf=0, neginf=0)


def _compute_ratio_lower_limit(
    numerator: Interval, denominator: Interval, correlation: FloatArray | None
) -> FloatArray:
    """Solve for the R at which the lower limit of numerator - R * denominator is 0 (Donner and Zou 2012)."""
    numerator_margin = numerator.estimate - numerator.low
    denominator_margin = denominator.high - denominator.estimate
    # R is the smaller root of quadratic * R² - 2 * linear * R + constant.
    quadratic = denominator.estimate**2 - denominator_margin**2
    linear = numerator.estimate * denominator.estimate
    if correlation is not None:
        linear -= correlation * numerator_margin * denominator_margin
    constant = numerator.estimate**2 - numerator_margin**2
    discriminant = np.maximum(linear**2 - constant * quadratic, 0)
    return np.where(numerator.low <= 0, 0.0, constant / (linear + np.sqrt(discriminant)))


@dataclass
class ProportionEstimate(Estimate):
    """A proportion with a Wilson interval, extended to the exact limits where there are few events.

    Attributes:
        effective_n: Effective sample sizes.
        df: Degrees of freedom of a Student's t critical value. None selects the normal critical value.
        max_weight_fraction: With sample weights, the largest weight that a row in the denominator could have had, as a
            fraction of the denominator's total weight.
    """

    value: FloatArray
    effective_n: FloatArray
    df: FloatArray | None = None
    shared_replicates: FloatArray | None = None
    max_weight_fraction: FloatArray | float = 0.0

    @cached_property
    def max_row_influence(self) -> FloatArray:
        """The approximate maximum change in each proportion from adding one row."""
        return np.fmax(divide(1, self.effective_n), self.max_weight_fraction)

    @cached_property
    def has_few_events(self) -> BoolArray:
        """Whether each group has so few events, or non-events, that it needs exact limits."""
        minority_rate = np.minimum(self.value, 1 - self.value)
        return (minority_rate <= (_MAX_EVENTS_FOR_EXACT_LIMITS + 1e-6) * self.max_row_influence) & np.isfinite(
            self.max_row_influence
        )

    def compute_interval(self, alpha: float) -> Interval:
        interval = compute_wilson_interval(self.value, self.effective_n, compute_critical_value(alpha, self.df))
        needs_exact = self.has_few_events
        if needs_exact.any():
            rate, effective_n = self.value[needs_exact], self.effective_n[needs_exact]
            extra_weight = self.max_row_influence[needs_exact]
            exact_low, complement_low = _compute_exact_lower_limit(
                np.array([rate, 1 - rate]), effective_n, extra_weight, alpha
            )
            interval.low[needs_exact] = np.fmin(interval.low[needs_exact], exact_low)
            interval.high[needs_exact] = np.fmax(interval.high[needs_exact], 1 - complement_low)
        return interval

    def _compute_correlation(self, i: IntArray, j: IntArray) -> FloatArray | None:
        """Cap the correlation below 1: groups that agree in every sampled cluster may differ in an unsampled one."""
        if (correlation := super()._compute_correlation(i, j)) is None:
            return None
        min_effective_n = np.fmin(self.effective_n[i], self.effective_n[j])
        max_correlation = np.maximum(1 - divide(4, min_effective_n), 0)
        return np.fmin(correlation, max_correlation)


@dataclass
class TransformedEstimate(Estimate):
    """A monotonically increasing `function` of the estimate `inner`."""

    inner: Estimate
    function: Callable[[FloatArray], FloatArray]

    def __post_init__(self) -> None:
        self.value = self.function(self.inner.value)
        self.shared_replicates = self.inner.shared_replicates

    def compute_interval(self, alpha: float) -> Interval:
        return Interval(*map(self.function, self.inner.compute_interval(alpha)))


@dataclass
class MeanOfProportions(Estimate):
    """The unweighted mean of proportions that are estimated on disjoint rows, such as balanced accuracy."""

    proportions: Sequence[ProportionEstimate]
    shared_replicates: FloatArray | None = None

    def __post_init__(self) -> None:
        self.value = np.mean([proportion.value for proportion in self.proportions], axis=0)

    def compute_interval(self, alpha: float) -> Interval:
        values, lows, highs = np.array([part.get_interval(alpha) for part in self.proportions]).swapaxes(0, 1)
        low = self.value - self._combine_margins(values - lows)
        high = self.value + self._combine_margins(highs - values)
        return Interval(self.value, np.maximum(low, 0), np.minimum(high, 1))

    def _combine_margins(self, margins: FloatArray) -> FloatArray:
        """Combine margins of shape (n_proportions, n_groups) in quadrature, inflated if clusters correlate them."""
        squared_margin = (margins**2).sum(axis=0)
        if self.shared_replicates is not None:
            independent_variance = sum(
                (proportion.shared_replicates**2).sum(axis=1)
                for proportion in self.proportions
                if proportion.shared_replicates is not None
            )
            joint_variance = (self.shared_replicates**2).sum(axis=1) * len(self.proportions) ** 2
            squared_margin = squared_margin * np.fmax(divide(joint_variance, independent_variance), 1)
        return np.asarray(np.sqrt(squared_margin) / len(self.proportions))


@dataclass
class AucEstimate(Estimate):
    """An area under a curve, with a Student's t interval on the logit scale.

    At an area of 0 or 1 the estimated variance is 0, so a Wilson interval is used instead. Near 0 or 1 the variance is
    unreliable, so each limit also allows for the fraction of misranked rows that the sample could have missed.

    Attributes:
        effective_n: The effective sample size of the rarer label.
    """

    value: FloatArray
    variance: FloatArray
    effective_n: FloatArray
    shared_replicates: FloatArray | None = None

    def compute_interval(self, alpha: float) -> Interval:
        half_width = compute_critical_value(alpha, self.effective_n - 1) * divide(
            np.sqrt(self.variance), self.value * (1 - self.value)
        )
        with np.errstate(invalid="ignore"):
            low, high = expit(logit(self.value) - half_width), expit(logit(self.value) + half_width)

        z = compute_critical_value(alpha)
        missed_fraction = divide(z**2, self.effective_n + z**2)
        low = np.minimum(low, self.value * (1 - missed_fraction))
        high = np.maximum(high, self.value + (1 - self.value) * missed_fraction)

        is_degenerate = (self.variance < 1e-20) | (np.minimum(self.value, 1 - self.value) < 1e-12)
        fallback = compute_wilson_interval(self.value, self.effective_n, z)
        low = np.where(is_degenerate, fallback.low, low)
        high = np.where(is_degenerate, fallback.high, high)
        return Interval(self.value, low, high)


@dataclass
class PointEstimate(Estimate):
    """A value that has no valid confidence interval. Its limits are NaN."""

    value: FloatArray

    def compute_interval(self, alpha: float) -> Interval:
        undefined = np.full_like(self.value, np.nan)
        return Interval(self.value, undefined, undefined)

    def compute_ratio(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        return PointEstimate(divide(self.value[i], self.value[j])).compute_interval(alpha)

    def compute_brackets(self, form: str, alpha: float) -> Brackets:
        brackets = Brackets.from_margins(self.value, *np.zeros((2, 2, 1)))
        return brackets.to_log_scale() if form == "ratio" else brackets


class PairEstimate(Estimate):
    """A quantity that is defined only for pairs. Subclasses override `compute_difference` or `compute_ratio`."""

    def compute_interval(self, alpha: float) -> Interval:
        raise TypeError(f"{type(self).__name__} is defined only for pairs of groups, so it has no per-group interval.")

    def compute_brackets(self, form: str, alpha: float) -> None:
        return None

    def get_pair_values(self, i: IntArray, j: IntArray) -> tuple[FloatArray, FloatArray]:
        return np.full(len(i), np.nan), np.full(len(i), np.nan)


@dataclass
class SampleThresholdEstimate(Estimate):
    """An estimate at a threshold that was computed from the sample.

    Intervals use the larger of the fixed-threshold and moving-threshold variances, so they are valid both at the
    sample threshold and at the population threshold.

    Attributes:
        inner: The estimate that treats the threshold as known.
        fixed: Jackknife replicates with the threshold held fixed, of shape (n_groups, n_buckets).
        moving: Jackknife replicates with the threshold re-estimated without each bucket, of the same shape.
    """

    inner: Estimate
    fixed: FloatArray
    moving: FloatArray

    def __post_init__(self) -> None:
        self.value = self.inner.value

    @property
    def base(self) -> Estimate:
        return self.inner

    def compute_interval(self, alpha: float) -> Interval:
        extra_variance = (self.moving**2 - self.fixed**2).sum(axis=1)
        value, low, high = widen_interval(self.inner.compute_interval(alpha), extra_variance, alpha)
        in_unit_range = (value >= 0) & (value <= 1)
        low = np.where(in_unit_range, np.maximum(low, 0), low)
        high = np.where(in_unit_range, np.minimum(high, 1), high)
        return Interval(value, low, high)

    def compute_difference(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        return widen_interval(self.inner.compute_difference(i, j, alpha), self._compute_extra_variance(i, j, 1), alpha)

    def compute_ratio(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        log_derivative = np.nan_to_num(divide(1, self.value), posinf=0)[:, None]
        extra_variance = self._compute_extra_variance(i, j, log_derivative)
        return widen_interval(self.inner.compute_ratio(i, j, alpha), extra_variance, alpha, log_scale=True)

    def compute_brackets(self, form: str, alpha: float) -> Brackets | None:
        if (brackets := self.inner.compute_brackets(form, alpha)) is None:
            return None
        error = np.linalg.norm(self.moving, axis=1)
        margin = compute_critical_value(alpha) * (divide(error, self.value) if form == "ratio" else error)
        value, low, high = brackets.outer
        with np.errstate(invalid="ignore"):
            return Brackets(brackets.inner, Interval(value, low - margin, high + margin))

    def _compute_extra_variance(self, i: IntArray, j: IntArray, scale: FloatArray | float) -> FloatArray:
        """Compute the variance that estimating the threshold adds to each pair's difference of scaled values."""
        moving_variance = _compute_difference_variance(self.moving * scale, i, j)
        return moving_variance - _compute_difference_variance(self.fixed * scale, i, j)


def _compute_difference_variance(replicates: FloatArray, i: IntArray, j: IntArray) -> FloatArray:
    variance = np.einsum("gb,gb->g", replicates, replicates)
    return variance[i] + variance[j] - 2 * compute_covariance(replicates, i, j)


def compute_moving_threshold_replicates(
    fixed_replicates: FloatArray, value_change: FloatArray, target_change: FloatArray, target_replicates: FloatArray
) -> FloatArray:
    """Approximate the jackknife replicates of a threshold that is re-estimated without each bucket (Woodruff 1952).

    The threshold holds a target rate constant, so it moves to cancel that rate's sampling error.

    Args:
        fixed_replicates: Replicates at a fixed threshold, of shape (n_groups, n_buckets).
        value_change: The change in each group's value between two thresholds that bracket the estimated one.
        target_change: The change in the target rate between the same two thresholds.
        target_replicates: Replicates of the target rate at a fixed threshold.
    """
    slope = np.nan_to_num(divide(value_change, target_change), posinf=0, neginf=0)
    return fixed_replicates - slope[:, None] * target_replicates
