"""Coverage scenarios for edge cases, score measures, impact ratios, estimated thresholds and stratified gaps."""

from functools import cache, partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtr, ndtri
lazy from sklearn.metrics import average_precision_score, f1_score

import evenhand as eh
from benchmarks.coverage_helpers import (
    DEFAULT_OPTIONS,
    CoverageSample,
    Scenario,
    check_group_coverage,
    check_pair_coverage,
    check_row_coverage,
    compute_estimates,
    compute_true_gap,
    estimate_groups,
    estimate_resampled_groups,
    load_populations,
)
from evenhand._analysis.benefits import build_benefit_rows
from evenhand._analysis.cutoffs import build_cutoff_rows
from evenhand._analysis.descriptive_tables import build_impact_rows
from evenhand._analysis.request import Request
from evenhand._measures.models import ENSEMBLE
from evenhand._measures.tasks import MEASURES

_DECISION_RATES = ("selection_rate", "true_positive_rate", "false_positive_rate")
_CUSTOM_LOSS = eh.Measure(
    "loss", lambda score, decision, label: np.where(decision, np.where(label, -score, 4 * score), np.nan)
)


def simulate_auroc_with_few_positives(
    rng: Generator, negative_count: int, group_count: int, *, inseparable_fraction: float
) -> CoverageSample:
    """Simulate 15 positives with an AUROC of 0.99, except for a fraction that score like negatives."""
    group_size = negative_count + 15
    labels = np.tile(np.arange(group_size) < 15, group_count)
    noise = rng.normal(size=len(labels))
    is_separable = labels & (rng.random(len(labels)) >= inseparable_fraction)
    scores = noise + np.sqrt(2) * ndtri(0.99) * is_separable
    estimates = estimate_groups(scores, group_size, labels=labels, scale="score", threshold=1)
    true_auroc = 0.99 * (1 - inseparable_fraction) + inseparable_fraction / 2
    return check_group_coverage(estimates.estimate(MEASURES["auroc"], target=1), true_auroc)


def simulate_rate_with_few_clusters(
    rng: Generator, group_size: int, group_count: int, *, cluster_count: int
) -> CoverageSample:
    """Simulate a beta-binomial rate of 0.05, with an intraclass correlation of 0.2."""
    clusters = np.arange(group_size * group_count) * cluster_count // group_size
    decisions = rng.random(len(clusters)) < rng.beta(0.2, 3.8, cluster_count * group_count)[clusters]
    estimates = estimate_groups(decisions * 1.0, group_size, clusters=clusters + rng.integers(10**9))
    return check_group_coverage(estimates.estimate(MEASURES["selection_rate"], target=1), 0.05)


def simulate_rate_with_skewed_weights(rng: Generator, group_size: int, group_count: int) -> CoverageSample:
    """Simulate lognormal weights with σ = 2, which are tripled for the 10% of rows that are selected."""
    decisions = rng.random(group_size * group_count) < 0.1
    weights = rng.lognormal(0, 2, len(decisions)) * np.where(decisions, 3, 1)
    estimates = estimate_groups(decisions * 1.0, group_size, weights=weights)
    return check_group_coverage(estimates.estimate(MEASURES["selection_rate"], target=1), 0.3 / 1.2)


@cache
def _compute_population_values(dataset: str, measure: str) -> tuple[float, ...]:
    compute_value = {
        "f1": lambda scores, labels: f1_score(labels, scores > 0.5),
        "average_precision": lambda scores, labels: average_precision_score(labels, scores),
        "mean_score": lambda scores, _: scores.mean(),
        "loss": lambda scores, labels: np.nanmean(_CUSTOM_LOSS.function(scores, scores > 0.5, labels)),
    }[measure]
    return tuple(compute_value(scores.mean(axis=0), labels) for scores, labels in load_populations(dataset))


def simulate_gap(
    rng: Generator, group_size: int, group_count: int, *, dataset: str, measure: str, form: str
) -> CoverageSample:
    first, second = _compute_population_values(dataset, measure)
    true_gap = compute_true_gap(first, second, form)
    if form == "standardised_difference":
        # The standard deviation is that of all rows, so the audit must have exactly two groups.
        group_count = 2
        variances = [scores.mean(axis=0).var() for scores, _ in load_populations(dataset)]
        true_gap /= np.sqrt(np.mean(variances) + (first - second) ** 2 / 4)
    estimates = estimate_resampled_groups(rng, dataset, group_size, group_count, [_CUSTOM_LOSS])
    spec = next(spec for spec in estimates.plan.measures if spec.name == measure)
    return check_pair_coverage(estimates.estimate(spec, target=estimates.list_target_classes(spec)[0]), form, true_gap)


def simulate_null_average_odds_benefit(rng: Generator, group_size: int, _group_count: int) -> CoverageSample:
    """Draw two groups from one population, so that the true benefit is 0."""
    scores, labels = load_populations("generated")[0]
    indices = rng.integers(len(labels), size=2 * group_size)
    rows = build_benefit_rows(estimate_groups(scores[:, indices], group_size, labels=labels[indices]), DEFAULT_OPTIONS)
    return check_row_coverage(next(row for row in rows if row["measure"] == "average_odds"), 0)


def _generate_two_groups(rng: Generator, group_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Generate scores, labels and groups.

    The second group's scores have a lower mean and variance, so a threshold's error affects the two rates differently.
    """
    group = np.arange(2 * group_size) // group_size
    scores = expit(rng.normal(np.where(group, -1.5, -0.5), np.where(group, 0.7, 1.8)))
    return scores, rng.random(len(group)) < scores, group


@cache
def _compute_gap_at_population_threshold(threshold_rule: str, measure: str, form: str) -> float:
    scores, labels, group = _generate_two_groups(np.random.default_rng(0), 3_000_000)
    threshold = {
        "median": np.median(scores),
        "top=10%": np.quantile(scores, 0.9),
        "sensitivity=0.9": np.quantile(scores[labels], 0.1),
    }[threshold_rule]
    in_denominator = ~labels if measure == "false_positive_rate" else np.ones_like(labels)
    first, second = ((scores > threshold)[in_denominator & (group == index)].mean() for index in (0, 1))
    return compute_true_gap(first, second, form)


def simulate_estimated_threshold(
    rng: Generator, group_size: int, _group_count: int, *, threshold_rule: str, measure: str, form: str
) -> CoverageSample:
    scores, labels, group = _generate_two_groups(rng, group_size)
    predictions = eh.Predictions(scores, labels=labels, groups={"g": group}, threshold=threshold_rule)
    estimates = compute_estimates(predictions, Request(), _DECISION_RATES).by_grouping[0]
    result = estimates.estimate(MEASURES[measure], target=1)
    return check_pair_coverage(result, form, _compute_gap_at_population_threshold(threshold_rule, measure, form))


def simulate_median_cutoff(rng: Generator, group_size: int, _group_count: int) -> CoverageSample:
    """Simulate the row of the cutoffs table at the median score."""
    scores, _, group = _generate_two_groups(rng, group_size)
    deciles = tuple(np.quantile(scores, np.arange(1, 10) / 10, method="inverted_cdf"))
    predictions = eh.Predictions(scores, groups={"g": group})
    estimates = compute_estimates(predictions, Request(deciles=deciles), ["selection_rate"])
    rows = build_cutoff_rows(estimates.overall, estimates.by_grouping, deciles, DEFAULT_OPTIONS)
    row = next(row for row in rows if (row["share"], row["form"]) == (0.5, "difference"))
    return check_row_coverage(row, -_compute_gap_at_population_threshold("median", "selection_rate", "difference"))


def simulate_impact_ratio(rng: Generator, group_size: int, _group_count: int) -> CoverageSample:
    """Simulate the impact ratio of the lowest of four groups, where the other three tie for the highest rate."""
    decisions = rng.random(4 * group_size) < np.repeat([0.3, 0.4, 0.4, 0.4], group_size)
    predictions = eh.Predictions(decisions * 1.0, groups={"g": np.arange(4 * group_size) // group_size})
    estimates = compute_estimates(predictions, Request(), [*_DECISION_RATES, "accuracy", "favourable_rate"])
    row = next(build_impact_rows(estimates.by_grouping[0], ENSEMBLE, 0.05))
    return CoverageSample([row["low"] <= 0.75 <= row["high"]], 1)


def simulate_stratified_gap(
    rng: Generator,
    group_size: int,
    _group_count: int,
    *,
    stratum_count: int,
    measure: str,
    form: str,
    cluster_size: int = 1,
) -> CoverageSample:
    """Simulate two groups with mirrored stratum distributions, and a gap that differs between the strata."""
    slope = np.linspace(0.25, 0.75, stratum_count)
    stratum_probabilities = np.array([slope, slope[::-1]]) / slope.sum()
    cell_means = np.array([np.linspace(-1.5, 1, stratum_count), np.linspace(-1.5, 0, stratum_count)])

    clusters_per_group = group_size // cluster_size
    clusters = np.arange(2 * clusters_per_group).repeat(cluster_size)
    group = clusters // clusters_per_group
    cluster_strata = [rng.choice(stratum_count, clusters_per_group, p=p) for p in stratum_probabilities]
    stratum = np.concatenate(cluster_strata)[clusters]
    cluster_noise = rng.normal(size=2 * clusters_per_group)[clusters]
    scores = cell_means[group, stratum] + (cluster_noise + rng.normal(size=len(group))) / np.sqrt(2)
    predictions = eh.Predictions(
        scores,
        scale="score",
        threshold=0,
        groups={"g": group, "s": stratum},
        clusters=clusters if cluster_size > 1 else None,
    )
    estimates = compute_estimates(predictions, Request(), [measure]).tested[0]
    result = estimates.estimate(MEASURES[measure], target=estimates.list_target_classes(MEASURES[measure])[0])

    # The true gap is standardized over the strata in which the sample has both groups.
    common_strata = np.intersect1d(stratum[group == 0], stratum[group == 1])
    weights = stratum_probabilities.mean(axis=0) * np.isin(np.arange(stratum_count), common_strata)
    cell_values = cell_means if measure == "mean_score" else ndtr(cell_means)
    first, second = cell_values @ weights / weights.sum()
    return check_pair_coverage(result, form, compute_true_gap(first, second, form))


_SELECTION_DIFFERENCE = {"measure": "selection_rate", "form": "difference"}
SCENARIOS: dict[str, Scenario] = {
    "Benefit in average odds, equal groups": simulate_null_average_odds_benefit,
    "AUROC of 0.99, 15 positives": partial(simulate_auroc_with_few_positives, inseparable_fraction=0),
    "The same, a tenth scoring like negatives": partial(simulate_auroc_with_few_positives, inseparable_fraction=0.1),
    "Rate of 0.05 in 10 clusters": partial(simulate_rate_with_few_clusters, cluster_count=10),
    "Rate of 0.05 in 30 clusters": partial(simulate_rate_with_few_clusters, cluster_count=30),
    "Rate, very uneven weights": simulate_rate_with_skewed_weights,
    "Ratio of F1, Adult": partial(simulate_gap, dataset="Adult", measure="f1", form="ratio"),
    "Difference in average precision, Adult": partial(
        simulate_gap, dataset="Adult", measure="average_precision", form="difference"
    ),
    "Difference in average precision, ECG": partial(
        simulate_gap, dataset="ECG", measure="average_precision", form="difference"
    ),
    "Ratio of mean scores, Adult": partial(simulate_gap, dataset="Adult", measure="mean_score", form="ratio"),
    "Standardised difference of mean scores, Adult": partial(
        simulate_gap, dataset="Adult", measure="mean_score", form="standardised_difference"
    ),
    "Difference in a user's signed loss, generated": partial(
        simulate_gap, dataset="generated", measure="loss", form="difference"
    ),
    "Ratio of rates at the median": partial(
        simulate_estimated_threshold, threshold_rule="median", measure="selection_rate", form="ratio"
    ),
    "Difference of rates in the top 10%": partial(
        simulate_estimated_threshold, threshold_rule="top=10%", **_SELECTION_DIFFERENCE
    ),
    "Difference in FPR at a sensitivity of 0.9": partial(
        simulate_estimated_threshold, threshold_rule="sensitivity=0.9", measure="false_positive_rate", form="difference"
    ),
    "Difference of rates at a cut-off": simulate_median_cutoff,
    "Impact ratio, three groups tied for highest": simulate_impact_ratio,
    "Difference of rates within 4 strata": partial(simulate_stratified_gap, stratum_count=4, **_SELECTION_DIFFERENCE),
    "Difference of rates within 4 strata, clusters": partial(
        simulate_stratified_gap, stratum_count=4, cluster_size=3, **_SELECTION_DIFFERENCE
    ),
    "Ratio of rates within 30 strata": partial(
        simulate_stratified_gap, stratum_count=30, measure="selection_rate", form="ratio"
    ),
    "Difference of means within 30 strata": partial(
        simulate_stratified_gap, stratum_count=30, measure="mean_score", form="difference"
    ),
}
