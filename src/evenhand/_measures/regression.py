"""Measures of regression models: predictions, errors, prediction intervals and variances."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from evenhand._measures.base import GroupSums, MeasureEstimate, MeasureSpec
from evenhand._measures.means import (
    MIN_EFFECTIVE_N,
    RowFunction,
    define_mean,
    define_sum_statistic,
    inflate_replicates,
    with_small_sample_correction,
    with_standardised_difference,
)
from evenhand._measures.models import Model, ModelOutput
from evenhand._measures.outputs import RegressionOutputs
from evenhand._measures.prediction_sets import define_coverage
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._measures.uncertainty import IMPURITY, SQUARED_DISTANCE, estimate_member_variance
from evenhand._stats import jackknife
from evenhand._stats.t_intervals import MeanEstimate
from evenhand._utils.arrays import FloatArray, divide

# Both limits come from the simulation in benchmarks/coverage_regression.py.
_MAX_KURTOSIS = 5
_MIN_EFFECTIVE_N_FOR_HEAVY_TAILS = 60


def _make_row_function(get_values: Callable[[RegressionOutputs], FloatArray], *, members: bool = False) -> RowFunction:
    """Apply `get_values` to the evaluated model's outputs or, if `members`, to the individual members' outputs."""

    def get_row_values(output: ModelOutput[Any]) -> FloatArray:
        return get_values(output.members if members else output.outputs)

    return get_row_values


def _with_heavy_tail_check(base_measure: MeasureSpec, *, is_rmse: bool = False) -> MeasureSpec:
    """Return a copy of a mean measure that is not assessable where a few jackknife buckets dominate its variance.

    The values are unbounded, so such a sample has probably missed the most extreme ones. If `is_rmse`, a larger
    effective sample size is required unless the errors' kurtosis is close to that of a normal distribution.
    """

    def estimate_checked(measure: MeasureSpec, sums: GroupSums, model: Model, label: int | None) -> MeasureEstimate:
        result = base_measure.estimator(measure, sums, model, label)
        estimate = result.estimate
        effective_n = jackknife.compute_kish_size(result.replicates**2)
        # By the delta method, the relative variance of the RMSE is (kurtosis - 1) / 4n.
        kurtosis = 1 + 4 * result.n * divide((result.replicates**2).sum(axis=1), estimate.value**2)
        required_n = np.where(is_rmse & (kurtosis > _MAX_KURTOSIS), _MIN_EFFECTIVE_N_FOR_HEAVY_TAILS, MIN_EFFECTIVE_N)
        reasons = list(result.reasons)
        for group in np.flatnonzero(effective_n < required_n):
            reasons[group] = reasons[group] or Reason(ReasonCode.LOW_EFFECTIVE_SIZE, {"size": int(effective_n[group])})
        if isinstance(estimate, MeanEstimate) and estimate.positive:
            sampling, *other_components = estimate.components
            sampling = replace(sampling, replicates=inflate_replicates(sampling.replicates, effective_n))
            estimate.components = [sampling, *other_components]
        return replace(result, reasons=reasons)

    return replace(base_measure, estimator=estimate_checked)


def _as_error_measure(measure: MeasureSpec) -> MeasureSpec:
    """Standardise a mean error by the targets' standard deviation, and allow for heavy tails and small samples."""
    standardised = with_standardised_difference(measure, _make_row_function(lambda outputs: outputs.targets))
    return with_small_sample_correction(_with_heavy_tail_check(standardised))


_define_signed_mean = partial(
    define_mean, better=None, signed=True, follows_favourable=True, tested_forms=("standardised_difference",)
)
_define_variance = partial(define_mean, better="lower", category="uncertainty", denominator_name="rows")

_NEGATIVE_PREDICTION_WEIGHT = define_sum_statistic(
    "negative_predictions", _make_row_function(lambda outputs: 1.0 * (outputs.mean < 0)), labelled_only=False
)
MEAN_PREDICTION = with_small_sample_correction(
    with_standardised_difference(
        _define_signed_mean(
            "mean_prediction",
            "The mean of the predicted values",
            _make_row_function(lambda outputs: outputs.mean),
            requirements=(),
            denominator_name="rows",
            extra_statistics=(_NEGATIVE_PREDICTION_WEIGHT,),
            negative_weight_statistic=_NEGATIVE_PREDICTION_WEIGHT,
        )
    )
)
MEAN_RESIDUAL = _as_error_measure(
    _define_signed_mean(
        "mean_residual",
        "The mean prediction minus label. Its standardised difference is divided by the labels' standard deviation",
        _make_row_function(lambda outputs: outputs.mean - outputs.targets),
    )
)


EPISTEMIC = _define_variance(
    "epistemic",
    "The variance of the members' predictions",
    _make_row_function(lambda outputs: outputs.epistemic, members=True),
    label="epistemic uncertainty",
    requirements=("members",),
    extra_statistics=(SQUARED_DISTANCE,),
    member_variance=partial(estimate_member_variance, SQUARED_DISTANCE),
)
MEAN_ABSOLUTE_ERROR = _as_error_measure(
    define_mean(
        "mean_absolute_error",
        "The mean absolute difference between prediction and label",
        _make_row_function(lambda outputs: np.abs(outputs.residuals).mean(axis=0)),
        better="lower",
        per_member=True,
        reports_benefit=True,
        benefit_skew_proxy=EPISTEMIC,
    )
)


def _with_square_root(base_measure: MeasureSpec) -> MeasureSpec:
    """Return a copy of a mean measure that reports its square root. Replicates are scaled by the delta method."""

    def estimate_root(measure: MeasureSpec, sums: GroupSums, model: Model, label: int | None) -> MeasureEstimate:
        result = base_measure.estimator(measure, sums, model, label)
        assert isinstance(result.estimate, MeanEstimate)
        value = np.sqrt(result.estimate.value)
        slope = np.nan_to_num(divide(0.5, value), posinf=0)[:, None]
        components = [
            replace(component, replicates=component.replicates * slope) for component in result.estimate.components
        ]
        estimate = MeanEstimate(value, components, positive=True)
        return replace(
            result, estimate=estimate, member_values=np.sqrt(result.member_values), replicates=result.replicates * slope
        )

    return replace(base_measure, estimator=estimate_root)


ROOT_MEAN_SQUARED_ERROR = _with_heavy_tail_check(
    _with_square_root(
        define_mean(
            "root_mean_squared_error",
            "The square root of the mean squared error. For the members, their squared errors are pooled",
            _make_row_function(lambda outputs: (outputs.residuals**2).mean(axis=0)),
            better="lower",
            per_member=True,
        )
    ),
    is_rmse=True,
)
INTERVAL_COVERAGE = define_coverage(
    "interval_coverage",
    "The proportion of labels within the model-provided bounds, or else the 90% interval: mean ± 1.645 √predictive",
    _make_row_function(lambda outputs: outputs.compute_coverage_and_size(outputs.default_thresholds)[0]),
    requirements=("labels", "intervals"),
)
INTERVAL_WIDTH = define_mean(
    "interval_width",
    "The mean width of the prediction interval",
    _make_row_function(lambda outputs: outputs.compute_coverage_and_size(outputs.default_thresholds)[1]),
    better="lower",
    requirements=("intervals",),
    denominator_name="rows",
)
ALEATORIC = _define_variance(
    "aleatoric",
    "The mean of the members' predicted variances",
    _make_row_function(lambda outputs: outputs.aleatoric, members=True),
    label="aleatoric uncertainty",
    extra_statistics=(IMPURITY,),
    member_variance=partial(estimate_member_variance, IMPURITY),
    requirements=("variances",),
)
PREDICTIVE = _define_variance(
    "predictive",
    "Aleatoric plus epistemic uncertainty",
    _make_row_function(lambda outputs: outputs.predictive, members=True),
    label="predictive uncertainty",
    requirements=("variances",),
)
