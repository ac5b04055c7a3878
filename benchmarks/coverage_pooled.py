"""Coverage scenarios for the measures that are pooled over the labels of a multilabel model."""

from functools import cache, partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtri

import evenhand as eh
from benchmarks.coverage_helpers import (
    DEFAULT_OPTIONS,
    CoverageSample,
    Scenario,
    check_group_coverage,
    check_pair_coverage,
    compute_true_gap,
)
from evenhand._analysis.evaluation import evaluate_requests, prepare_source, resolve_label_thresholds
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.request import Request
from evenhand._measures.tasks import POOLED_MEASURES
from evenhand._sources.source import EvaluationKey, create_source

LABEL_COUNT = 4
MEMBER_COUNT = 3
POPULATION_SIZE = 60_000
CLUSTER_SIZE = 5
# Each population's prevalence of every label, and how far its negatives' mean signal is below 0.
POPULATIONS = {"correlated": (0.25, 1.0), "rare": (0.02, 2.5)}


@cache
def _generate_population(population: str, group: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate scores of shape (n_members, n_rows, n_labels), and labels. Group 1's scores are noisier.

    A row's latent labels have a correlation of 0.6, as do its score errors. Half of that is shared by its cluster.
    """
    rng = np.random.default_rng([group, *population.encode()])
    prevalence, separation = POPULATIONS[population]

    def draw_correlated_noise() -> np.ndarray:
        cluster_noise = np.repeat(rng.normal(size=POPULATION_SIZE // CLUSTER_SIZE), CLUSTER_SIZE)
        shared_noise = cluster_noise + rng.normal(size=POPULATION_SIZE)
        return np.sqrt(0.3) * shared_noise[:, None] + np.sqrt(0.4) * rng.normal(size=(POPULATION_SIZE, LABEL_COUNT))

    labels = draw_correlated_noise() < ndtri(prevalence)
    signal = np.where(labels, 0.8, -separation) + (1 + 0.2 * group) * draw_correlated_noise()
    return expit(2 * signal + rng.normal(0, 0.5, (MEMBER_COUNT, POPULATION_SIZE, LABEL_COUNT))), labels


@cache
def _compute_population_value(population: str, group: int, measure: str) -> float:
    scores, labels = _generate_population(population, group)
    if measure == "pooled_aleatoric":
        return 2 * (scores * (1 - scores)).mean()
    if measure == "pooled_epistemic":
        return 2 * scores.var(axis=0).mean()
    in_denominator = labels if measure == "pooled_true_positive_rate" else ~labels
    return (scores.mean(axis=0) > 0.5)[in_denominator].mean()


def simulate_pooled_measure(
    rng: Generator,
    group_size: int,
    group_count: int,
    *,
    measure: str,
    population: str,
    form: str = "",
    design: str = "iid",
) -> CoverageSample:
    """Simulate a gap or, without `form`, each group's value. `design` is "iid", "clusters" or "weights" (lognormal)."""
    cluster_size = CLUSTER_SIZE if design == "clusters" else 1
    sampled_scores, sampled_labels = [], []
    for group in range(group_count):
        clusters = rng.integers(POPULATION_SIZE // cluster_size, size=(group_size // cluster_size, 1))
        indices = (cluster_size * clusters + np.arange(cluster_size)).ravel()
        scores, labels = _generate_population(population, group % 2 if form else 0)
        sampled_scores.append(scores[:, indices])
        sampled_labels.append(labels[indices])
    row_indices = np.arange(group_size * group_count)
    predictions = eh.Predictions(
        np.hstack(sampled_scores),
        dims=("member", "row", "output"),
        labels=np.vstack(sampled_labels),
        groups={"g": row_indices // group_size},
        clusters=row_indices // cluster_size if design == "clusters" else None,
        weights=rng.lognormal(0, 0.7, len(row_indices)) if design == "weights" else None,
    )

    # Evaluate only the pooled output, which has the default key.
    source = create_source(predictions)
    source = prepare_source(source, resolve_label_thresholds(source, None), None)
    source = source.add_step(lambda partition: {EvaluationKey(): partition[EvaluationKey()]})
    groupings = Groupings.from_options(["g"], "g", None, DEFAULT_OPTIONS)
    (evaluation,) = evaluate_requests(source, {EvaluationKey(): Request(measure_names=(measure,))}, groupings)
    result = evaluation.estimates.by_grouping[0].estimate(POOLED_MEASURES[measure])

    first, second = (_compute_population_value(population, group, measure) for group in (0, 1))
    if form:
        return check_pair_coverage(result, form, compute_true_gap(first, second, form))
    return check_group_coverage(result, first)


_simulate_tpr = partial(simulate_pooled_measure, measure="pooled_true_positive_rate")
_simulate_fpr = partial(simulate_pooled_measure, measure="pooled_false_positive_rate")
SCENARIOS: dict[str, Scenario] = {
    "Pooled TPR, correlated labels": partial(_simulate_tpr, population="correlated"),
    "Pooled FPR, rare labels": partial(_simulate_fpr, population="rare"),
    "Difference in pooled TPR, rare labels": partial(_simulate_tpr, population="rare", form="difference"),
    "Difference in pooled FPR, clusters": partial(
        _simulate_fpr, population="correlated", form="difference", design="clusters"
    ),
    "Ratio of pooled FPR, rare labels, weights": partial(
        _simulate_fpr, population="rare", form="ratio", design="weights"
    ),
    "Pooled aleatoric ratio, rare labels": partial(
        simulate_pooled_measure, measure="pooled_aleatoric", population="rare", form="ratio"
    ),
    "Pooled epistemic ratio, clusters": partial(
        simulate_pooled_measure, measure="pooled_epistemic", population="correlated", form="ratio", design="clusters"
    ),
}
