"""Coverage scenarios for adjusted uncertainty, self-consistency and referral (selective prediction), on Adult."""

from functools import cache, partial

import numpy as np
from numpy.random import Generator

import evenhand as eh
from benchmarks.coverage_helpers import (
    CoverageSample,
    Scenario,
    check_pair_coverage,
    compute_estimates,
    estimate_resampled_groups,
    resample_populations,
)
from evenhand._analysis.request import Request
from evenhand._measures.deferral import REFERRED
from evenhand._measures.tasks import MEASURES
from evenhand._sources.quantiles import compute_deferral_rule
from evenhand._sources.source import create_source

_REFERRED_FRACTION = 0.2


def _resample_predictions(rng: Generator, group_size: int) -> eh.Predictions:
    scores, labels = resample_populations(rng, "Adult", group_size, 2)
    return eh.Predictions(scores, labels=labels, groups={"g": np.repeat([0, 1], group_size)})


@cache
def _compute_population_gap(measure: str, form: str) -> float:
    """Compute evenhand's own estimate on two million resampled rows. The unit tests verify its formula separately."""
    predictions = _resample_predictions(np.random.default_rng(0), 1_000_000)
    estimates = compute_estimates(predictions, Request(), [measure, "aleatoric", "epistemic"]).by_grouping[0]
    interval = estimates.estimate(MEASURES[measure]).estimate.compute_gap(form, np.array([0]), np.array([1]), 0.05)
    return interval.estimate[0]


def simulate_uncertainty_gap(
    rng: Generator, group_size: int, group_count: int, *, measure: str, form: str = "ratio"
) -> CoverageSample:
    result = estimate_resampled_groups(rng, "Adult", group_size, group_count).estimate(MEASURES[measure])
    return check_pair_coverage(result, form, _compute_population_gap(measure, form))


@cache
def _compute_population_referral_gap(measure: str) -> float:
    """Compute the true gap in the referral rate ("referred"), or in the TPR of the rows that are not referred."""
    scores, labels = resample_populations(np.random.default_rng(0), "Adult", 1_000_000, 2)
    mean_scores = scores.mean(axis=0)
    group = np.repeat([0, 1], 1_000_000)
    margins = np.abs(mean_scores - 0.5)
    is_referred = margins <= np.quantile(margins, _REFERRED_FRACTION)
    if measure == "referred":
        values, in_denominator = is_referred, np.ones(len(labels), dtype=bool)
    else:
        values, in_denominator = mean_scores > 0.5, ~is_referred & (labels == 1)
    return values[in_denominator & (group == 0)].mean() - values[in_denominator & (group == 1)].mean()


def simulate_referral_gap(rng: Generator, group_size: int, _group_count: int, *, measure: str) -> CoverageSample:
    predictions = _resample_predictions(rng, group_size)
    request = Request(referral=compute_deferral_rule(create_source(predictions), _REFERRED_FRACTION, "margin"))
    estimates = compute_estimates(predictions, request, ["true_positive_rate"]).by_grouping[0]
    result = estimates.estimate(MEASURES.get(measure, REFERRED), estimates.plan.referral_model, 1)
    return check_pair_coverage(result, "difference", _compute_population_referral_gap(measure))


SCENARIOS: dict[str, Scenario] = {
    "Epistemic ratio at equal score, Adult": partial(simulate_uncertainty_gap, measure="epistemic_at_equal_score"),
    "Aleatoric ratio at a common base rate, Adult": partial(
        simulate_uncertainty_gap, measure="aleatoric_at_common_base_rate"
    ),
    "Difference in self-consistency, Adult": partial(
        simulate_uncertainty_gap, measure="self_consistency", form="difference"
    ),
    "Difference in the share referred, Adult": partial(simulate_referral_gap, measure="referred"),
    "Difference in TPR among the rest, Adult": partial(simulate_referral_gap, measure="true_positive_rate"),
}
