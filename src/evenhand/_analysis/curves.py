"""Build the `curves` table. Curves are descriptive: they have no confidence intervals or verdicts."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from evenhand._analysis.estimates import GroupEstimates
from evenhand._measures import curve_statistics
from evenhand._measures.base import CORRECT, INCORRECT, NO_LABEL
from evenhand._measures.calibration import (
    CALIBRATION_ERROR,
    FORECAST_BIN_COUNT,
    get_forecast_histograms,
    merge_calibration_bins,
)
from evenhand._measures.classification import ACCURACY, AVERAGE_ODDS, SELECTION_RATE, TRUE_POSITIVE_RATE
from evenhand._measures.models import ENSEMBLE, MEMBERS, Model
from evenhand._measures.rates import RateEstimator, compute_confusion
from evenhand._measures.tasks import DEFAULT_RATES
from evenhand._measures.uncertainty import ALEATORIC, EPISTEMIC, IMPURITY
from evenhand._schema.tables import CurveRow
from evenhand._utils.arrays import FloatArray, divide, to_json_numbers

CURVE_STATISTICS = (
    curve_statistics.CERTAINTY_HISTOGRAM,
    curve_statistics.ALEATORIC_HISTOGRAM,
    curve_statistics.EPISTEMIC_HISTOGRAM,
    curve_statistics.DECISIONS_BY_SIZE,
    curve_statistics.IMPURITY_BY_SIZE,
)
_DEFERRAL_FRACTIONS = np.arange(0, 51, 5) / 100
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def build_curve_rows(estimates: GroupEstimates) -> Iterator[CurveRow]:
    """Yield each group's curves, of every kind that applies to the predictions."""
    if not estimates.is_applicable(SELECTION_RATE):
        return
    has_labels, has_probabilities = (
        requirement not in estimates.not_applicable for requirement in ("labels", "probabilities")
    )
    if has_labels:
        yield from _build_roc_curves(estimates)
    if has_probabilities:
        yield from _build_deferral_curves(estimates, has_labels)
        yield from _build_quantile_curves(estimates)
    if has_labels and has_probabilities:
        for model in estimates.list_models(CALIBRATION_ERROR):
            yield from _build_reliability_curves(estimates, model)
            if len(estimates.classes) == 2:
                yield from _build_threshold_curves(estimates, model)
    if estimates.layout.member_count > 1:
        yield from _build_ensemble_size_curves(estimates, has_probabilities)


def _build_curve_row(
    estimates: GroupEstimates, curve: str, measure: str, group: int, x: ArrayLike, y: ArrayLike
) -> CurveRow:
    return {
        "curve": curve,
        **estimates.build_subject_cells(measure, group),
        "reference": None,
        "class": None,
        "model": ENSEMBLE.name,
        "x": to_json_numbers(x),
        "y": to_json_numbers(y),
    }


def _build_roc_curves(estimates: GroupEstimates) -> Iterator[CurveRow]:
    for target, ranks in estimates.ranks.items():
        for group, (x, y) in enumerate(ranks.roc_curves):
            row = _build_curve_row(estimates, "roc", TRUE_POSITIVE_RATE.name, group, x, y)
            yield {**row, "class": estimates.get_class_name(target)}


def _build_reliability_curves(estimates: GroupEstimates, model: Model) -> Iterator[CurveRow]:
    """Yield each group's observed rate against its mean predicted probability, in each non-empty bin."""
    bin_weights, probability_sums = (
        merge_calibration_bins(histogram.sum(axis=(1, 2))) for histogram in get_forecast_histograms(estimates, model)
    )
    for group, (outcome_weights, group_probability_sums) in enumerate(
        zip(bin_weights, probability_sums.sum(axis=1), strict=True)
    ):
        is_populated = outcome_weights.sum(axis=0) > 0
        weights = outcome_weights.sum(axis=0)[is_populated]
        forecast, observed = (
            group_probability_sums[is_populated] / weights,
            outcome_weights[CORRECT, is_populated] / weights,
        )
        row = _build_curve_row(estimates, "reliability", "observed_rate", group, forecast, observed)
        yield {**row, "model": model.name, "share": to_json_numbers(weights / weights.sum())}


def _build_threshold_curves(estimates: GroupEstimates, model: Model) -> Iterator[CurveRow]:
    """Yield each group's accuracy at each threshold from 0 to 0.99, and each run's and member's best threshold."""
    cumulative_weights = np.cumsum(get_forecast_histograms(estimates, model)[0], axis=-1)
    negative, positive = cumulative_weights[:, :, :, 0], cumulative_weights[:, :, :, 1]
    accuracy = divide(negative + positive[..., -1:] - positive, negative[..., -1:] + positive[..., -1:])
    thresholds = np.arange(FORECAST_BIN_COUNT) / 100
    for group, group_accuracy in enumerate(accuracy.reshape(len(estimates), -1, FORECAST_BIN_COUNT)):
        # Among thresholds tied for the highest accuracy, take the median.
        is_best = group_accuracy >= group_accuracy.max(axis=1, keepdims=True) - 1e-12
        median_best = np.argmax(np.cumsum(is_best, axis=1) >= is_best.sum(axis=1, keepdims=True) / 2, axis=1)
        row = _build_curve_row(estimates, "threshold", ACCURACY.name, group, thresholds, group_accuracy.mean(axis=0))
        yield {**row, "model": model.name, "best": to_json_numbers(thresholds[median_best[is_best.any(axis=1)]])}


def _build_deferral_curves(estimates: GroupEstimates, has_labels: bool) -> Iterator[CurveRow]:
    """Yield each group's deferred fraction, and its error rate on the retained rows, by overall deferred fraction.

    Rows in the boundary bin are deferred proportionally, so that ties favour no group.
    """
    histogram = estimates.get_sums(curve_statistics.CERTAINTY_HISTOGRAM)
    overall = histogram.sum(axis=(0, 2))
    weight_before_bin = np.cumsum(overall, axis=-1) - overall
    target_weights = _DEFERRAL_FRACTIONS[:, None, None] * overall.sum(axis=-1, keepdims=True)
    bin_fractions = np.clip(np.nan_to_num(divide(target_weights - weight_before_bin, overall)), 0, 1)
    deferred, retained = (
        np.einsum("grol,xrl->grox", histogram, fractions) for fractions in (bin_fractions, 1 - bin_fractions)
    )
    deferred_fractions = divide(deferred.sum(axis=2), histogram.sum(axis=(2, 3))[..., None]).mean(axis=1)
    labelled = retained[:, :, :NO_LABEL].sum(axis=2)
    error_rates = divide(
        retained[:, :, INCORRECT], np.where(labelled > 1e-9 * labelled[..., :1], labelled, np.nan)
    ).mean(axis=1)
    for group in range(len(estimates)):
        yield _build_curve_row(
            estimates, "referral", "share_referred", group, _DEFERRAL_FRACTIONS, deferred_fractions[group]
        )
        if has_labels:
            yield _build_curve_row(
                estimates, "referral", "error_on_rest", group, _DEFERRAL_FRACTIONS, error_rates[group]
            )


def _build_quantile_curves(estimates: GroupEstimates) -> Iterator[CurveRow]:
    """Yield each group's quantiles of aleatoric and epistemic uncertainty."""
    for measure, histogram in (
        (ALEATORIC, curve_statistics.ALEATORIC_HISTOGRAM),
        (EPISTEMIC, curve_statistics.EPISTEMIC_HISTOGRAM),
    ):
        if not estimates.is_applicable(measure):
            continue
        for group, cumulative_weights in enumerate(np.cumsum(estimates.get_sums(histogram).sum(axis=1), axis=-1)):
            values = curve_statistics.compute_log_bin_centres(
                np.searchsorted(cumulative_weights, (_QUANTILES - 1e-12) * cumulative_weights[-1])
            )
            yield _build_curve_row(
                estimates,
                "quantiles",
                measure.name,
                group,
                _QUANTILES,
                np.where(cumulative_weights[-1] > 0, values, np.nan),
            )


def _build_ensemble_size_curves(estimates: GroupEstimates, has_probabilities: bool) -> Iterator[CurveRow]:
    """Yield each group's measures, and its gaps from the reference, by number of ensemble members."""
    sizes, reference = np.array(estimates.layout.ensemble_sizes), estimates.reference
    weight = estimates.weight.sum(axis=-1, keepdims=True)
    counts = compute_confusion(estimates.get_sums(curve_statistics.DECISIONS_BY_SIZE)[..., None], weight[:, None], 1)
    # Both have axes (group, run, ...), and the last axis is the ensemble size or the member.
    values: dict[str, FloatArray] = {}
    member_values: dict[str, FloatArray] = {}
    for measure in filter(
        estimates.is_applicable, [ACCURACY, *DEFAULT_RATES] if len(estimates.classes) == 2 else [ACCURACY]
    ):
        assert isinstance(measure.estimator, RateEstimator)
        values[measure.name] = divide(*measure.estimator.get_terms(counts))[..., 0]
        if estimates.layout.run_count > 1 and MEMBERS in estimates.plan.models:
            target = estimates.list_target_classes(measure)[0]
            member_values[measure.name] = estimates.estimate(measure, MEMBERS, target).member_values
    gaps, member_gaps = _compute_reference_gaps(values, reference), _compute_reference_gaps(member_values, reference)
    if has_probabilities:
        total_weight = weight.sum(axis=1)[..., None]
        aleatoric = divide(np.cumsum(estimates.get_sums(IMPURITY), axis=-1)[..., sizes - 1] / sizes, total_weight)
        uncorrected = np.maximum(
            divide(estimates.get_sums(curve_statistics.IMPURITY_BY_SIZE), total_weight) - aleatoric, 0
        )
        # Bessel's correction: the variance of j members is biased by a factor of (j - 1) / j, a spurious trend.
        epistemic = uncorrected * np.where(sizes > 1, divide(sizes, sizes - 1), np.nan)
        values |= {ALEATORIC.name: aleatoric, EPISTEMIC.name: epistemic}

    def build_row(name: str, group: int, by_size: FloatArray, by_member: FloatArray | None) -> CurveRow:
        row = _build_curve_row(estimates, "size", name, group, sizes, by_size[group].sum(axis=0) / by_size.shape[1])
        if by_member is not None:
            run_deltas = by_size[group] - by_member[group].mean(axis=1, keepdims=True)
            row["delta_sd"] = to_json_numbers(run_deltas.std(axis=0, ddof=1))
        return row

    for group in range(len(estimates)):
        for name, value in values.items():
            yield build_row(name, group, value, member_values.get(name))
        if group == reference or estimates.excluded[group]:
            continue
        for name, gap in gaps.items():
            yield {**build_row(name, group, gap, member_gaps.get(name)), "reference": estimates.names[reference]}


def _compute_reference_gaps(values: dict[str, FloatArray], reference: int) -> dict[str, FloatArray]:
    """Subtract the reference group's values along the first axis, and add the average odds if its rates are present."""
    gaps = {name: value - value[reference] for name, value in values.items()}
    if all(part.name in gaps for part in AVERAGE_ODDS.base_measures):
        gaps[AVERAGE_ODDS.name] = np.mean([np.abs(gaps[part.name]) for part in AVERAGE_ODDS.base_measures], axis=0)
    return gaps
