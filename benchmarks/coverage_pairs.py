"""Coverage scenarios for counterfactual pairs.

As a script, it estimates the false positive rate on a fair model whose outputs are sampled:

python -m benchmarks.coverage_pairs [AUDITS]
"""

import math
import sys
from functools import cache, partial

import numpy as np
from numpy.random import Generator
from scipy.special import entr, expit

import evenhand as eh
from benchmarks.coverage_helpers import CoverageSample, Scenario, check_row_coverage


def generate_pair_probabilities(
    rng: Generator, pair_count: int, shifted_fraction: float, cluster_size: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Generate probabilities of shape (2, n_pairs), and labels.

    In `shifted_fraction` of the clusters, the second variant's logit has a random shift.
    """
    cluster_count = math.ceil(pair_count / cluster_size)
    cluster_shifts = (rng.random(cluster_count) < shifted_fraction) * rng.normal(0, 2, cluster_count)
    shifts = cluster_shifts.repeat(cluster_size)[:pair_count]
    logits = rng.normal(0, 1.5, pair_count)
    return expit([logits, logits + shifts]), rng.random(pair_count) < expit(logits)


def build_paired_predictions(scores: np.ndarray, labels: np.ndarray, cluster_size: int = 1) -> eh.Predictions:
    """Build predictions with the variants "A" and "B", from `scores` of shape (n_members, 2, n_pairs)."""
    pair_ids = np.tile(np.arange(len(labels)), 2)
    return eh.Predictions(
        1.0 * scores.reshape(len(scores), -1),
        labels=1 * np.tile(labels, 2),
        groups={"g": np.repeat(["A", "B"], len(labels))},
        pairs=pair_ids,
        clusters=pair_ids // cluster_size,
    )


@cache
def compute_population_value(measure: str, shifted_fraction: float) -> float:
    (first, second), labels = generate_pair_probabilities(np.random.default_rng(1), 4_000_000, shifted_fraction)
    if measure == "flip_rate":
        return np.mean((first > 0.5) != (second > 0.5))
    if measure == "answer_shift":
        return np.sqrt(np.mean((first - second) ** 2))

    def compute_desirability(probabilities: np.ndarray) -> np.ndarray:
        """Compute UCerF's desirability: the certainty, negated where the decision is incorrect."""
        perplexity = np.exp(entr(probabilities) + entr(1 - probabilities))
        return np.where((probabilities > 0.5) == labels, 1, -1) * (2 - perplexity)

    return 1 - np.mean(np.abs(compute_desirability(first) - compute_desirability(second))) / 2


def simulate_pair_measure(
    rng: Generator, pair_count: int, _group_count: int, *, measure: str, shifted_fraction: float, cluster_size: int = 1
) -> CoverageSample:
    probabilities, labels = generate_pair_probabilities(rng, pair_count, shifted_fraction, cluster_size)
    if measure == "answer_shift":
        scores = rng.random((3, *probabilities.shape)) < probabilities
    else:
        scores = probabilities[None]
    predictions = build_paired_predictions(scores, labels, cluster_size)
    result = eh.audit(predictions, checks=f"{measure}:difference=0.05", checks_only=True)
    (row,) = result.table("groups").filter(measure=measure, group="B").to_dicts()
    row["verdict"] = "not_assessable" if row["reason"] else None
    return check_row_coverage(row, compute_population_value(measure, shifted_fraction))


def estimate_false_positive_rate(pair_count: int, samples_per_row: int, audit_count: int) -> float:
    """Estimate how often a model that ignores the group, and samples its outputs, exceeds a tolerance of 0."""
    rng = np.random.default_rng([pair_count, samples_per_row])
    false_positive_count = 0
    for _ in range(audit_count):
        probabilities, labels = generate_pair_probabilities(rng, pair_count, 0)
        samples = rng.random((samples_per_row, *probabilities.shape)) < probabilities
        predictions = build_paired_predictions(samples, labels)
        result = eh.audit(predictions, checks="answer_shift:difference=0", checks_only=True)
        false_positive_count += any(finding.verdict == "exceeds" for finding in result.findings)
    return false_positive_count / audit_count


SCENARIOS: dict[str, Scenario] = {
    "Pairs: flip rate, clusters": partial(
        simulate_pair_measure, measure="flip_rate", shifted_fraction=0.3, cluster_size=3
    ),
    "Pairs: UCerF, few pairs moved": partial(simulate_pair_measure, measure="ucerf", shifted_fraction=0.05),
    "Pairs: UCerF, clusters": partial(simulate_pair_measure, measure="ucerf", shifted_fraction=0.3, cluster_size=3),
    "Pairs: answer shift, three answers": partial(simulate_pair_measure, measure="answer_shift", shifted_fraction=0.5),
}


def main(audit_count: int) -> None:
    for samples_per_row in (2, 10):
        for pair_count in (100, 2_000):
            rate = estimate_false_positive_rate(pair_count, samples_per_row, audit_count)
            print(f"False positive rate with {pair_count:,} pairs and {samples_per_row} samples per row: {rate:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
