"""Measures of predicted probabilities: Brier score, log loss, calibration and the mean score."""

import numpy as np

from evenhand._measures import uncertainty
from evenhand._measures.base import (
    CORRECT,
    NO_LABEL,
    OUTCOME_COUNT,
    GroupSums,
    MeasureEstimate,
    MeasureSpec,
    Statistic,
    encode_outcomes,
)
from evenhand._measures.chunks import Chunk, get_member_indices
from evenhand._measures.layout import Layout
from evenhand._measures.means import define_mean, with_standardised_difference
from evenhand._measures.models import Model, ModelOutput
from evenhand._stats.intervals import PointEstimate
from evenhand._utils.arrays import FloatArray, divide

# Probabilities are binned into right-closed intervals of width 0.01, with a separate bin for 0, so that counts are
# exact at every threshold k / 100.
FORECAST_BIN_COUNT = 101


def _get_forecast_shape(layout: Layout, model: Model) -> tuple[int, ...] | None:
    # The axis of length 2 holds the weight, and then the weighted sum of the probabilities.
    return (model.count_members(layout), 2, OUTCOME_COUNT, FORECAST_BIN_COUNT) if layout.has_probabilities else None


def _add_forecasts(sums: FloatArray, chunk: Chunk, output: ModelOutput) -> None:
    probabilities, events = output.outputs.forecast
    bins = probabilities * (100 / (1 + chunk.layout.tie_margin))
    indices = (
        get_member_indices(probabilities),
        encode_outcomes(chunk, events),
        np.ceil(bins, out=bins).astype(np.int32),
    )
    chunk.add_fields_at(sums.swapaxes(1, 2), indices, (None, probabilities))


_FORECAST_HISTOGRAM = Statistic("forecasts", _get_forecast_shape, _add_forecasts)


def get_forecast_histograms(sums: GroupSums, model: Model) -> tuple[FloatArray, FloatArray]:
    """Return the weights and the weighted sums of probabilities, both of shape (group, run, member, outcome, bin)."""
    histograms = sums.get_sums(_FORECAST_HISTOGRAM, model)
    return histograms[:, :, :, 0], histograms[:, :, :, 1]


def merge_calibration_bins(histogram: FloatArray) -> FloatArray:
    """Merge a forecast histogram into ten right-closed bins, with 0 in the first, and drop the unlabelled rows."""
    bin_starts = [0, *range(11, FORECAST_BIN_COUNT, 10)]
    return np.add.reduceat(histogram[..., :NO_LABEL, :], bin_starts, axis=-1)


def _estimate_calibration_error(measure: MeasureSpec, sums: GroupSums, model: Model, _: int | None) -> MeasureEstimate:
    """Estimate the expected calibration error (ECE), without an interval."""
    weights, probability_sums = map(merge_calibration_bins, get_forecast_histograms(sums, model))
    expected_events, observed_events = probability_sums.sum(axis=3), weights[:, :, :, CORRECT]
    member_values = divide(np.abs(expected_events - observed_events).sum(axis=-1), weights.sum(axis=(3, 4)))
    value = member_values.mean(axis=(1, 2))
    # A descriptive measure has no minimum sample size.
    reasons = sums.get_sample_size_reasons(measure, value, np.full(len(sums), np.inf))
    return MeasureEstimate(PointEstimate(value), member_values, sums.row_counts[:, :-1].sum(axis=1), reasons)


BRIER = define_mean(
    "brier",
    "The mean squared error of the probabilities",
    lambda output: output.outputs.brier,
    better="lower",
    label="Brier score",
    requirements=("labels", "probabilities"),
    per_member=True,
    reports_benefit=True,
    # Averaging reduces the Brier score by the variance between members.
    benefit_skew_proxy=uncertainty.EPISTEMIC,
)
LOG_LOSS = define_mean(
    "log_loss",
    "The mean negative log-probability of the true label",
    lambda output: output.outputs.log_loss,
    better="lower",
    requirements=("labels", "probabilities"),
    per_member=True,
)
CALIBRATION_ERROR = MeasureSpec(
    name="calibration_error",
    label="calibration error",
    description="Expected calibration error (ECE), over ten equal-width bins. Biased upward, so descriptive",
    unit="number",
    better="lower",
    statistics=(_FORECAST_HISTOGRAM,),
    estimator=_estimate_calibration_error,
    requirements=("labels", "probabilities"),
    tested_forms=(),
    descriptive=True,
    per_member=True,
)
CALIBRATION_GAP = define_mean(
    "calibration_gap",
    "The mean score minus the base rate. With more than two classes, the mean top probability minus the accuracy",
    lambda output: np.subtract(*output.outputs.forecast)[0],
    better=None,
    signed=True,
    unit="share",
    requirements=("labels", "probabilities"),
    tested_forms=("difference",),
)
MEAN_SCORE = with_standardised_difference(
    define_mean(
        "mean_score",
        "The ensemble's mean score. Its standardised difference is divided by the standard deviation of all rows",
        lambda output: output.outputs.scores[0],
        better=None,
        signed=True,
        requirements=("two_classes",),
        denominator_name="rows",
        forms=("difference", "ratio"),
    )
)
