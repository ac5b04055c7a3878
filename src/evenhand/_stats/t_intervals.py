"""Student's t intervals for estimates with several variance components, and tests over training runs."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtr
lazy from scipy.stats import shapiro

from evenhand._stats.intervals import (
    Brackets,
    Estimate,
    Interval,
    bound_quadrature_sums,
    compute_critical_value,
    widen_interval,
)
from evenhand._stats.jackknife import compute_covariance
from evenhand._utils.arrays import FloatArray, IntArray, divide

# These three constants were tuned in benchmarks/coverage_regression.py.
# Added to the estimated skewness, which small samples underestimate.
_SKEWNESS_BIAS = 0.2
# Above this skewness, the confidence limit on the side of the long tail is unreliable.
MAX_SKEWNESS = 0.35
# The margin on that side is then multiplied by this factor.
_LONG_TAIL_FACTOR = 5

# A variance and its degrees of freedom.
type _VarianceTerm = tuple[FloatArray, FloatArray]


@dataclass
class VarianceComponent:
    """One source of variance, such as the sampling of rows or of training runs.

    Attributes:
        replicates: An array of shape (n_groups, n_replicates), whose sum of squares is each group's variance.
        df: Degrees of freedom, of shape (n_groups,).
        is_shared: Whether the groups share the replicates' sampling units, so that their errors are correlated.
        gaps_only: Whether it comes from the training of the model, and enters gaps but not a group's own interval.
    """

    replicates: FloatArray
    df: FloatArray
    is_shared: bool
    gaps_only: bool = False

    @cached_property
    def variance(self) -> FloatArray:
        return np.asarray((self.replicates**2).sum(axis=1))

    def compute_pair_terms(
        self, i: IntArray, j: IntArray, scale_i: FloatArray, scale_j: FloatArray
    ) -> list[_VarianceTerm]:
        """Compute the (variance, df) terms that this component contributes to scale_i * x[i] - scale_j * x[j]."""
        variance_i, variance_j = self.variance[i] * scale_i**2, self.variance[j] * scale_j**2
        if not self.is_shared:
            return [(variance_i, self.df[i]), (variance_j, self.df[j])]
        covariance = compute_covariance(self.replicates, i, j)
        variance = np.maximum(variance_i + variance_j - 2 * covariance * scale_i * scale_j, 0)
        return [(variance, np.minimum(self.df[i], self.df[j]))]


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _compute_half_width(terms: Sequence[_VarianceTerm], alpha: float) -> FloatArray:
    """Compute the half-width of a Student's t interval, with Satterthwaite's degrees of freedom."""
    variances, dfs = np.array(terms).swapaxes(0, 1)
    total_variance = variances.sum(axis=0)
    inverse_df = ((variances / total_variance) ** 2 / np.maximum(dfs, 1)).sum(axis=0)
    total_df = np.minimum(np.fmax(1 / inverse_df, 1), 1e9)
    return np.asarray(compute_critical_value(alpha, total_df) * np.sqrt(total_variance))


@dataclass
class MeanEstimate(Estimate):
    """An approximately normal estimate, with Student's t intervals.

    Attributes:
        components: Independent sources of variance. The first is the sampling of rows.
        positive: Whether the value is non-negative, in which case per-group intervals are on the log scale.
        deviation: The standard deviation that a standardized difference is divided by, and the variance of its
            logarithm.
        skewness: The skewness of each small-sample estimate, and NaN for the groups that need no correction.
    """

    value: FloatArray
    components: Sequence[VarianceComponent]
    positive: bool = False
    deviation: tuple[float, float] = (np.nan, 0.0)
    skewness: FloatArray | None = None

    def compute_interval(self, alpha: float) -> Interval:
        terms = [(component.variance, component.df) for component in self.components if not component.gaps_only]
        half_width = _compute_half_width(terms, alpha)
        margins = half_width * self._compute_margin_factors(alpha)
        if self.positive:
            log_margins = np.where(margins == 0, 0, divide(margins, self.value))
            return _build_log_scale_interval(self.value, *log_margins)
        lower_margin, upper_margin = margins
        return Interval(self.value, self.value - lower_margin, self.value + upper_margin)

    def compute_gap(self, form: str, i: IntArray, j: IntArray, alpha: float) -> Interval:
        if form != "standardised_difference":
            return super().compute_gap(form, i, j, alpha)
        standard_deviation, log_variance = self.deviation
        standardized = Interval(*divide(self.compute_difference(i, j, alpha), standard_deviation))
        # The standard deviation is 0 if the label is constant.
        with np.errstate(invalid="ignore"):
            return widen_interval(standardized, standardized.estimate**2 * log_variance, alpha)

    def compute_difference(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        lower_margin, upper_margin = self._compute_pair_margins(i, j, np.ones(len(self.value)), alpha)
        difference = self.value[i] - self.value[j]
        return Interval(difference, difference - lower_margin, difference + upper_margin)

    def compute_ratio(self, i: IntArray, j: IntArray, alpha: float) -> Interval:
        log_derivative = divide(1, np.where(self.value > 0, self.value, np.nan))
        log_margins = self._compute_pair_margins(i, j, log_derivative, alpha)
        return _build_log_scale_interval(divide(self.value[i], self.value[j]), *log_margins)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def compute_brackets(self, form: str, alpha: float) -> Brackets | None:
        """Bound each half-width below by the normal one, and above by Banerjee's (1961): a t for each variance term."""
        if form == "standardised_difference":
            return None
        value, derivative = (np.log(self.value), 1 / self.value) if form == "ratio" else (self.value, 1)
        scales = derivative * self._compute_margin_factors(alpha)
        independent = [(part.variance * scales**2, part.df) for part in self.components if not part.is_shared]
        independent_variance = sum((variance for variance, _ in independent), np.zeros_like(scales))
        terms = independent + [
            _bound_shared_term(part, scales, independent_variance) for part in self.components if part.is_shared
        ]
        squared_margins = np.sum([compute_critical_value(alpha, df) ** 2 * variance for variance, df in terms], axis=0)
        outer = bound_quadrature_sums(np.sqrt(squared_margins))
        if form == "ratio":
            # The exponential of a larger margin can overflow.
            outer[outer > 100] = np.inf
        return Brackets.from_margins(value, compute_critical_value(alpha) * np.sqrt(independent_variance / 2), outer)

    def compute_member_fraction(self, i: IntArray, j: IntArray) -> FloatArray:
        """Compute the fraction of each log ratio's variance that comes from `gaps_only` components."""
        scale, variances = divide(1, self.value), np.zeros((2, len(i)))
        with np.errstate(invalid="ignore"):
            for component in self.components:
                terms = component.compute_pair_terms(i, j, scale[i], scale[j])
                variances[int(component.gaps_only)] += sum(variance for variance, _ in terms)
        return divide(variances[1], variances.sum(axis=0))

    def _compute_margin_factors(self, alpha: float) -> FloatArray:
        """Compute the skewness corrections that multiply the lower and upper margins, of shape (2, n_groups)."""
        if self.skewness is None:
            return np.ones((2, len(self.value)))
        t = compute_critical_value(alpha, self.components[0].df)
        return _compute_hall_factor(np.array([-self.skewness, self.skewness]), t)

    def _compute_pair_margins(
        self, i: IntArray, j: IntArray, derivative: FloatArray, alpha: float
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the lower and upper margins of f(value[i]) - f(value[j]) by the delta method, given f'(value)."""

        def compute_margin(scale_i: FloatArray, scale_j: FloatArray) -> FloatArray:
            terms = []
            for component in self.components:
                terms += component.compute_pair_terms(i, j, scale_i, scale_j)
            return _compute_half_width(terms, alpha)

        lower_scale, upper_scale = derivative * self._compute_margin_factors(alpha)
        lower_margin = compute_margin(lower_scale[i], upper_scale[j])
        if self.skewness is None:
            return lower_margin, lower_margin
        return lower_margin, compute_margin(upper_scale[i], lower_scale[j])


def _bound_shared_term(component: VarianceComponent, scales: FloatArray, other_variance: FloatArray) -> _VarianceTerm:
    """Return per-group variances whose sum bounds a shared component's term in a gap, and a bound on its df."""
    # An error that is common to all groups cancels in every gap, and (x - y)² is at most 2x² + 2y².
    replicates = scales[..., None] * component.replicates
    is_finite = np.isfinite(replicates)
    common_error = np.where(is_finite, replicates, 0).sum(axis=(0, 1)) / is_finite.sum(axis=(0, 1))
    variance = 2 * ((replicates - common_error) ** 2).sum(axis=-1)
    # By Jensen's inequality, a term with at most this fraction of the variance can have its df divided by it.
    max_fraction = np.fmax.reduce(variance / (variance + other_variance), axis=None, initial=1e-9)
    min_df = np.maximum(np.fmin.reduce(component.df), 1)
    return variance, np.where(np.isnan(component.df), np.nan, min_df / max_fraction)


def estimate_skewness(replicates: FloatArray) -> FloatArray:
    """Estimate the skewness of a mean from its jackknife replicates, whose signs are opposite to the residuals'."""
    return np.nan_to_num(-divide((replicates**3).sum(axis=1), (replicates**2).sum(axis=1) ** 1.5))


def _compute_hall_factor(skewness: FloatArray, t: FloatArray) -> FloatArray:
    """Compute the ratio of Hall's (1992) upper margin to Student's, at the critical value `t`."""
    corrected = np.clip(skewness + _SKEWNESS_BIAS, 1e-9, MAX_SKEWNESS + _SKEWNESS_BIAS)
    # The clipping at 0 stops at the turning point of Hall's cubic transformation.
    hall_t = 3 / corrected * (1 - np.cbrt(np.maximum(1 - corrected * (t + corrected / 6), 0)))
    factor = np.where(skewness > MAX_SKEWNESS, _LONG_TAIL_FACTOR, np.maximum(hall_t / t, 1))
    return np.where(np.isnan(skewness), 1, factor)


def _build_log_scale_interval(value: FloatArray, lower_margin: FloatArray, upper_margin: FloatArray) -> Interval:
    with np.errstate(over="ignore", invalid="ignore"):
        return Interval(value, value * np.exp(-lower_margin), value * np.exp(upper_margin))


def compute_between_run_component(values: FloatArray) -> VarianceComponent:
    """Compute the variance component of a mean over runs, from `values` of shape (n_groups, n_runs)."""
    group_count, run_count = values.shape
    replicates = (values - values.mean(axis=1, keepdims=True)) / np.sqrt(run_count * (run_count - 1))
    return VarianceComponent(replicates, np.full(group_count, run_count - 1.0), is_shared=True)


def compute_run_statistics(values: FloatArray) -> tuple[float, float, float]:
    """Test whether per-run values have a mean of 0, and whether they are normally distributed.

    Returns:
        The standard deviation, the p-value of a two-sided one-sample t-test, and the Shapiro-Wilk p-value. Both
        p-values are NaN for constant values, and the second is NaN for fewer than 3 runs.
    """
    standard_deviation = float(values.std(ddof=1))
    if not standard_deviation > 1e-15:
        return standard_deviation, np.nan, np.nan
    run_count = len(values)
    t_test_p_value = 2 * stdtr(run_count - 1, -abs(values.mean()) / standard_deviation * np.sqrt(run_count))
    with warnings.catch_warnings(action="ignore"):
        normality_p_value = float(shapiro(values).pvalue) if run_count >= 3 else np.nan
    return standard_deviation, float(t_test_p_value), normality_p_value
